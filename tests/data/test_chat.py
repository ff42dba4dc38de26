import csv
import json

import pyarrow.parquet
import pytest

from stretto.errors import StrettoError
from tests.data.helpers import jsonl, pieces, rows_of, shown, small_tokenizer

LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
)
# No generation prompt; the system message moves into the last message, if that is the user's.
MISTRAL = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content + '|' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% else %}{{ ' ' + m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
QWEN2 = (
    "{% for tool in tools or [] %}{{ tool.name }};{% endfor %}"
    "{% for m in messages %}<|im|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls is defined %}call {{ m.tool_calls[0].name }}{% endif %}<|eot|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im|>assistant\n{% endif %}"
)
# Only the last answer keeps its reasoning.
QWEN3 = (
    "{% for m in messages %}<|im|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "<|eot|>\n{% endfor %}{% if add_generation_prompt %}<|im|>assistant\n{% endif %}"
)
LEAD_IN = QWEN2.replace("assistant\n", "assistant\n<think>")
PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SPECIALS = ["<|head|>", "<|body|>", "<|eot|>", "<|im|>"]


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def trained(tmp_path, template, *records):
    tokenizer = small_tokenizer(template, SPECIALS)
    return shown(rows_of(jsonl(tmp_path / "a.jsonl", records), tokenizer, seq_len=256), tokenizer)


def test_smollm_trains_on_answers_and_their_end_tokens(tmp_path, smollm):
    record = chat("Say yes", "yes", "And ok?", "ok 😀")
    rows = rows_of(jsonl(tmp_path / "a.jsonl", [record]), smollm)
    [(ids, _)] = pieces(rows)
    assert ids == smollm.wrapped.apply_chat_template(record["messages"])["input_ids"][:-1]  # bar a line end
    assert smollm.wrapped.pad_token_id == smollm.eos_id
    assert shown(rows, smollm)[0].endswith(
        "Say yes<|im_end|>\n<|im_start|>assistant\n⟦yes<|im_end|>⟧\n"
        "<|im_start|>user\nAnd ok?<|im_end|>\n<|im_start|>assistant\n⟦ok 😀<|im_end|>⟧"
    )


def test_llama3_style_has_one_bos_and_its_own_turn_end(tmp_path):
    assert trained(tmp_path, LLAMA3, chat("a", " a ", "user", "é", "unanswered")) == [
        "<s><|head|>user<|body|>\n\na<|eot|><|head|>assistant<|body|>\n\n⟦a<|eot|>⟧"
        "<|head|>user<|body|>\n\nuser<|eot|><|head|>assistant<|body|>\n\n⟦é<|eot|>⟧"
    ]


def test_mistral_style_keeps_the_system_message_where_inference_has_it(tmp_path):
    assert trained(tmp_path, MISTRAL, chat("q", "a", "r", "b")) == [
        "<s>[INST] q[/INST]⟦ a</s>⟧[INST] r[/INST]⟦ b</s>⟧"
    ]
    assert trained(tmp_path, MISTRAL, chat("q", "a", "r", "b", system="S")) == [
        "<s>[INST] S|q[/INST]⟦ a</s>⟧",
        "<s>[INST] q[/INST] a</s>[INST] S|r[/INST]⟦ b</s>⟧",
    ]


def test_a_template_that_rewrites_earlier_turns_trains_each_answer_once_and_in_full(tmp_path):
    assert trained(tmp_path, QWEN3, chat("q", "<think>x</think>a", "r", "<think>y</think>b")) == [
        "<|im|>user\nq<|eot|>\n<|im|>assistant\na<|eot|>\n<|im|>user\nr<|eot|>\n"
        "<|im|>assistant\n⟦<think>y</think>b<|eot|>⟧",
        "<|im|>user\nq<|eot|>\n<|im|>assistant\n⟦<think>x</think>a<|eot|>⟧",
    ]


def test_a_lead_in_that_only_prompts_have_is_left_out(tmp_path):
    assert trained(tmp_path, LEAD_IN, chat("q", "a")) == ["<|im|>user\nq<|eot|>\n<|im|>assistant\n⟦a<|eot|>⟧"]


def test_a_template_without_end_tokens_still_teaches_to_stop(tmp_path):
    assert trained(tmp_path, PLAIN, chat("q", "a")) == ["user: q\nassistant:⟦ a</s>⟧"]


def test_stop_ids_cover_the_turn_end():
    for template, stops in [
        (LLAMA3, "</s><|eot|>"),
        (QWEN3, "</s><|eot|>"),
        (MISTRAL, "</s>"),
        (PLAIN, "</s>"),
    ]:
        tokenizer = small_tokenizer(template, SPECIALS)
        assert list(tokenizer.stop_ids) == tokenizer.encode(stops)


def test_tool_calls_are_targets_and_their_results_are_not_in_any_format(tmp_path):
    messages = [
        {"role": "User", "content": "q", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "seven"},
    ]
    record = {"messages": messages, "tools": [{"name": "f"}]}
    jsonl(tmp_path / "a.jsonl", [record])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([record, map(json.dumps, record.values())])
    tokenizer = small_tokenizer(QWEN2, SPECIALS)
    assert shown(rows_of(tmp_path, tokenizer), tokenizer) == 3 * [
        "f;<|im|>user\nq<|eot|>\n<|im|>assistant\n⟦call f<|eot|>⟧\n"
        "<|im|>tool\n7<|eot|>\n<|im|>assistant\n⟦seven<|eot|>⟧"
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages | length }}" + QWEN2, "answer's start cannot be found"),
    ],
)
def test_a_template_that_cannot_serve_a_record_is_reported_with_the_place(tmp_path, template, message):
    with pytest.raises(StrettoError, match=f"a.jsonl, line 2, up to message 2: .*{message}"):
        trained(tmp_path, template, {"text": "fine"}, chat("q", "a"))


