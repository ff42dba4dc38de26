import errno
import gzip
import hashlib
import io
import json
import os
import shutil
import struct
import sys
from pathlib import Path

import pytest

from stretto.data import DataConfig, Loader, Rows
from stretto.data.preparation import corpus
from stretto.data.preparation import prepare as preparation
from stretto.data.store import checksums
from stretto.data.store.cache import file_digest, root
from stretto.errors import StrettoError
from tests.data.helpers import END, jsonl, rows_of, small_tokenizer, texts

RECORDS = [{"text": "abcde"}, {"prompt": "xy", "completion": "z"}]


def forbid_tokenising(monkeypatch):
    monkeypatch.setattr(corpus, "write_documents", lambda *_, **__: pytest.fail("tokenised again"))


def test_the_same_content_is_tokenised_once_wherever_it_lies(tmp_path, monkeypatch):
    first = rows_of(jsonl(tmp_path / "a.jsonl", RECORDS))
    forbid_tokenising(monkeypatch)
    assert rows_of(jsonl(tmp_path / "b.jsonl", RECORDS)).fingerprint == first.fingerprint
    assert rows_of(tmp_path / "b.jsonl", seq_len=64).fingerprint != first.fingerprint


def test_the_fingerprint_follows_the_tokens_and_not_the_format(tmp_path):
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(json.dumps(RECORDS).encode()))
    path = jsonl(tmp_path / "a.jsonl", RECORDS)
    fingerprint = rows_of(path).fingerprint
    assert rows_of(tmp_path / "b.json.gz").fingerprint == fingerprint
    assert rows_of(path, small_tokenizer()).fingerprint != fingerprint
    assert rows_of(jsonl(path, [RECORDS[0], {"prompt": "x", "completion": "yz"}])).fingerprint != fingerprint


@pytest.mark.parametrize("remember_from", [0, 2**26])
def test_a_changed_file_is_noticed_even_at_the_same_size_and_date(tmp_path, monkeypatch, remember_from):
    monkeypatch.setattr("stretto.data.store.cache.REMEMBER_FROM", remember_from)
    path = tmp_path / "a.txt"
    path.write_text("one")
    before = path.stat()
    assert texts(path) == ["one"]
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        path.write_text("two")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts(path) == ["two"]


def test_a_large_file_is_hashed_once(tmp_path, monkeypatch):
    monkeypatch.setattr("stretto.data.store.cache.REMEMBER_FROM", 0)
    path = jsonl(tmp_path / "a.jsonl", RECORDS)
    file_digest(path, DataConfig())
    monkeypatch.delattr(hashlib, "file_digest")
    assert file_digest(path, DataConfig()) == hashlib.sha256(path.read_bytes()).hexdigest()


