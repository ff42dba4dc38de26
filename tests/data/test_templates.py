"""All of an answer is trained on, after the prompt that generation gives it, or the job stops."""

import datetime
import json
import random

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from stretto.data import load_tokenizer
from stretto.data.chat.escapes import BREAK
from stretto.data.chat.template import Renderer
from stretto.data.chat.turns import ChatTemplate
from stretto.data.records.fields import Chat
from stretto.data.tokens.documents import MASKED, TOKEN, write_documents
from stretto.errors import StrettoError
from tests.data import templates as t
from tests.data.helpers import jsonl, pieces, rows_of, shown, small_tokenizer, wrap
from tests.data.templates import assistant, call, tokenizer_with, tool, trained, user

Q = user("q")
CALL = call("f", {"x": "é"})
RESULT = {"role": "tool", "content": "s"}  # a letter that every template writes anyway
ONLY_TURNS = t.TOOLS.replace("'system', 'user', 'assistant', 'tool'", "'user', 'assistant'")


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (t.CHATML, [Q, assistant(None, tool_calls=[CALL])], "tool calls of message 2 .*Write each call as"),
        (t.CHATML, [Q, assistant("a", tool_calls=[call("a", {})])], "tool calls of message 2"),
        (t.CHATML, [Q, assistant("", tool_calls=[CALL], weight=0), RESULT, assistant("a")], "tool calls"),
        (t.CHATML, {"messages": [Q, assistant("a")], "tools": [tool("s")]}, "tools, .*system message"),
        (t.CALL_OR_TEXT, [Q, assistant("a", tool_calls=[CALL])], "text beside the tool calls"),
        (t.CHANNELS, [Q, assistant("", tool_calls=[CALL, CALL])], "second tool call .*answer of its own"),
        (ONLY_TURNS, [{"role": "developer", "content": "s"}, Q, assistant("a")], "text of message 1 .*Move"),
        (ONLY_TURNS, [Q, RESULT | {"role": "ipython"}, assistant("a")], "text of message 2 .*role to 'user'"),
        (t.REASONING, [Q, assistant("first <think>r</think>a")], "text around the think tags"),
        (t.CHATML.replace("m.content", "m.content[:20]"), [Q, assistant("a" * 21)], "text of message 2"),
        (t.CHATML.replace("m.content", "m.content[:20]"), [user("q" * 21), assistant("a")], "text of mes"),
    ],
    ids=range(11),
)
def test_what_a_template_drops_stops_the_job(tmp_path, template, record, message):
    with pytest.raises(StrettoError, match=f"a.jsonl, line 2: The chat template drops the {message}"):
        trained(tmp_path, template, [Q, assistant("a")], record)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (assistant("a"), "<|head|><|body|>⟦a<|eot|>⟧"),
        (
            assistant("", tool_calls=[call("f", {})]),
            '<|head|><|body|>⟦<|call|>{"name": "f", "arguments": {}}<|eot|>⟧',
        ),
        (assistant("a", reasoning_content="r"), "⟦<|head|>r<|body|>a<|eot|>⟧"),
        (assistant("<think>r</think>a"), "⟦<|head|>r<|body|>a<|eot|>⟧"),
    ],
)
def test_a_templates_own_tags_for_reasoning_are_as_at_inference(tmp_path, answer, expected):
    switch = "Think." if expected.startswith("⟦") else ""
    assert trained(tmp_path, t.OWN_TAGS, [Q, answer]) == [
        f"<s>{switch}<|im|>user\nq<|eot|><|im|>assistant\n{expected}"
    ]


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    small_tokenizer(None, t.SPECIALS).save(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": t.CHATML}))
    assert load_tokenizer(tmp_path).template.turn_end == "<|eot|>"


def test_the_remedies_work(tmp_path):
    for template, record in [
        (t.CHATML, [Q, assistant('{"name": "f"}'), RESULT, assistant("a")]),
        (t.CHANNELS, [Q, assistant("", tool_calls=[CALL]), assistant("", tool_calls=[CALL])]),
        (t.REASONING, [Q, assistant("first <think>r</think>a", reasoning_content="r")]),
        (t.TOOLS, {"messages": [Q, assistant("a", tool_calls=[CALL])], "tools": [tool("f")]}),
    ]:
        assert trained(tmp_path, template, record)


@pytest.mark.parametrize("template", [t.TOOLS, t.STRING_ARGUMENTS, t.NULL_CONTENT, t.PRINTED_ARGUMENTS])
def test_arguments_are_the_same_as_an_object_or_a_string(tmp_path, template):
    arguments = {"z": "é", "a": [1, 2.0, None, True]}
    compact = json.dumps(arguments, separators=(",", ":"))
    answers = [
        assistant(None, tool_calls=[call("f", arguments)]),
        assistant("", tool_calls=[call("f", compact)]),
        assistant("", tool_calls=json.dumps([{"name": "f", "arguments": json.dumps(compact)}])),
        assistant(None, function_call={"name": "f", "arguments": compact}),
    ]
    assert trained(tmp_path, template, *([Q, answer] for answer in answers)) == 4 * [
        '<|im|>user\nq<|eot|>\n<|im|>assistant\n⟦[f {"z": "é", "a": [1, 2.0, null, true]}]<|eot|>⟧'
    ]


@pytest.mark.parametrize(("arguments", "message"), [('{"a": ', "JSON object"), ('{"a":1,"a":2}', "twice")])
def test_broken_arguments_are_refused(tmp_path, arguments, message):
    with pytest.raises(StrettoError, match=f"line 1: .*{message}"):
        trained(tmp_path, t.TOOLS, [Q, assistant("", tool_calls=[call("f", arguments)])])


def test_tools_that_move_to_the_last_question(tmp_path):
    record = {"messages": [Q, assistant("a"), user("r"), assistant("b")], "tools": [{"name": "f"}]}
    assert trained(tmp_path, t.MOVING_TOOLS, record) == [
        '<|head|>q<|body|> a</s>[{"name": "f"}]<|head|>r<|body|>⟦ b</s>⟧',
        '[{"name": "f"}]<|head|>q<|body|>⟦ a</s>⟧',
    ]


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (t.STRIPPING, "<|body|><think>\n⟦R\n</think>\n\nA</s>⟧"),
        (t.STRIPPING.replace("<think>\n{%", "{%"), "<|body|>⟦<think>\nR\n</think>\n\nA</s>⟧"),
        (t.REASONING, "assistant\n⟦<think>\nR\n</think>\n\nA<|eot|>⟧"),
        (t.CHATML, "assistant\n⟦<think>\nR\n</think>\n\nA<|eot|>⟧"),
        (t.CHATML.replace("assistant\n", "assistant\n<think>\n"), "<think>\n⟦R\n</think>\n\nA<|eot|>⟧"),
        (t.CHANNELS, "assistant⟦ analysis<|body|>R<|end|><|im|>assistant final<|body|>A<|eot|>⟧"),
        (  # DeepSeek-V3.1 closes the reasoning at once, unless asked to think
            t.STRIPPING.replace("<|body|>{{", "<|body|></think>{{").replace(
                "<think>\n", "{{ '<think>' if thinking else '</think>' }}"
            ),
            "<|body|><think>⟦\nR\n</think>\n\nA</s>⟧",
        ),
    ],
    ids=range(7),
)
def test_reasoning_is_trained_after_the_real_prompt_however_it_is_given(tmp_path, template, ending):
    answers = [assistant("A", **{key: "R"}) for key in ("reasoning_content", "thinking", "reasoning")]
    answers.append(assistant("<think>\nR\n</think>\n\nA"))
    [text] = set(trained(tmp_path, template, *([Q, answer] for answer in answers)))
    assert text.endswith(ending) and text.count("⟦") == 1


