import bz2
import csv
import gzip
import json
import lzma
import random

import pyarrow
import pyarrow.parquet
import pytest

from stretto.data import DataConfig
from stretto.data.files import readers
from stretto.data.records import messages, values
from stretto.errors import StrettoError
from tests.data.helpers import jsonl, rows_of, texts

TEXTS = ["café, s'il vous plaît", "NA", "null", "007", "2024-01-02", 'say "hi"\n\nagain', "a\u2028b"]
CELLS = ['"{}"'.format(text.replace('"', '""')) if "," in text or '"' in text else text for text in TEXTS]
FILES = {
    "a.jsonl": "".join(json.dumps({"id": 1, "Text": text}, ensure_ascii=False) + "\n" for text in TEXTS),
    "lines.json": "".join(json.dumps({"text": text}) + "\n\n" for text in TEXTS),
    "list.json": json.dumps([{"text": text, "extra": [1]} for text in TEXTS], indent=2),
    "a.csv": "id,TEXT\n" + "".join(f"1,{cell}\n,\n" for cell in CELLS),
    "one.CSV": "text\n" + "\n".join(CELLS),
    "a.tsv": "text \tid\n" + "".join(f"{cell}\t1\n" for cell in CELLS),
}
SAVES = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n  \n".encode(),
}
COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", FILES)
def test_values_stay_text_however_the_file_is_saved(tmp_path, name, save):
    (tmp_path / name).write_bytes(SAVES[save](FILES[name]))
    assert texts(tmp_path / name) == TEXTS


@pytest.mark.parametrize("block", [1, 3, 1000])
@pytest.mark.parametrize("save", SAVES)
def test_a_text_file_is_one_document(tmp_path, monkeypatch, save, block):
    monkeypatch.setattr(readers, "BLOCK", block)
    text = "  Café\n\n\nsecond  paragraph"
    (tmp_path / "a.txt").write_bytes(SAVES[save](text))
    assert texts(tmp_path / "a.txt") == [text]


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_files_are_read_and_cut_ones_refused(tmp_path, suffix):
    path = tmp_path / f"a.jsonl{suffix}"
    data = FILES["a.jsonl"].encode()
    path.write_bytes(COMPRESS[suffix](data) * 3)  # several members, as parallel compressors write
    assert texts(path) == TEXTS * 3
    for broken in (COMPRESS[suffix](data)[:-9], data):
        path.write_bytes(broken)
        with pytest.raises(StrettoError, match=f"a.jsonl{suffix} cannot be read"):
            rows_of(path)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_parquet(tmp_path, suffix):
    path = tmp_path / f"a.parquet{suffix}"
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"Text": TEXTS * 3, "n": range(21)}), sink, row_group_size=2)
    path.write_bytes(COMPRESS.get(suffix, bytes)(sink.getvalue().to_pybytes()))
    assert texts(path) == TEXTS * 3


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding):
    path = tmp_path / "a.csv"
    path.write_bytes("text\ncafé €\n".encode(encoding))
    with pytest.raises(StrettoError, match=r"a.csv, line \d: the byte .* data.encoding"):
        rows_of(path)
    assert texts(path, encoding=encoding) == ["café €"]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("start", ["id{0}text", '{0}\n"id"{0}"text"', "sep={0}\nid{0}text"])
def test_the_header_shows_the_delimiter(tmp_path, name, delimiter, start):
    (tmp_path / name).write_text(start.format(delimiter) + f'\n1{delimiter}"a, b; c|d"\n')
    assert texts(tmp_path / name) == ["a, b; c|d"]


