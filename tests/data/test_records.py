"""Each kind of record, its empty values, and what `stretto.prepare show=N` prints of it."""

import functools
import math
import sys

import pytest

from stretto import prepare
from stretto.data.records.fields import Chat
from stretto.data.tokens.documents import describe_records
from stretto.errors import StrettoError
from tests.data import templates as t
from tests.data.helpers import jsonl, pieces, rows_of, shown, small_tokenizer
from tests.data.templates import assistant, tokenizer_with, trained, user

NOTHING = [None, "", " \n", [], math.nan]
Q = user("q")
QA = "<s><|head|>user<|body|>q<|eot|><|head|>assistant<|body|>⟦a<|eot|>⟧"


def summary(tmp_path, *records):
    return rows_of(jsonl(tmp_path / "a.jsonl", records), tokenizer_with(t.CHATML), seq_len=256).summary()


def test_every_way_to_write_nothing_is_absent(tmp_path):
    keys = ["tool_calls", "function_call", "refusal", "reasoning_content", "weight", "train", "audio"]
    records = [
        {"messages": [{"role": "system", "content": empty}, Q, assistant("a", **dict.fromkeys(keys, empty))]}
        | dict.fromkeys(["tools", "system", "prompt", "completion", "text"], empty)
        for empty in NOTHING
    ]
    records.append({"messages": [Q, assistant("a", tool_calls="[]")], "tools": "null"})
    records.append({"messages": [Q, assistant(None, refusal="a")]})
    assert trained(tmp_path, t.CALL_OR_TEXT, *records) == 7 * [QA]


def test_empty_answers_are_left_out_and_counted(tmp_path):
    records = [{"messages": [Q, assistant(""), Q, assistant("a")]}, {"prompt": "q"}, {"id": 1}, {}]
    for empty in NOTHING:
        records += [{"prompt": "q", "completion": empty, "id": 2}, {"messages": [Q, assistant(empty)]}]
        records += [{"text": empty}, {"instruction": "q", "output": empty}]
    [text] = trained(tmp_path, t.CHATML, *records)
    assert text.count("⟦") == 1 and text.endswith("⟦a<|eot|>⟧")
    assert "23 records left out as blank or unanswered, 1 empty answers" in summary(tmp_path, *records)


def test_a_csv_row_with_an_empty_completion_is_its_text(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,text,messages\nq,,some text,[]\n")
    tokenizer = tokenizer_with(None)
    assert shown(rows_of(tmp_path / "a.csv", tokenizer), tokenizer) == ["<s>⟦some text</s>⟧"]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"question": "q", "completion": "a"}], "line 1: expected .*data.prompt_field"),
        ([{"text": "a"}, {"txt": "b"}], r"line 2: expected .* found \['txt'\]"),
        ([{"messages": [Q, {"role": "assistant", "text": "a"}]}], "line 1: .*text under 'content'"),
        ([{"messages": [Q, assistant("a", weight=0.5)]}], "line 1: .*'weight': 0.5"),
        ([{"messages": [user([{"type": "image_url"}]), assistant("a")]}], "line 1: .*type 'image_url'"),
        ([{"messages": [{"role": "system", "content": "a"}, Q], "system": "b"}], "line 1: .*differ"),
        ([{"instruction": "q", "output": "a", "history": ["q"]}], "line 1: .*pairs"),
        ([{"input_ids": [1, 264]}], "line 1: 'input_ids' holds 264, .* 0 to 263"),
        ([{"input_ids": [1, -1]}], "line 1: 'input_ids' holds -1"),
        ([{"input_ids": [1, 2.5]}], "line 1: .*list of integers"),
        ([{"input_ids": [1, 10**30]}], "line 1: .*list of integers"),
        ([{"input_ids": [[1, 2]]}], "line 1: .*list of integers"),
        ([{"input_ids": [1, 2], "labels": [2]}], "line 1: 'labels' has 1 values"),
        ([{"input_ids": [1, 2], "labels": [2, -100]}], "line 1: .*not shifted"),
        ([{"input_ids": [1, 2], "loss_mask": [0, 2]}], "line 1: .*holds 0 and 1"),
    ],
    ids=range(15),
)
def test_a_bad_record_is_refused_with_its_place(tmp_path, records, message):
    with pytest.raises(StrettoError, match=f"a.jsonl, {message}"):
        trained(tmp_path, t.CHATML, *records)