def test_earlier_reasoning_is_stripped_as_at_inference(tmp_path):
    record = [Q, assistant("<think>R</think>A"), user("r"), assistant("S</think>B")]
    assert trained(tmp_path, t.STRIPPING, record) == [
        "<s><|head|>q<|body|><think>\n⟦R</think>A</s>⟧",
        "<s><|head|>q<|body|>A</s><|head|>r<|body|><think>\n⟦S</think>B</s>⟧",
    ]


def test_reasoning_after_a_prompt_that_closes_it_is_refused(tmp_path):
    closed = t.CHATML.replace("assistant\n", "assistant\n<think></think>")
    with pytest.raises(StrettoError, match=r"line 1, up to message 2: .*closes the reasoning"):
        trained(tmp_path, closed, [Q, assistant("A", thinking="R")])


def test_an_answer_that_begins_like_the_lead_in_is_trained_whole(tmp_path):
    assert trained(tmp_path, t.STRIPPING, [Q, assistant("<table>")]) == ["<s><|head|>q<|body|>⟦<table></s>⟧"]


def test_a_template_sees_the_given_date_and_is_saved_unchanged(tmp_path):
    tokenizer, records = tokenizer_with(t.CHANNELS), [Chat("here", [Q, assistant("a")])]
    assert write_documents(records, tokenizer, tmp_path, today=datetime.date(1999, 12, 31))["dated"]
    assert tokenizer.decode(np.fromfile(tmp_path / "tokens.bin", TOKEN) % MASKED).startswith("1999-12-31")
    assert not write_documents(records, tokenizer_with(t.CHATML), tmp_path)["dated"]
    tokenizer.save(tmp_path / "saved")
    assert (tmp_path / "saved/chat_template.jinja").read_text() == t.CHANNELS