def test_a_rare_delimiter_is_refused_until_it_is_named(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("id:text\n1:one, two\n")
    with pytest.raises(StrettoError, match=r"line 1: .*id:text.*data.delimiter"):
        rows_of(path)
    assert texts(path, delimiter=":") == ["one, two"]


def test_a_named_field_outranks_default_ones(tmp_path):
    path = jsonl(
        tmp_path / "a.jsonl", [{"body": "B", "prompt": "P", "completion": "C", "text": "T", "q": "Q"}]
    )
    assert texts(path) == ["PC"]
    assert texts(path, text_field="Body") == ["B"]
    assert texts(path, prompt_field="q", completion_field="body") == ["QB"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", " is empty"),
        ("a.txt", b" \r\n\n", " is empty"),
        ("a.txt", b"fine\n" * 20000 + b"caf\xe9", ", line 20001: the byte 0xe9"),
        ("a.json", b"[]", " is empty"),
        ("a.json", b'\n[{"text": "a"},\n{"text": }]', ", line 3, column 10: invalid JSON"),
        ("a.json", b'[{"text": "a"}, "b"]', ", record 2: expected an object"),
        ("a.json", b'{"data": [{"text": "a"}]}', r", line 1: expected .* found \['data'\]"),
        ("a.jsonl", b"", " is empty"),
        ("a.jsonl", b'\n{"text": "a"}\n\n{"text": "b', ", line 4, column 10: invalid JSON"),
        ("a.jsonl", b'{"text": 7.5}', ", line 1: the field 'text' must be a string, not 7.5"),
        ("a.jsonl", b'{"text": "\\ud83d"}', ", line 1: .* surrogate"),
        ("a.jsonl", b'{"text": "a", "Text": "b"}', ", line 1: there are two fields called 'text'"),
        ("a.jsonl", b'{"prompt": "a"}', ", line 1: expected .*data.completion_field"),
        ("a.jsonl", b'{"messages": "hello"}', ", line 1: the field 'messages' must be a JSON list"),
        ("a.jsonl", b'{"messages": [{"speaker": "b", "said": "a"}]}', ", line 1: each message needs"),
        ("a.jsonl", b'{"messages": [{"role": "robot", "content": "a"}]}', ", line 1: the role 'robot'"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', ", line 1 .* no chat template"),
        ("a.csv", b"text\n", " is empty"),
        ("a.csv", b"My title\ntext\na\n", ", line 1: .* first row must name the columns"),
        ("a.csv", b"text,text\na,b\n", ", line 1: there are two fields"),
        ("a.csv", b'text\n"a\nb"\none, two\n', ", line 4: the row has 2 cells"),
        ("a.csv", b'text\na\n"open\nb\n', ", line 3: invalid CSV"),
        ("a.csv", b"id, text\n1, a\n", ", line 1: a space follows each ','"),
        ("a.csv", b"id,text\n1,a\nid,text\n2,b\n", ", line 3 repeats the header"),
        ("a.parquet", b"not parquet at all", " cannot be read"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_broken_file_is_refused_with_its_name_and_the_place(tmp_path, cache, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StrettoError, match=name + message):
        rows_of(tmp_path / name)
    assert not list(cache.rglob("*.bin"))


def test_the_limit_on_a_record(tmp_path, monkeypatch):
    (tmp_path / "long.csv").write_text("text\n" + "a" * 200_000)  # above the csv module's own limit
    assert rows_of(tmp_path / "long.csv").targets == 200_000
    for module in (readers, values, messages):
        monkeypatch.setattr(module, "MAX_RECORD", 50)
    jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "a" * 51}])
    (tmp_path / "b.json").write_text(json.dumps([{"text": "a" * 51}]))
    (tmp_path / "c.json").write_text(json.dumps([{"messages": [{"role": "user", "content": "a" * 30}] * 2}]))
    for name, place in [("a.jsonl", "line 2"), ("b.json", "record 1"), ("c.json", "record 1")]:
        with pytest.raises(StrettoError, match=f"{place}: a record may hold at most 50"):
            rows_of(tmp_path / name)


def test_progress_adds_up_to_the_size_of_the_file(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"text": "a" * 1000}] * 100)
    steps = []
    list(readers.read(path, DataConfig(), steps.append))
    assert sum(steps) == path.stat().st_size > max(steps)