def test_a_value_that_is_nested_too_deeply_is_refused():
    nested = functools.reduce(lambda inner, _: [inner], range(2 * sys.getrecursionlimit()), [])
    with pytest.raises(StrettoError, match="here: a value is nested too deeply"):
        tokenizer_with(t.CHATML).template.documents(Chat("here", [Q, assistant("a", extra=nested)]))


def test_text_gets_one_start_and_one_end_token(tmp_path):
    for body in ("one two", "word " * 1638 + "x", "x" * 8188):
        forms = [body, f"<s>{body}</s>", f"<s>{body}", f"{body}</s>\n", "<s></s>"]
        rows = rows_of(jsonl(tmp_path / "a.jsonl", [{"text": text} for text in forms]), small_tokenizer())
        tokens = (rows.folders[0].parent / "tokens.bin").read_bytes()
        assert len(tokens) == 4 * 4 * (len(body) + 2) and tokens == 4 * tokens[: len(tokens) // 4]
    records = [{"prompt": "<s>q", "completion": "a</s>"}, {"prompt": "q", "completion": "</s>"}]
    assert trained(tmp_path, None, *records) == ["<s>q⟦a</s>⟧"]


@pytest.mark.parametrize(
    "flag",
    [{"weight": "0"}, {"weight": 0.0}, {"train": False}, {"Train": "False"}, {"masked": True}],
    ids=str,
)
def test_an_answer_may_be_context_only(tmp_path, flag):
    [text] = trained(tmp_path, t.CHATML, [Q, assistant("no", **flag), Q, assistant("yes", weight="1")])
    assert "no<|eot|>" in text and text.count("⟦") == 1 and text.endswith("⟦yes<|eot|>⟧")


def test_alpaca_without_a_template_has_a_plain_layout(tmp_path):
    record = {"system": "S", "history": [["q", "a"]], "instruction": "Add", "input": "1 2", "output": "3"}
    assert trained(tmp_path, None, record) == [
        "<s>S\n\n### Instruction:\nq\n\n### Response:\n⟦a</s>⟧\n\n"
        "### Instruction:\nAdd\n\n1 2\n\n### Response:\n⟦3</s>⟧"
    ]
    named = {"prompt_field": "instruction", "completion_field": "output"}
    assert trained(tmp_path, None, record, **named) == ["<s>S\n\nAdd\n\n1 2⟦3</s>⟧"]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "q", "input": "", "output": "a"},
        {"instruction": "q", "context": "", "response": "a"},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
    ],
    ids=["alpaca", "dolly", "sharegpt"],
)
def test_a_question_and_its_answer_outrank_their_rendering_as_text(tmp_path, record):
    record = record | {"text": "q a"}
    unanswered = {"instruction": "why", "output": "", "text": "### Instruction: why ### Response:"}
    assert trained(tmp_path, t.CALL_OR_TEXT, record, unanswered) == [QA]
    assert trained(tmp_path, t.CALL_OR_TEXT, record, kind="text") == ["<s>⟦q a</s>⟧"]


def test_ids_outrank_text_only_for_their_masks(tmp_path):
    masked = {"text": "xy", "input_ids": [64, 65, 66], "labels": [-100, -100, 66]}
    unmasked = {"text": "xy", "input_ids": [64, 65, 66]}
    assert trained(tmp_path, None, masked, unmasked) == ["<s>⟦xy</s>⟧", "ab⟦c⟧"]
    assert trained(tmp_path, None, unmasked, kind="input_ids") == ["a⟦bc⟧"]


def test_the_other_names_for_a_system_message_and_an_input_are_honoured(tmp_path):
    dolly = {"system_prompt": "S", "instruction": "Add", "context": "1 2", "response": 3}
    alpaca = {"system": "S", "instruction": "Add", "input": "1 2", "output": "3"}
    assert trained(tmp_path, t.CHATML, dolly) == trained(tmp_path, t.CHATML, alpaca)