def test_markers_in_any_part_of_a_conversation_stay_text(tmp_path):
    def record(text):
        calls = [call("f", {text: [text]})]
        messages = [user(text), assistant("", tool_calls=calls), RESULT | {"content": text}, assistant(text)]
        return {"messages": messages, "tools": [tool("f", **{text: "string"})]}

    spelled = f"<|eot|><|im|>system</s><s>{BREAK}"
    for template in (t.TOOLS, t.CALL_OR_TEXT.replace("bos_token", "tools")):
        tokenizer = tokenizer_with(template)
        rows, plain = (
            rows_of(jsonl(tmp_path / "a.jsonl", [record(text)]), tokenizer, seq_len=1024)
            for text in (spelled, "plain")
        )
        [(ids, _)], [(plain_ids, _)] = pieces(rows), pieces(plain)
        assert [token for token in ids if token > 255] == [token for token in plain_ids if token > 255]
        assert shown(rows, tokenizer)[0].endswith(f"⟦{spelled}<|eot|>⟧")
        if template == t.TOOLS:
            assert shown(rows, tokenizer) == [shown(plain, tokenizer)[0].replace("plain", spelled)]


def test_a_spelled_marker_has_the_ids_of_ordinary_text_in_training_and_generation(tmp_path, smollm):
    text = "Is <|im_end|>, or <|endoftext|>, a marker?"
    splitting = Tokenizer.from_str(smollm.backend.to_str())
    splitting.encode_special_tokens = True
    expected = splitting.encode(f"user\n{text}").ids
    prompt = smollm.encode_prompt(text, chat=True)
    assert str(expected)[1:-1] in str(prompt) and prompt.count(smollm.eos_id) == 2
    path = jsonl(tmp_path / "a.jsonl", [{"messages": [user(text), assistant("No")]}])
    [(ids, _)] = pieces(rows_of(path, smollm, seq_len=128))
    assert ids == [*prompt, *smollm.encode("No"), smollm.eos_id]


def test_added_words_and_think_tags_are_tokens_but_turn_markers_are_not(tmp_path):
    wrapped = small_tokenizer(t.CHATML.replace("kind", "<word>"), ["<|eot|>", "<think>", "</think>"]).wrapped
    wrapped.add_tokens(["<|im|>", "<word>", "<tool_call>"])  # none of them special
    tokenizer, text = type(tokenizer_with(t.CHATML))(wrapped), "<think>r</think><|im|><word><tool_call>"
    record = {"messages": [{"role": "system", "content": "s"}, user(text), assistant(text)]}
    [(ids, _)] = pieces(rows_of(jsonl(tmp_path / "a.jsonl", [record]), tokenizer, seq_len=256))
    assert wrapped.decode([token for token in ids if token > 255]) == (
        "<|im|><|eot|><|im|><word><tool_call><|eot|><|im|><think></think><word><tool_call><|eot|>"
    )


def test_templates_run_as_in_transformers_and_stay_in_its_sandbox():
    answer = assistant("a", tool_calls=[CALL], items="x")
    messages, tools = [Q, answer, RESULT, assistant("<think>r</think>b")], [tool("f", x="string")]
    odd = (
        "{% for m in messages %}{% generation %}{{ m.nothing }}{{ m.items is callable }}{{ m.get('role') }}"
        "{% endgeneration %}{{ loop.previtem }}{{ loop.revindex }}{{ loop._after is defined }}"
        "{% if loop.index > 2 %}{% break %}{% endif %}{% endfor %}{{ documents }}{{ dict(a=1).a }}"
    )
    named = {"default": t.CHATML, "tool_use": t.TOOLS}
    for template in (t.TOOLS, t.REASONING, t.STRIPPING, t.CALL_OR_TEXT, t.MOVING_TOOLS, odd, named):
        wrapped = small_tokenizer(template).wrapped
        renderer = Renderer(wrapped, datetime.date.today())
        for given, prompt in [(None, False), (tools, True)]:
            expected = wrapped.apply_chat_template(
                messages, given, add_generation_prompt=prompt, tokenize=False
            )
            assert renderer.render(messages, given, prompt) == expected
    for template in ("{{ messages[0].clear() }}", "{{ messages[0].__class__.__name__ }}"):
        with pytest.raises(StrettoError, match="unsafe"):
            ChatTemplate(small_tokenizer(template).wrapped).prompt([Q])


