"""Packs documents into rows. A row is a list of pieces, each a stretch of one document.

Where a document is cut, the next piece begins with the last token of the one before. A piece's first token
is never a target, so each token is still a target exactly once.
"""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stretto.data.store.cache import Entry
from stretto.data.store.checksums import CheckedArray
from stretto.data.tokens.documents import DOCUMENT, MASKED, TOKEN
from stretto.errors import StrettoError

PIECE = np.dtype([("start", "<i8"), ("length", "<i8")])
ROW = np.dtype([("first_piece", "<i8"), ("pieces", "<i8"), ("tokens", "<i8"), ("targets", "<i8")])
WINDOW = 2**14  # documents in memory at a time, and so the choice that fitting conversations has


class Piece(NamedTuple):
    start: int
    length: int
    targets: int


def write_rows(source: Entry, seq_len: int, folder: Path) -> dict[str, Any]:
    """Writes pieces.bin and rows.bin for the documents in `source`, and returns their description."""
    counts = Counter(conversations=0, cut=0, tokens=0, targets=0)
    first = 0
    with (folder / "pieces.bin").open("wb") as pieces, (folder / "rows.bin").open("wb") as rows:
        for row in _rows(source, seq_len, counts):
            tokens, targets = sum(piece.length for piece in row), sum(piece.targets for piece in row)
            pieces.write(np.array([piece[:2] for piece in row], PIECE).tobytes())
            rows.write(np.array((first, len(row), tokens, targets), ROW).tobytes())
            first += len(row)
            counts["tokens"] += tokens
            counts["targets"] += targets
    if not counts["targets"]:
        raise StrettoError("There is nothing to learn: no record has a target after its first token.")
    return {"seq_len": seq_len, **counts}


def _rows(source: Entry, seq_len: int, counts: Counter[str]) -> Iterator[list[Piece]]:
    for window in _windows(source, whole=True):
        counts["conversations"] += len(window)
        counts["cut"] += sum(stop - start > seq_len for start, stop in window)
        tokens = source.array("tokens", TOKEN)  # mapped anew to let old pages go
        yield from fit([piece for span in window for piece in _cut(tokens, *span, seq_len)], seq_len)
    yield from pour((span for window in _windows(source, whole=False) for span in window), seq_len)


def _windows(source: Entry, whole: bool) -> Iterator[list[tuple[int, int]]]:
    for first in range(0, len(source.array("documents", DOCUMENT)), WINDOW):
        documents = source.array("documents", DOCUMENT).read(first, first + WINDOW)
        yield documents[documents["whole"] == whole][["start", "stop"]].tolist()


def _cut(tokens: CheckedArray, start: int, stop: int, seq_len: int) -> Iterator[Piece]:
    """Cuts from the end, so the last answer keeps the most context. A piece with no target is of no use."""
    for end in range(stop, start + 1, 1 - seq_len):
        begin = max(start, end - seq_len)
        if targets := int(np.count_nonzero(tokens.read(begin + 1, end) < MASKED)):
            yield Piece(begin, end - begin, targets)


def fit(pieces: list[Piece], seq_len: int) -> list[list[Piece]]:
    """Best fit decreasing: each piece, longest first, goes whole into the fullest row that has room."""
    rows: list[list[Piece]] = []
    gaps: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for piece in sorted(pieces, key=lambda piece: -piece.length):
        at = bisect.bisect_left(gaps, (piece.length, 0))
        if at == len(gaps):
            gaps.append((seq_len, len(rows)))
            rows.append([])
        free, row = gaps.pop(at)
        rows[row].append(piece)
        bisect.insort(gaps, (free - piece.length, row))
    return rows


def pour(documents: Iterable[tuple[int, int]], seq_len: int) -> Iterator[list[Piece]]:
    """Fills each row to the end with plain text, in order."""
    row: list[Piece] = []
    free = seq_len
    for start, stop in documents:
        while stop - start > 1:
            length = min(free, stop - start)
            row.append(Piece(start, length, length - 1))
            start, free = start + length - 1, free - length
            if free < 2:  # one token alone would have no target
                yield row
                row, free = [], seq_len
    if row:
        yield row