@pytest.mark.parametrize(
    "keys", [{"seq_len": 1}, {"format": "xml"}, {"delimiter": "\\t"}, {"encoding": "ansi2"}]
)
def test_a_bad_key_is_named(keys):
    with pytest.raises(StrettoError, match=f"data.{next(iter(keys))}="):
        DataConfig(**keys)


@pytest.mark.parametrize("value", ["[" * 10**5 + "]" * 10**5, "1" * 5000], ids=["nested", "digits"])
def test_json_beyond_pythons_limits_is_refused_with_its_place(tmp_path, value):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n{{"text": "a", "more": {value}}}\n')
    with pytest.raises(StrettoError, match="line 2: a value is nested too deeply"):
        texts(tmp_path / "a.jsonl")
    (tmp_path / "a.csv").write_text(f"messages\n{value}\n")
    with pytest.raises(StrettoError, match="line 2: the field 'messages' must be a JSON list"):
        texts(tmp_path / "a.csv")


def test_kinds_can_be_mixed_in_a_table(tmp_path):
    (tmp_path / "a.csv").write_text("messages,prompt,completion,text\n,a,b,\n,,,plain\n")
    assert texts(tmp_path / "a.csv") == ["ab", "plain"]


@pytest.mark.parametrize(
    "cells",
    [
        ["one", '"Stop," she said', "three"],
        ['"never closed', "two", "three"],
        ['"opens', "two", 'closes"', 'a 5" nail'],
        ['"Whole"', 'say "hi"'],
        ['"a" and "b"'],
    ],
)
@pytest.mark.parametrize("row", ["{}\n", "{}\tid\n", "id\t{}\r\n"])
def test_quotes_typed_in_a_tsv_file_are_text(tmp_path, cells, row):
    (tmp_path / "a.tsv").write_text("".join(row.format(cell) for cell in ["text", *cells]), newline="")
    assert texts(tmp_path / "a.tsv") == cells


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
def test_tsv_files_that_a_program_quoted(tmp_path, quoting):
    rng = random.Random(quoting)
    for _ in range(25):
        cells = ["".join(rng.sample('x"""\t\n, ', rng.randint(0, 3))) + "y" for _ in range(3)]
        with (tmp_path / "a.tsv").open("w", newline="") as file:
            csv.writer(file, delimiter="\t", quoting=quoting).writerows(enumerate(["text", *cells]))
        found = readers.read(tmp_path / "a.tsv", DataConfig(), int)
        assert ["".join(record.parts) for record in found] == cells


@pytest.mark.parametrize(
    ("typed", "quoted"),
    [
        (["one", '"two', "three", 'four"'], ["one", "two\t1\nthree\t1\nfour"]),
        (["one", '"two"'], ["one", "two"]),
    ],
)
def test_a_tsv_file_that_reads_both_ways_is_refused_until_the_way_is_named(tmp_path, typed, quoted):
    path = tmp_path / "a.tsv"
    path.write_text("".join(f"{cell}\t1\n" for cell in ["text", *typed]))
    with pytest.raises(StrettoError, match=r"a\.tsv, line 3: a cell opens with a quote.*data\.quoted=false"):
        texts(path)
    assert texts(path, quoted=False) == typed
    assert texts(path, quoted=True) == quoted


@pytest.mark.parametrize(
    "record",
    [
        '{"text": "a", "text": "b"}',
        '{"messages": [{"role": "user", "content": "a", "content": "b"}]}',
        '{"text": "a", "more": [[{"k": 1, "\\u006b": 1}]]}',
    ],
)
@pytest.mark.parametrize("file", ['{{"text": "a"}}\n\n{}\n', '\n[{{"text": "a"}} ,\n {}, {{"text": "a"}}]'])
def test_a_repeated_json_key_is_refused_at_any_depth(tmp_path, file, record):
    (tmp_path / "a.json").write_text(file.format(record))
    with pytest.raises(StrettoError, match=r"a\.json, line 3: the key '\w+' appears twice"):
        texts(tmp_path / "a.json")
