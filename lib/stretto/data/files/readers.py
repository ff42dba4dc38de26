"""One reader for each file format. Values are never converted, and every error has a place."""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from stretto.data.config import DataConfig
from stretto.data.files.quoting import is_quoted
from stretto.data.records import strict_json
from stretto.data.records.fields import Fields, Record, Text
from stretto.data.records.values import MAX_RECORD, normal, too_large
from stretto.errors import StrettoError

BLOCK = 2**16  # characters of a text file read at a time
DELIMITERS = ",;\t|"
SEPARATOR_LINE = re.compile(r"sep=(.)")  # Excel's first line, which names the delimiter
BEFORE_RECORD = re.compile(r"\s*[\[,]\s*")

type Table = Iterator[tuple[str, Any]]  # (place, named values)


def _zstd(file: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return pyarrow.input_stream(file, compression="zstd", buffer_size=BLOCK)


DECOMPRESS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstd,
}
SUFFIXES = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}


def format_of(path: Path) -> str | None:
    inner = path.with_suffix("") if path.suffix.lower() in DECOMPRESS else path
    return SUFFIXES.get(inner.suffix.lower())


def read(path: Path, config: DataConfig, advance: Callable[[int], object]) -> Iterator[Record]:
    """A file's records. `advance` is told of each further stretch of the file's bytes that has been read."""
    form = config.format or format_of(path)
    if form == "text":
        return iter([Text(_guarded(path, advance, lambda file: _text(_decode(file, config), path)))])
    fields = Fields(config)

    def cells(file: IO[bytes], delimiter: str) -> Table:
        if config.delimiter == ",":
            delimiter = _delimiter(_all_lines(path, config), fields, delimiter)
        quoted = config.quoted
        if quoted is None:
            quoted = delimiter != "\t" or is_quoted(partial(_all_lines, path, config), path)
        return _csv(_decode(file, config), path, fields, delimiter, quoted)

    tables: dict[str | None, Callable[[IO[bytes]], Table]] = {
        "jsonl": lambda file: _json(_decode(file, config), path),
        "json": lambda file: _json(_decode(file, config), path),
        "csv": lambda file: cells(file, config.delimiter),
        "tsv": lambda file: cells(file, "\t"),
        "parquet": lambda file: _parquet(file, path, fields),
    }
    return fields.records(_guarded(path, advance, tables[form]))


def _guarded(
    path: Path, advance: Callable[[int], object], parse: Callable[[IO[bytes]], Iterator[Any]]
) -> Iterator[Any]:
    """What `parse` finds in the decompressed file, with progress and with the file's name on any failure."""
    count = done = 0
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            decompress = DECOMPRESS.get(path.suffix.lower())
            for count, item in enumerate(parse(decompress(file) if decompress else file), 1):
                yield item
                if count % 16 == 0:
                    advance(file.tell() - done)
                    done = file.tell()
            advance(size - done)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise StrettoError(
            f"{path} cannot be read: {error}. Check that it is whole, and that its name and data.encoding "
            "match what it holds."
        ) from None
    if not count:
        raise StrettoError(f"{path} is empty. Fill it or leave it out.")


def _decode(file: IO[bytes], config: DataConfig) -> IO[str]:
    encoding = "utf-8-sig" if codecs.lookup(config.encoding).name == "utf-8" else config.encoding
    # Bad bytes become surrogates instead of an exception, so that _check can name their line.
    return io.TextIOWrapper(file, encoding, errors="surrogateescape")


def _check(text: str, path: Path, line: int) -> str:
    """Refuses text, starting at `line`, that was not in the encoding it was read with."""
    bad = text.find("\0")  # UTF-16 without a byte-order mark is valid UTF-8, with zeros between letters
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line += text.count("\n", 0, bad)
        raise StrettoError(
            f"{path}, line {line}: the byte {ord(text[bad]) & 0xFF:#04x} is not text in the expected "
            "encoding. Save the file as UTF-8, or set data.encoding (on Windows often cp1252 or utf-16)."
        )
    return text


def _lines(file: IO[str], path: Path, first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), first):
        if len(line) > MAX_RECORD:
            raise too_large(f"{path}, line {number}")
        yield _check(line, path, number)


def _all_lines(path: Path, config: DataConfig) -> Iterator[str]:
    return _guarded(path, lambda _: None, lambda file: _lines(_decode(file, config), path))


def _text(file: IO[str], path: Path) -> Iterator[str]:
    """The file in blocks, without blank lines at its start or white space at its end."""
    line, started = 1, False
    held: list[str] = []  # white space, which counts only if more text follows
    while block := file.read(BLOCK):
        body = _check(block, path, line).rstrip()
        line += block.count("\n")
        if body:
            text = "".join([*held, body])
            yield text if started else re.sub(r"\A\s*\n", "", text)
            held, started = [], True
        held.append(block[len(body) :])


