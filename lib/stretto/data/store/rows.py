"""Reads packed rows from the cache."""

import filecmp
import tempfile
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stretto.data.records.values import IGNORED
from stretto.data.store import cache
from stretto.data.store.checksums import unusable
from stretto.data.store.packing import PIECE, ROW, write_rows
from stretto.data.tokens.documents import DOCUMENT, MASKED, TOKEN, describe_records

if TYPE_CHECKING:
    from torch import Tensor

type Order = Callable[[int, int], np.ndarray]  # the indices of the rows from one position up to another


@dataclass
class Batch:
    ids: "Tensor"  # [rows, seq_len], int64, on the CPU
    labels: "Tensor"  # [rows, seq_len], unshifted; IGNORED where a token is not a target
    offsets: "Tensor"  # [documents + 1], from 0 to rows * seq_len; a row's filler counts as a document


class Rows:
    """A memory-mapped data set of equally long rows, each with at least one target."""

    # What `prepare` adds:
    origin: dict[str, Any]  # what a run stores, to be given these very rows when it resumes
    sources: Set[str] = frozenset()  # the identities of the files that were read
    notes: Sequence[str] = ()  # further lines of the summary

    def __init__(self, folder: Path) -> None:
        """`folder` is the cache entry of one row length, which lies in the entry of its tokens."""
        self.folder, self.folders = folder, [folder]
        source = open_tokens(folder.parent)
        packed = cache.Entry(folder, partial(_audit_rows, source))
        self._source, self._meta = source.meta, packed.meta
        self._tokens = source.array("tokens", TOKEN)
        self._pieces, self._rows = packed.array("pieces", PIECE), packed.array("rows", ROW)
        for array in (self._tokens, source.array("documents", DOCUMENT), self._pieces, self._rows):
            array.spot_check()
        self.seq_len: int = self._meta["seq_len"]
        self.tokens: int = self._meta["tokens"]  # filler aside
        self.targets: int = self._meta["targets"]
        # It depends on the tokens alone, so moving, compressing or converting a file keeps a run resumable.
        self.fingerprint = cache.key(self._source["sha256"], self.seq_len, len(self))

    @classmethod
    def packed(cls, tokens: Path, seq_len: int) -> "Rows":
        """The rows of an entry of tokens, which are packed unless the cache has them."""
        pack = partial(write_rows, open_tokens(tokens), seq_len)
        return cls(cache.ensure(tokens / f"rows-{seq_len}", pack))

    def __len__(self) -> int:
        return len(self._rows)

    def order(self, seed: int, *stream: int) -> Order:
        """One shuffle after another, without end. Each `stream` has shuffles of its own."""

        @lru_cache(1)
        def shuffle(epoch: int) -> np.ndarray:
            # NumPy promises a fixed stream only for RandomState, and a resume must outlive an upgrade.
            generator = np.random.RandomState([*divmod(seed % 2**64, 2**32), epoch, *stream])
            return generator.permutation(len(self))

        def indices(start: int, stop: int) -> np.ndarray:
            places = (divmod(position, len(self)) for position in range(start, stop))
            return np.array([shuffle(epoch)[place] for epoch, place in places], np.int64)

        return indices

    def count(self, indices: Sequence[int] | np.ndarray) -> tuple[int, int]:
        """The targets and the tokens in some rows, without reading them."""
        rows = [self._row(int(index)) for index in indices]
        return sum(int(row["targets"]) for row in rows), sum(int(row["tokens"]) for row in rows)

    def _row(self, index: int) -> np.void:
        return self._rows.read(index, index + 1)[0]

    def _row_pieces(self, index: int) -> list[np.ndarray]:
        first, count, _, _ = self._row(index).tolist()
        pieces = self._pieces.read(first, first + count).tolist()
        return [self._tokens.read(start, start + length) for start, length in pieces]

    def batch(self, indices: Sequence[int] | np.ndarray, size: int) -> Batch:
        """The given rows, followed by rows of filler up to `size`."""
        flat = np.full(size * self.seq_len, MASKED, np.int64)
        offsets = set(range(0, len(flat) + 1, self.seq_len))
        for row, index in enumerate(indices):
            at = row * self.seq_len
            for piece in self._row_pieces(int(index)):
                flat[at : at + len(piece)] = piece
                flat[at] |= MASKED
                at += len(piece)
                offsets.add(at)
        grid = flat.reshape(size, self.seq_len)
        ids, labels = grid & ~MASKED, np.where(grid & MASKED, IGNORED, grid)
        import torch  # only now: a command's help and config errors come without it

        return Batch(torch.from_numpy(ids), torch.from_numpy(labels), torch.tensor(sorted(offsets)))

    def summary(self) -> str:
        return "\n".join([self._describe(), *self.notes])

    def _describe(self) -> str:
        filler = 1 - self.tokens / (len(self) * self.seq_len)
        facts = [
            f"{self._source['records']:,} records in {len(self):,} rows of {self.seq_len:,} tokens",
            f"{self.targets:,} targets",
            f"{filler:.1%} filler",
        ]
        if self._meta["conversations"]:
            cut = f"{self._meta['cut']:,} of {self._meta['conversations']:,} conversations cut"
            if self._meta["cut"] and "longest" in self._source:
                cut += f" (the longest has {self._source['longest']:,} tokens)"
            facts.append(cut)
        return ", ".join([*facts, *describe_records(self._source)])


def open_tokens(folder: Path) -> cache.Entry:
    return cache.Entry(folder, _audit_tokens)


def _audit_tokens(folder: Path) -> None:
    for name, digest in zip(("tokens.bin", "documents.bin"), cache.describe(folder)["sha256"], strict=True):
        if cache.sha256(folder / name) != digest:
            raise unusable(folder, f"{name} does not match its checksum")


def _audit_rows(source: cache.Entry, folder: Path) -> None:
    """Rows that were stored without any hash must be what packing gives again."""
    meta = cache.describe(folder)
    with tempfile.TemporaryDirectory() as scratch:
        counts = write_rows(source, meta["seq_len"], Path(scratch))
        same, _, _ = filecmp.cmpfiles(folder, scratch, meta["sizes"], shallow=False)
    if len(same) < len(meta["sizes"]) or not counts.items() <= meta.items():
        raise unusable(folder, "its rows do not match its tokens")
