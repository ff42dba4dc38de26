"""A stored run resumes on the tokens that it began with, or is told why it cannot."""

import datetime
import gzip
import json
import os
import shutil
from itertools import islice
from pathlib import Path

import pytest

from stretto.data import DataConfig, Loader, prepare
from stretto.data.preparation import corpus
from stretto.errors import StrettoError
from tests.data.helpers import BYTES, jsonl, shown, small_tokenizer, texts

# Two files and the cache that the first release made of them, and the fingerprints that it gave.
STORED = Path(__file__).with_name("first-rules")
CHANGED = {"fingerprint": "499bc7eb82b97530d9d6b0c31eac4b4c"}  # it read changed.tsv's five records as three
SAME = {"fingerprint": "e33934d52aa6d7f669d5fc073ed0f079"}
LINKED = {"fingerprint": "6ae3833dfdcd8266414539c301b2d5ee"}  # a file and a link to its folder, read twice
DATED = {"fingerprint": "7cf28f79e64c6ee5af8ea9da006ef75c"}  # CHAT under TEMPLATE on DAY

TEMPLATE = (
    "{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
DAY, NEXT_DAY = datetime.date(2026, 3, 9), datetime.date(2026, 3, 10)
RECORDS = [{"text": f"record {number}", "body": "other"} for number in range(10)]


def resume(origin, train, tokenizer=BYTES, split="train", today=None, **keys):
    stored = json.loads(json.dumps(origin))
    return prepare(DataConfig(train=train, **keys), tokenizer, split, origin=stored, today=today)


@pytest.fixture
def stored(tmp_path, cache, monkeypatch):
    shutil.copytree(STORED / "cache", cache, dirs_exist_ok=True)
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("cache"))
    monkeypatch.chdir(tmp_path)


def test_a_first_run_keeps_its_tokens_and_order_while_a_new_one_gets_the_new_rules(stored):
    rows = resume(CHANGED, "changed.tsv", seq_len=16)
    [batch] = next(Loader(rows, 3, 3, seed=5).from_row(0)).batches
    order = [BYTES.decode(row).rstrip("\0") for row in batch.ids.tolist()]
    assert order == ["\t3\nfourfive", "onetwo\t2\nthree\t", "onetwo\t2\nthree\t"]
    assert "3 records" in rows.summary()
    Path("changed.tsv").rename("moved.tsv")
    assert resume(rows.origin, "moved.tsv", seq_len=None).fingerprint == CHANGED["fingerprint"]
    valid = resume(rows.origin, "moved.tsv", split="valid", valid="moved.tsv", seq_len=None)
    assert valid.fingerprint == CHANGED["fingerprint"]
    with pytest.raises(StrettoError, match=r"data\.quoted"):
        texts("moved.tsv")
    assert len(texts("moved.tsv", quoted=False)) == 5


@pytest.mark.parametrize("keys", [{"train": "same.jsonl"}, {"train": "changed.tsv", "text_field": "id"}])
def test_a_first_run_notices_other_data_though_its_tokens_are_at_hand(stored, keys):
    with pytest.raises(StrettoError, match=r"other contents.*undo that change"):
        resume(CHANGED, seq_len=16, quoted=False, **keys)


def test_a_first_run_without_its_cache(stored, cache):
    shutil.rmtree(cache)
    Path("same.jsonl.gz").write_bytes(gzip.compress(Path("same.jsonl").read_bytes()))
    for name in ("same.jsonl", "same.jsonl.gz"):
        assert resume(SAME, name, seq_len=16).fingerprint == SAME["fingerprint"]
    for quoted in (None, False):
        with pytest.raises(StrettoError, match=r"earlier rules.*point data\.cache_dir"):
            resume(CHANGED, "changed.tsv", seq_len=16, quoted=quoted)
    shutil.copytree(STORED / "cache", "kept")
    assert resume(CHANGED, "changed.tsv", seq_len=16, cache_dir="kept")
    assert resume(CHANGED, "changed.tsv", seq_len=16, quoted=True)