def _json(file: IO[str], path: Path) -> Table:
    """One list of records, or one record a line: files of both kinds are commonly named .json."""
    line, first = 1, file.read(1)
    while first.isspace():
        line, first = line + (first == "\n"), file.read(1)
    if first == "[":
        records = _parse(_check(first + file.read(), path, line), path, line)
        yield from ((f"{path}, record {number}", record) for number, record in enumerate(records, 1))
        return
    lines = _lines(file, path, line)
    for number, text in enumerate(
        itertools.chain([_check(first, path, line) + next(lines, "")], lines), line
    ):
        if text.strip():
            yield f"{path}, line {number}", _parse(text.rstrip(), path, number)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return strict_json.loads(text)
    except strict_json.RepeatedKey as error:
        raise StrettoError(f"{path}, line {line + _lines_before_repeated_key(text)}: {error}") from None
    except json.JSONDecodeError as error:
        raise StrettoError(
            f"{path}, line {line + error.lineno - 1}, column {error.colno}: invalid JSON ({error.msg}). "
            "The file must hold one whole record on each line, or one list of records."
        ) from None
    except (RecursionError, ValueError):  # Python's own limits
        raise StrettoError(
            f"{path}, from line {line}: a value is nested too deeply, or is a number with thousands of "
            "digits. Remove it, or write it as a string."
        ) from None


def _lines_before_repeated_key(text: str) -> int:
    """In a list of records, the lines before the first record that repeats a key."""
    at = 0
    with suppress(strict_json.RepeatedKey):
        while separator := BEFORE_RECORD.match(text, at):
            at = separator.end()
            _, at = strict_json.DECODER.raw_decode(text, at)
    return text.count("\n", 0, at)


def _delimiter(lines: Iterator[str], fields: Fields, expected: str) -> str:
    """The delimiter at which the header names a record's fields. Spreadsheets choose theirs by locale."""
    header = next((line for line in lines if line.strip('\n "' + DELIMITERS)), "")
    if named := SEPARATOR_LINE.fullmatch(header.rstrip("\n")):
        return named[1]
    for delimiter in (expected, *DELIMITERS):
        with suppress(StrettoError):
            fields.require([name.strip().strip('"') for name in header.split(delimiter)], "")
            return delimiter
    return expected


def _csv(file: IO[str], path: Path, fields: Fields, delimiter: str, quoted: bool) -> Table:
    rows = _cells(file, path, delimiter, quoted)
    for place, header in itertools.islice(rows, 1):
        hint = f"The first row must name the columns, with {delimiter!r} (data.delimiter) between them. "
        fields.require(header, place, hint)
        if {name.startswith(" ") for name in header[1:]} == {True} and not header[0].startswith(" "):
            raise StrettoError(
                f"{place}: a space follows each {delimiter!r}, and would become part of the cells. Remove "
                "those spaces, or only the header's if the cells are meant to start with one."
            )
        for place, cells in rows:
            if cells == header and len(header) > 1:
                raise StrettoError(f"{place} repeats the header, as in files that were joined. Remove it.")
            if len(cells) != len(header):
                raise StrettoError(
                    f"{place}: the row has {len(cells)} cells and the header has {len(header)}. "
                    f"Check data.delimiter, and quote cells that hold {delimiter!r} or a line break."
                )
            yield place, dict(zip(header, cells, strict=True))


def _cells(file: IO[str], path: Path, delimiter: str, quoted: bool) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    quote = '"' if quoted else None
    reader = csv.reader(_lines(file, path), delimiter=delimiter, quotechar=quote, strict=True)
    line = 1
    try:
        for cells in reader:
            is_preamble = line == 1 and SEPARATOR_LINE.fullmatch(delimiter.join(cells))
            if any(cell.strip() for cell in cells) and not is_preamble:
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise StrettoError(
            f"{path}, line {line}: invalid CSV ({error}). Check data.delimiter, that each opening quote is "
            "closed, and that quotes inside a cell are doubled. If quotes are text, set data.quoted=false."
        ) from None


def _parquet(file: IO[bytes], path: Path, fields: Fields) -> Table:
    import pyarrow.parquet

    from stretto.data.files.arrow import arrow_rows

    try:
        table = pyarrow.parquet.ParquetFile(file)
        fields.require(table.schema_arrow.names, str(path))
        columns = [name for name in table.schema_arrow.names if normal(name) in fields.names]
        rows = arrow_rows(lambda: table.iter_batches(256, columns=columns))
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise OSError(str(error).rstrip(".")) from None
    except KeyError as error:
        raise StrettoError(f"{path}: a map repeats a key ({error}). Remove or rename one of them.") from None