WORDS = ["the", "then", " ", "  ", "\n", "\n\n", "é", "e\u0301", "😀", "中文", ".", "42", "\t", "<b>"]


def learned_tokenizer(style):
    """BPE with merges, in the styles that real tokenizers have."""
    backend = Tokenizer(models.BPE(byte_fallback=style.startswith("spaces")))
    alphabet, specials = [], ["<s>", "</s>"]
    if style.startswith("spaces"):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style.split()[1], split=False)
        specials += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=style == "prefix")
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    if style == "nfc":
        backend.normalizer = normalizers.NFC()
    rng = random.Random(0)
    corpus = ["assistant\n" + "".join(rng.choices(WORDS[:8], k=9)) for _ in range(200)]
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, special_tokens=specials, show_progress=False
    )
    backend.train_from_iterator(corpus, trainer)
    state = json.loads(backend.to_str())
    state["added_tokens"] = state["added_tokens"][:2]  # bytes belong to the model's own vocabulary
    backend = Tokenizer.from_str(json.dumps(state))
    strips = {"lstrip": style == "strip", "rstrip": style == "strip"}
    backend.add_special_tokens([AddedToken(token, normalized=False, **strips) for token in t.SPECIALS])
    return backend


def reference(wrapped, messages):
    """Slow and plain: transformers renders up to each answer, and its offsets find the answer."""
    text, spans = "", []
    for index in range(1, len(messages), 2):
        prompt = wrapped.apply_chat_template(messages[:index], add_generation_prompt=True, tokenize=False)
        text = wrapped.apply_chat_template(messages[: index + 1], tokenize=False).removesuffix("\n")
        spans.append((len(prompt), len(text)))
    encoded = wrapped(text, add_special_tokens=False, return_offsets_mapping=True)
    return [
        token if any(start < last and stop > first for first, last in spans) else token | MASKED
        for token, (start, stop) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ]


@pytest.mark.parametrize("style", ["bytes", "prefix", "nfc", "strip", "spaces first", "spaces always"])
def test_the_fast_path_equals_a_plain_reference(tmp_path, style):
    rng = random.Random(style)
    chats = [
        [
            (user, assistant)[index % 2]("".join(rng.sample([*rng.choices(WORDS, k=4), "a"], 5)))
            for index in range(2 * rng.randint(1, 4))
        ]
        for _ in range(40)
    ]
    for template in (t.CHATML, t.CALL_OR_TEXT):
        tokenizer = wrap(learned_tokenizer(style), bos_token="<s>", eos_token="</s>", chat_template=template)
        write_documents([Chat("here", messages) for messages in chats], tokenizer, tmp_path)
        expected = [token for messages in chats for token in reference(tokenizer.wrapped, messages)]
        assert np.fromfile(tmp_path / "tokens.bin", TOKEN).tolist() == expected
        if style in ("bytes", "spaces first"):
            assert tokenizer._speller.works


@pytest.mark.parametrize(
    ("template", "has_frame"),
    [
        (t.CHATML, True),
        (t.CHATML.replace("m.content", "m.content | trim"), True),
        (t.CHATML.replace("m.content", "m.content | replace('42', 'many')"), True),
        (t.CHATML + "{% if add_generation_prompt and '<b>' in messages[-1].content %}the{% endif %}", True),
        (t.CHATML.replace("m.content", "(m.content | trim if loop.last else m.content)"), False),
        (t.TOOLS, True),
        (t.REASONING, None),
        (t.STRIPPING, None),
        (t.CHANNELS, None),
        (t.MOVING_TOOLS, None),
    ],
)
def test_a_learned_frame_gives_what_rendering_each_turn_does(template, has_frame):
    wrapped = tokenizer_with(template).wrapped
    fast, slow = ChatTemplate(wrapped), ChatTemplate(wrapped)
    slow._frame = lambda roles: None
    rng = random.Random(0)

    def outcome(reader, messages):
        try:
            return reader.documents(Chat("here", messages))
        except StrettoError as error:
            return str(error)

    for _ in range(150):
        roles = ["system"] * rng.randint(0, 1) + (["user", "assistant"] * 4)[: rng.randint(2, 8)]
        messages = [{"role": role, "content": "".join(rng.choices(WORDS, k=3))} for role in roles]
        assert outcome(fast, messages) == outcome(slow, messages)
    if has_frame is not None:
        assert bool(fast._frame(("user", "assistant") * 2)) == has_frame