def test_a_first_run_goes_on_reading_a_linked_file_twice(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/x.txt").write_text("linked")
    (tmp_path / "b").symlink_to("a")
    rows = resume(LINKED, tmp_path, seq_len=16)
    assert rows.targets == resume(rows.origin, tmp_path, seq_len=16).targets == 2 * len("linked")


@pytest.mark.parametrize("name", ["tokens.bin", "documents.bin", "rows-16/pieces.bin", "rows-16/rows.bin"])
@pytest.mark.parametrize("opened_before", [False, True])
def test_damage_to_an_entry_without_checksums_is_noticed(stored, cache, name, opened_before):
    if opened_before:
        resume(SAME, "same.jsonl", seq_len=16)
    for path in cache.glob(f"data-1/*/{name}"):
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(StrettoError, match="is unusable"):
        resume(SAME, "same.jsonl", seq_len=16)


def test_an_entry_without_checksums_opens_where_nothing_can_be_written(stored, cache, monkeypatch):
    before = set(cache.rglob("*"))
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert resume(SAME, "same.jsonl", seq_len=16).batch([0, 1], 2).labels.ge(0).sum() == 7
    assert set(cache.rglob("*")) == before


def test_a_run_survives_a_later_change_of_rules(tmp_path, cache, monkeypatch):
    path = jsonl(tmp_path / "a.jsonl", RECORDS)
    keys = {
        "train": [path, jsonl(tmp_path / "b.jsonl", RECORDS[:5])],
        "weights": [1, 2],
        "valid_fraction": 0.2,
    }
    first = prepare(DataConfig(**keys), BYTES)
    write = corpus.write_documents
    for module in ("corpus", "origin", "prepare"):
        monkeypatch.setattr(f"stretto.data.preparation.{module}.RULES", corpus.RULES + (module == "corpus"))
    monkeypatch.setattr(
        corpus, "write_documents", lambda records, *a, **k: write(islice(records, 1, None), *a, **k)
    )
    assert prepare(DataConfig(**keys), BYTES).fingerprint != first.fingerprint
    assert resume(resume(first.origin, **keys).origin, **keys).fingerprint == first.fingerprint
    shutil.rmtree(cache)
    with pytest.raises(StrettoError, match="earlier rules"):
        resume(first.origin, **keys)


def test_a_converted_file_resumes_with_or_without_the_cache(tmp_path, cache):
    first = prepare(DataConfig(train=jsonl(tmp_path / "a.jsonl", RECORDS), valid_fraction=0.2), BYTES)
    (tmp_path / "b.csv").write_text("text\n" + "\n".join(record["text"] for record in RECORDS))
    for _ in range(2):
        assert resume(first.origin, tmp_path / "b.csv", valid_fraction=0.2).fingerprint == first.fingerprint
        shutil.rmtree(cache)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": ["b.jsonl", "b.jsonl"]}, "data.train has other contents"),
        ({"text_field": "body"}, "data.text_field was text and is now body"),
        ({"seq_len": 32}, "data.seq_len was 16 and is now 32"),
        ({"weights": [2, 1]}, r"data.weights was \[1, 1\] and is now \[2, 1\]"),
        ({"weights": None}, "data.weights was .* and is now null"),
        ({"valid_fraction": 0.2}, "data.valid_fraction was null and is now 0.2"),
        ({"tokenizer": small_tokenizer}, "another tokenizer"),
    ],
)
def test_a_change_is_refused_by_name(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "a.jsonl", RECORDS)
    jsonl(tmp_path / "b.jsonl", RECORDS[:5])
    keys = {"train": ["a.jsonl", "b.jsonl"], "weights": [1, 1], "seq_len": 16}
    origin = prepare(DataConfig(**keys), BYTES).origin
    assert resume(origin, **keys | {"weights": [0.5, 0.5]})
    with pytest.raises(StrettoError, match=f"{message}.*undo that change"):
        resume(origin, **keys | {key: value() if callable(value) else value for key, value in change.items()})


def test_a_run_keeps_its_date_and_a_new_run_takes_its_own(tmp_path, cache):
    tokenizer, path = small_tokenizer(TEMPLATE), jsonl(tmp_path / "a.jsonl", [CHAT])
    first = prepare(DataConfig(train=path), tokenizer, today=DAY)
    for _ in range(2):  # the second time, the later day fills the empty cache first
        later = prepare(DataConfig(train=path), tokenizer, today=NEXT_DAY)
        assert shown(later, tokenizer) == ["10 Mar 2026user: Hi</s>assistant: ⟦Hello</s>⟧"]
        for split in ("train", "valid"):
            rows = resume(first.origin, path, tokenizer, split, NEXT_DAY, valid=path)
            assert shown(rows, tokenizer) == ["09 Mar 2026user: Hi</s>assistant: ⟦Hello</s>⟧"]
        shutil.rmtree(cache)
    with pytest.raises(StrettoError, match=r"data\.date was 2026-03-09 and is now 2026-03-10"):
        resume(first.origin, path, tokenizer, date="2026-03-10")


def test_tokens_without_a_date_serve_every_day(tmp_path):
    tokenizer, config = small_tokenizer(TEMPLATE), DataConfig(train=jsonl(tmp_path / "a.jsonl", RECORDS))
    assert prepare(config, tokenizer, today=DAY).folder == prepare(config, tokenizer, today=NEXT_DAY).folder


def test_a_first_run_finds_its_date(tmp_path):
    tokenizer, path = small_tokenizer(TEMPLATE), jsonl(tmp_path / "a.jsonl", [CHAT])
    just_after_midnight = datetime.datetime(2026, 3, 10, 0, 1).timestamp()
    rows = resume(DATED | {"time": just_after_midnight}, path, tokenizer, seq_len=128)
    assert rows.origin["date"] == "2026-03-09"
    with pytest.raises(StrettoError, match=r"set data\.date"):
        resume(DATED, path, tokenizer, seq_len=128)
    assert resume(DATED, path, tokenizer, seq_len=128, date="2026-03-09").fingerprint == rows.fingerprint