def test_where_the_cache_lies(monkeypatch, cache):
    assert root(DataConfig(cache_dir="/given")) == Path("/given")
    assert root(DataConfig()) == cache
    monkeypatch.delenv("STRETTO_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert root(DataConfig()) == Path("/xdg/stretto")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert root(DataConfig()) == Path.home() / ".cache/stretto"


def racing_case(group, path, cache):
    from unittest import mock

    import torch.distributed as dist

    with mock.patch.object(corpus, "write_documents", wraps=corpus.write_documents) as write:
        dist.barrier(group)
        rows = rows_of(path, cache_dir=cache)
    results = [None] * dist.get_world_size(group)
    dist.all_gather_object(results, (write.call_count, rows.fingerprint, rows.targets), group)
    assert sorted(results) == [(count, rows.fingerprint, 100_000) for count in (0, 0, 0, 1)]


def test_racing_ranks_tokenise_once(ranks, tmp_path, cache):
    ranks.run(4, racing_case, jsonl(tmp_path / "a.jsonl", [{"text": "hello"}] * 20_000), str(cache))


def test_a_failed_or_killed_writer_leaves_nothing_that_is_read(tmp_path, monkeypatch, cache):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = jsonl(tmp_path / "a.jsonl", RECORDS)
    with monkeypatch.context() as patch, pytest.raises(StrettoError, match=r"No space.*data.cache_dir"):
        patch.setattr(os, "fsync", full_disk)
        rows_of(path)
    assert not list(cache.rglob("*.bin"))
    entry = rows_of(path).folder.parent
    entry.rename(f"{entry}.killed.partial")
    assert rows_of(path).targets == 7
    assert not list(cache.rglob("*.partial"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("tokens.bin", "", "tokens.bin no longer has"), ("meta.json", '{"format": 2}', "it has format 2")],
)
def test_a_damaged_entry_is_reported(tmp_path, name, content, message):
    path = jsonl(tmp_path / "a.jsonl", RECORDS)
    entry = rows_of(path).folder.parent
    (entry / name).write_text(content)
    with pytest.raises(StrettoError, match=f"{entry} is unusable: {message}.*Delete"):
        rows_of(path)
    shutil.rmtree(entry)
    assert rows_of(path).targets == 7


@pytest.mark.parametrize("progress", [True, False])
def test_the_progress_bar_on_a_terminal(monkeypatch, progress):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    preparation.prepare(DataConfig(), small_tokenizer(), "valid", progress)
    assert ("Tokenising valid: 100%" in terminal.getvalue()) == progress


# RECORDS in format 1 at seq_len 4, as docs/data.md describes it. Never change this: add a format instead.
M = 1 << 31
FORMAT_1 = {
    "tokens.bin": struct.pack("<10I", *b"abcde", END, M | ord("x"), M | ord("y"), ord("z"), END),
    "documents.bin": struct.pack("<6q", 0, 6, 0, 6, 10, 1),
    "rows-4/pieces.bin": struct.pack("<6q", 6, 4, 0, 4, 3, 3),
    "rows-4/rows.bin": struct.pack("<12q", 0, 1, 4, 2, 1, 1, 4, 3, 2, 1, 3, 2),
}
FORMAT_1_META = {
    "meta.json": {
        "format": 1,
        "sizes": {"documents.bin": 48, "tokens.bin": 40},
        "records": 2,
        "unused": 0,
        "sha256": [hashlib.sha256(FORMAT_1[name]).hexdigest() for name in ("tokens.bin", "documents.bin")],
    },
    "rows-4/meta.json": {
        "format": 1,
        "sizes": {"pieces.bin": 48, "rows.bin": 96},
        "seq_len": 4,
        "conversations": 1,
        "cut": 0,
        "tokens": 11,
        "targets": 7,
    },
}


def test_format_1_is_still_written(tmp_path):
    entry = rows_of(jsonl(tmp_path / "a.jsonl", RECORDS), seq_len=4).folder.parent
    assert {name: (entry / name).read_bytes() for name in FORMAT_1} == FORMAT_1
    for name, expected in FORMAT_1_META.items():  # keys may be added
        meta = json.loads((entry / name).read_text())
        assert expected["sizes"].items() <= meta["sizes"].items()
        assert expected.items() <= (meta | {"sizes": expected["sizes"]}).items()


def test_format_1_is_still_read_with_the_same_fingerprint_and_order(tmp_path):
    (tmp_path / "rows-4").mkdir()
    for name, content in FORMAT_1.items():
        (tmp_path / name).write_bytes(content)
    for name, meta in FORMAT_1_META.items():
        (tmp_path / name).write_text(json.dumps(meta))
    rows = Rows(tmp_path / "rows-4")
    batch = rows.batch([0, 1, 2], 3)
    assert batch.ids.tolist() == [[*b"xyz", END], [*b"abcd"], [*b"de", END, 0]]
    assert batch.labels.tolist() == [[-100, -100, *b"z", END], [-100, *b"bcd"], [-100, *b"e", END, -100]]
    # Saved runs depend on these two.
    assert rows.fingerprint == "df7ea074cd76b9ecdcf184ab39d02559"
    [step] = next(Loader(rows, 9, 9, seed=1).steps(0)).batches
    assert bytes(step.ids[:, 0].tolist()) == b"xadxdaxda"


@pytest.mark.parametrize("name", ["tokens", "documents", "rows-8/pieces", "rows-8/rows"])
@pytest.mark.parametrize("suffix", [".bin", ".crc"])
def test_one_wrong_bit_in_a_small_entry_is_noticed_on_opening(tmp_path, name, suffix):
    path = jsonl(tmp_path / "a.jsonl", RECORDS * 300)
    file = rows_of(path, seq_len=8).folder.parent / f"{name}{suffix}"
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(StrettoError, match=f"{file.parent} is unusable: {file.stem}.bin does not match"):
        rows_of(path, seq_len=8)
    shutil.rmtree(file.parent)
    assert rows_of(path, seq_len=8).targets == 2100


def test_a_wrong_number_in_the_description_is_noticed(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", RECORDS)
    meta = rows_of(path).folder / "meta.json"
    meta.write_text(meta.read_text().replace('"targets": 7', '"targets": 9'))
    with pytest.raises(StrettoError, match=r"meta\.json does not match its checksum"):
        rows_of(path)


def test_a_large_entry_is_sampled_on_opening_and_checked_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "CHECKED_WHOLE", 0)
    monkeypatch.setattr(checksums, "SAMPLES", 2)
    path = tmp_path / "a.txt"
    path.write_text("a" * 10_000)
    tokens = rows_of(path, seq_len=101).folder.parent / "tokens.bin"
    with tokens.open("r+b") as file:
        file.seek(4 * 5000)
        file.write(b"b")
    rows = rows_of(path, seq_len=101)
    assert rows.batch([0, 99], 2).labels.ge(0).sum() == 200
    with pytest.raises(StrettoError, match=r"tokens\.bin does not match its checksum from byte 16,384"):
        list(Loader(rows, 10, 10, seed=0).from_row(0, len(rows)))
    tokens.write_bytes(bytes(tokens.stat().st_size))
    with pytest.raises(StrettoError, match="is unusable"):
        rows_of(path, seq_len=101)


@pytest.mark.parametrize("remember_from", [0, 2**26])
@pytest.mark.parametrize("edited", ['{"text": "two"}\n', '{"text": "cut sh'])
def test_a_file_edited_while_it_is_tokenised_is_noticed(tmp_path, monkeypatch, remember_from, edited):
    monkeypatch.setattr("stretto.data.store.cache.REMEMBER_FROM", remember_from)
    path = jsonl(tmp_path / "a.jsonl", [{"text": "one"}])
    write, before = corpus.write_documents, path.stat().st_ctime_ns

    def edit_and_write(*arguments, **options):
        while path.stat().st_ctime_ns == before:  # the file system's clock is coarse
            path.write_text(edited)
        return write(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(StrettoError, match=r"a\.jsonl changed while"):
        patch.setattr(corpus, "write_documents", edit_and_write)
        rows_of(path)
    assert texts(jsonl(path, [{"text": "one"}])) == ["one"]
