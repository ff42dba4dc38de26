import itertools
import random
import tracemalloc
from collections import Counter
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from stretto.data.store import packing
from stretto.data.tokens import documents, passages
from stretto.errors import StrettoError
from tests.data.helpers import END, jsonl, pieces, rows_of, small_tokenizer, targets, wrap


def test_two_packed_documents(tmp_path):
    rows = rows_of(jsonl(tmp_path / "a.jsonl", [{"text": "\1\2"}, {"text": "\4\5\6\7"}]), seq_len=10)
    batch = rows.batch([0], 1)
    assert batch.ids.tolist() == [[1, 2, END, 4, 5, 6, 7, END, 0, 0]]
    assert batch.labels.tolist() == [[-100, 2, END, -100, 5, 6, 7, END, -100, -100]]
    assert batch.offsets.tolist() == [0, 3, 8, 10]
    assert rows.summary() == "2 records in 1 rows of 10 tokens, 6 targets, 20.0% filler, read as text"


@pytest.mark.parametrize("seq_len", [2, 3, 7, 16, 64])
def test_each_target_appears_once_after_its_own_predecessor(tmp_path, monkeypatch, seq_len):
    monkeypatch.setattr(packing, "WINDOW", 16)
    monkeypatch.setattr(documents, "BATCH", 100)
    rng = random.Random(seq_len)
    records, expected = [], Counter()
    for _ in range(60):
        text = "".join(rng.choices("abcdefghijklmnopqrstuvwxyzé", k=rng.randint(1, 40)))
        cut = rng.choice([0, rng.randrange(len(text))])
        records.append({"prompt": text[:cut], "completion": text[cut:]} if cut else {"text": text})
        first = max(len(text[:cut].encode()), 1)
        expected.update(itertools.pairwise([*text.encode(), END][first - 1 :]))
    rows = rows_of(jsonl(tmp_path / "a.jsonl", records), seq_len=seq_len)

    found = Counter()
    for ids, labels in pieces(rows):
        assert labels[0] == -100
        found.update(pair for pair in zip(ids, labels[1:], strict=False) if pair[1] >= 0)
    assert found == expected
    assert rows.targets == expected.total()
    for index in range(len(rows)):
        batch = rows.batch([index], 1)
        count, tokens = rows.count([index])
        assert count == (batch.labels >= 0).sum() > 0
        assert batch.ids[0, :tokens].all() and not batch.ids[0, tokens:].any()  # filler only at the end


def test_conversations_stay_whole_and_pack_tightly(tmp_path):
    rng = random.Random(0)
    lengths = [rng.randint(5, 100) for _ in range(500)] + [128]
    records = [{"prompt": "q", "completion": "a" * (length - 2)} for length in lengths]
    rows = rows_of(jsonl(tmp_path / "a.jsonl", records), seq_len=128)
    assert sorted(len(ids) for ids, _ in pieces(rows)) == sorted(lengths)
    assert len(rows) <= 1.02 * sum(lengths) / 128
    assert "0 of 501 conversations cut" in rows.summary()


def test_a_long_conversation_keeps_the_context_nearest_its_answer(tmp_path):
    rows = rows_of(jsonl(tmp_path / "a.jsonl", [{"prompt": "0123456789", "completion": "ab"}]), seq_len=8)
    assert [ids for ids, _ in pieces(rows)] == [[*b"56789ab", END]]
    assert "1 of 1 conversations cut" in rows.summary()


def sentencepiece_style(text):
    """Marks the start of every text that it is given, as Llama 2's tokenizer does."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    backend.train_from_iterator([text], trainers.BpeTrainer(vocab_size=400, show_progress=False))
    return wrap(backend, eos_token="</s>")


def test_a_text_tokenised_in_parts_has_the_ids_of_the_whole(tmp_path, monkeypatch, gpt2, smollm):
    monkeypatch.setattr(passages, "PART", 400)
    text = topics["formatstrings"].strip() + " 語" * 300
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    for tokenizer in (gpt2, smollm, small_tokenizer(), sentencepiece_style(text)):
        whole = [*tokenizer.wrapped(text, verbose=False).input_ids, tokenizer.eos_id]
        assert targets(rows_of(tmp_path / "a.txt", tokenizer)) == whole[1:]


def test_a_text_without_spaces_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "PART", 10)
    text = "語" * 35 + "\n" + "x" * 9 + " " * 25 + "y"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert targets(rows_of(tmp_path / "a.txt")) == [*text.encode()[1:], END]


def test_memory_does_not_grow_with_a_text_file(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "BATCH", 2**14)
    (tmp_path / "a.txt").write_text("one long line " * 500_000)
    tracemalloc.start()
    rows = rows_of(tmp_path / "a.txt", seq_len=4096)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows.targets == 7_000_000 - 1
    assert peak < 2_000_000


def test_large_ids_are_read_back_unchanged(tmp_path):
    backend = Tokenizer(models.WordLevel({"a": 65535, "b": 65536, "c": 70000, "</s>": 1}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = wrap(backend, eos_token="</s>")
    path = jsonl(tmp_path / "a.jsonl", [{"prompt": "a b", "completion": " c a"}, {"text": "a b c"}])
    assert tokenizer.vocab_size == 70001
    assert pieces(rows_of(path, tokenizer)) == [
        ([65535, 65536, 70000, 65535, 1], [-100, -100, 70000, 65535, 1]),
        ([65535, 65536, 70000, 1], [-100, 65536, 70000, 1]),
    ]
    with pytest.raises(StrettoError, match="nothing to learn"):
        backend.normalizer = normalizers.Replace("b", "")
        rows_of(jsonl(path, [{"text": "b"}]), wrap(backend, eos_token="</s>"))