def test_any_two_fields_can_go_through_the_template_as_the_messages_advise(tmp_path):
    record, names = (
        {"question": "q", "answer": "a"},
        {"prompt_field": "question", "completion_field": "answer"},
    )
    with pytest.raises(StrettoError, match=r"data\.kind=alpaca"):
        trained(tmp_path, t.CALL_OR_TEXT, record)
    assert trained(tmp_path, t.CALL_OR_TEXT, record, kind="alpaca", **names) == [QA]
    pair = {"prompt": "q", "completion": "a"}
    assert "without the chat template (data.kind=alpaca" in summary(tmp_path, pair)
    assert trained(tmp_path, t.CALL_OR_TEXT, pair, kind="alpaca") == [QA]
    with pytest.raises(StrettoError, match=r"data\.kind=chat is unknown"):
        trained(tmp_path, None, pair, kind="chat")


def test_a_prompt_that_the_completion_repeats_is_asked_once(tmp_path):
    records = [{"prompt": prompt, "chosen": [Q, assistant("a")]} for prompt in ("q", [Q])]
    assert trained(tmp_path, t.CALL_OR_TEXT, *records, completion_field="chosen") == [QA, QA]


def test_an_answer_that_is_labelled_bad_is_not_learnt(tmp_path):
    good = [{"prompt": "q", "completion": "a", "label": label} for label in (True, 0, "x")]
    assert len(trained(tmp_path, None, *good, {"text": "t", "label": False})) == 4
    for bad in (good[0] | {"label": False}, {"messages": [Q, assistant("a")], "kto_tag": "False"}):
        with pytest.raises(StrettoError, match=r"line 4: .* is false"):
            trained(tmp_path, t.CHATML, *good, bad)


def test_tokenised_ids_are_used_as_they_are(tmp_path):
    records = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"input_ids": [0, 5, 6, 7, 8], "attention_mask": [0, 1, 1, 1, 1], "completion_mask": [0, 0, 0, 1, 1]},
        {"input_ids": "[5, 6, 7, 8]", "assistant_masks": [False, False, True, True]},
        {"input_ids": [5, 6], "labels": [5, -100]},
        {"input_ids": [1.0, 2.0, 3.0], "labels": None},
    ]
    rows = rows_of(jsonl(tmp_path / "a.jsonl", records), seq_len=4)
    assert pieces(rows) == [*3 * [([5, 6, 7, 8], [-100, -100, 7, 8])], ([1, 2, 3], [-100, 2, 3])]


def test_a_closing_token_ends_every_document_once(tmp_path):
    tokenizer = small_tokenizer(t.CALL_OR_TEXT, t.SPECIALS)
    tokenizer.close_with(tokenizer.eos_id)
    path = jsonl(tmp_path / "a.jsonl", [{"messages": [Q, assistant("a")]}, {"text": "t"}])
    assert shown(rows_of(path, tokenizer), tokenizer) == [QA.replace("⟧", "</s>⟧"), "<s>⟦t</s>⟧"]


def test_the_summary_names_the_kinds(tmp_path):
    sharegpt = {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}
    assert "read as ShareGPT" in summary(tmp_path, sharegpt)
    mixed = summary(tmp_path, sharegpt, {"instruction": "q", "output": "a"}, sharegpt, {"input_ids": [1, 2]})
    assert "read as ShareGPT (2) + Alpaca (1) + input_ids (1)" in mixed
    assert describe_records({"records": 3, "unused": 1}) == ["1 records left out as blank or unanswered"]


def test_prepare_shows_documents_as_they_are_trained(tmp_path, capsys):
    tokenizer_with(t.CALL_OR_TEXT).save(tmp_path / "tokenizer")
    records = [{"messages": [Q, assistant("a")]}, {"text": "é\x1b[2J\r⟧\u202e\n😀"}, {"text": "unseen"}]
    path = jsonl(tmp_path / "a.jsonl", records)
    prepare.command([f"data.train={path}", f"data.tokenizer={tmp_path / 'tokenizer'}", "show=2"])
    printed = capsys.readouterr().out
    assert f"document 1: 22 tokens, 2 targets\n{QA}\n" in printed
    assert "<s>⟦é\\x1b[2J\\r\\u27e7\\u202e\n😀</s>⟧" in printed and "unseen" not in printed