def test_unanswered_conversations_are_counted_and_are_an_error_if_there_are_no_others(tmp_path):
    tokenizer = small_tokenizer(QWEN2, SPECIALS)
    rows = rows_of(jsonl(tmp_path / "a.jsonl", [chat("q"), chat("q", "a"), chat()]), tokenizer)
    assert "2 records left out" in rows.summary()
    with pytest.raises(StrettoError, match="nothing to learn in the 2 records"):
        rows_of(jsonl(tmp_path / "a.jsonl", [chat("q"), chat("r")]), tokenizer)


def test_completions(tmp_path, gpt2):
    pairs = [("Two and two?", " Four "), ("Say: ", "yes"), ("Nothing", "")]
    path = jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
    assert shown(rows_of(path, gpt2), gpt2) == [
        "Say:⟦ yes<|endoftext|>⟧",  # one token spans the border
        "Two and two?⟦ Four <|endoftext|>⟧",
    ]
    with_bos = small_tokenizer()
    assert shown(rows_of(path, with_bos), with_bos)[0] == "<s>Say: ⟦yes</s>⟧"


def test_an_answer_of_weight_zero_is_context_only(tmp_path):
    record = chat("a", "wrong", "b", "right")
    record["messages"][1]["weight"] = 0
    [text] = trained(tmp_path, QWEN2, record)
    assert "wrong" in text and text.count("⟦") == 1 and text.endswith("⟦right<|eot|>⟧")


def test_conversations_that_would_take_too_long_are_refused(tmp_path, monkeypatch):
    with pytest.raises(StrettoError, match=r"line 1: .*at most 1,000 messages"):
        trained(tmp_path, QWEN2, chat(*"a" * 1002))
    monkeypatch.setattr("stretto.data.chat.turns.MAX_RECORD", 1000)
    record = chat(*["a", "b</think>c"] * 20)
    assert trained(tmp_path, QWEN2, record)
    with pytest.raises(StrettoError, match=r"line 1: .*rewrites earlier turns"):
        trained(tmp_path, QWEN3, record)
