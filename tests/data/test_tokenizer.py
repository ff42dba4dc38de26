import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from stretto.data import load_tokenizer
from stretto.errors import StrettoError
from tests.data.helpers import BYTES, END, small_tokenizer

TEXT = "héllo  世界 😀 .\n"


def test_saved_bytes_give_the_same_ids_in_transformers(tmp_path):
    BYTES.save(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    text = TEXT + "".join(map(chr, range(0x800))) + "<|endoftext|>e\u0301"
    encoded = theirs(text, return_offsets_mapping=True)
    [(ids, places)] = BYTES.encode_located([text])
    assert encoded.input_ids == BYTES.encode(text) == ids.tolist()
    assert encoded.offset_mapping == list(map(tuple, places.tolist()))
    assert theirs.decode(ids) == text
    assert (len(theirs), theirs.eos_token_id) == (BYTES.vocab_size, END)
    assert BYTES.encode("é") == [0xC3, 0xA9]
    assert type(load_tokenizer(tmp_path)) is type(BYTES)


def test_a_template_added_to_saved_bytes_is_honoured(tmp_path):
    BYTES.save(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert load_tokenizer(tmp_path).encode_prompt("hi", chat=True) == list(b"Q: hi")


def test_a_saved_tokenizer_comes_back_the_same(tmp_path, smollm):
    smollm.save(tmp_path)
    again = load_tokenizer(tmp_path)
    assert again.encode_prompt(TEXT, chat=True) == smollm.encode_prompt(TEXT, chat=True)
    assert again.fingerprint == smollm.fingerprint


def test_streaming_never_splits_a_character(gpt2):
    for tokenizer in (BYTES, gpt2):
        ids = [*tokenizer.encode(TEXT), tokenizer.eos_id]
        assert "".join(map(tokenizer.stream(), ids)) == tokenizer.decode(ids) == TEXT


def test_prompts_start_as_documents_do(gpt2, smollm):
    with_bos = small_tokenizer()
    assert with_bos.encode_prompt("hi") == with_bos.wrapped("hi").input_ids == [256, *with_bos.encode("hi")]
    assert gpt2.encode_prompt("") == [50256]
    question = [{"role": "user", "content": "hi"}]
    expected = smollm.wrapped.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    assert smollm.encode_prompt("hi", chat=True) == expected
    assert smollm.has_chat_template and not gpt2.has_chat_template
    with pytest.raises(StrettoError, match="no chat template"):
        gpt2.encode_prompt("hi", chat=True)


def test_truncation_and_padding_saved_in_a_tokenizer_are_ignored(tmp_path):
    tokenizer = small_tokenizer()
    tokenizer.backend.enable_truncation(3)
    tokenizer.backend.enable_padding(length=9)
    tokenizer.save(tmp_path)
    assert len(load_tokenizer(tmp_path).encode("abcde")) == 5


def test_an_unusable_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(StrettoError, match=r"no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "config.json").unlink()
    BYTES.save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    with pytest.raises(StrettoError, match="no eos_token"):
        load_tokenizer(tmp_path)


def test_code_in_a_tokenizer_folder_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", null]}}'
    )
    with pytest.raises(StrettoError, match="cannot be used"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


CHATML = "{% for m in messages %}<|a|>{{ m.role }}\n{{ m.content }}<|z|>\n{% endfor %}"


@pytest.mark.parametrize("source", ["file", "json", "tokenizer"])
def test_a_template_brings_the_markers_that_the_tokenizer_lacks(tmp_path, source):
    (tmp_path / "file").write_text(CHATML, "utf-8-sig")
    small_tokenizer(CHATML, ["<|unused|>", "<|a|>", "<|z|>"]).save(tmp_path / "tokenizer")
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": CHATML}))
    tokenizer = load_tokenizer(None, tmp_path / source.replace("json", "t.json"), ["zork", "<|z|>", "zork"])
    tokenizer.save(tmp_path / "saved")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "saved")
    ids = theirs.apply_chat_template([{"role": "user", "content": "a zork"}])["input_ids"]
    assert ids == tokenizer.encode_prompt("a zork", chat=True) == [259, *b"user\na ", 257, 258, 10]
    assert (tokenizer.vocab_size, tokenizer.stop_ids) == (260, (END, 258))
    assert theirs.decode(ids, skip_special_tokens=True) == "user\na zork\n"


def test_unusable_templates_and_tokens_are_refused(tmp_path):
    BYTES.save(tmp_path / "plain")
    (tmp_path / "prose").write_text("Not a template.")
    (tmp_path / "broken").write_text("{% for m in messages %}")
    for name, message in [
        ("plain", "has no chat template"),
        ("prose", "does not write a conversation"),
        ("broken", "fails on a plain conversation"),
        ("missing/t.jinja", "neither a readable"),
    ]:
        with pytest.raises(StrettoError, match=message):
            load_tokenizer(None, tmp_path / name)
    for tokens, message in [([7], "Quote each one"), ([""], "not a token"), (["naïve"], "Remove it")]:
        with pytest.raises(StrettoError, match=message):
            load_tokenizer(None, new_tokens=tokens)


@pytest.mark.parametrize("named", [False, True], ids=["alone", "with Llama's class"])
@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_folder_gives_the_ids_of_sentencepiece(tmp_path, kind, named):
    lines = Path(__file__).read_text().splitlines()
    like_llama = {
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type=kind,
            vocab_size=400,
            hard_vocab_limit=False,
            minloglevel=2,
            num_threads=1,
            **(like_llama if kind == "bpe" else {}),
        )
    if named:
        (tmp_path / "tokenizer_config.json").write_text(
            '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
        )
    theirs, ours = (
        sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")),
        load_tokenizer(tmp_path),
    )
    ours.save(tmp_path / "saved")
    texts = [TEXT, *(line.strip() for line in lines[:40] if "<" not in line)]
    for tokenizer in (ours, load_tokenizer(tmp_path / "saved")):
        assert [tokenizer.encode(text) for text in texts] == theirs.encode(texts)
        assert (tokenizer.eos_id, list(tokenizer.start_ids)) == (theirs.eos_id(), [theirs.bos_id()] * named)
    assert_a_new_word_keeps_the_text(tmp_path)
    if kind == "bpe" and named:  # the two ways in which older Llama models put a space after added tokens
        (tmp_path / "tokenizer_config.json").write_text(
            '{"tokenizer_class": "LlamaTokenizer", "legacy": true}'
        )
        assert_a_new_word_keeps_the_text(tmp_path)
    elif kind == "bpe":
        steps = tokenizers.normalizers
        ours.backend.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
        ours.backend.pre_tokenizer = None
        ours.save(tmp_path / "saved")
        assert_a_new_word_keeps_the_text(tmp_path / "saved")


def assert_a_new_word_keeps_the_text(folder):
    before, added = load_tokenizer(folder), load_tokenizer(folder, new_tokens=["zork"])
    added.save(folder / "added")
    for tokenizer in (added, load_tokenizer(folder / "added")):
        assert tokenizer.encode(TEXT) == before.encode(TEXT)
        for text in ("azorkb", "a zork b", "zork."):
            ids = tokenizer.encode(text)
            assert tokenizer.backend.token_to_id("zork") in ids and tokenizer.decode(ids) == text
