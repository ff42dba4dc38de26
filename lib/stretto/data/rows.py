"""Reads packed rows from the cache."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stretto.data import cache
from stretto.data.documents import MASKED, TOKEN
from stretto.data.packing import PIECE, ROW

if TYPE_CHECKING:
    from torch import Tensor

IGNORED = -100


@dataclass
class Batch:
    ids: "Tensor"  # [rows, seq_len], int64, on the CPU
    labels: "Tensor"  # [rows, seq_len], unshifted; IGNORED where a token is not a target
    offsets: "Tensor"  # [documents + 1], from 0 to rows * seq_len; a row's filler counts as a document


class Rows:
    """A memory-mapped data set of equally long rows, each with at least one target."""

    def __init__(
        self, folder: Path, sources: Set[str] = frozenset(), ignored_files: Sequence[Path] = ()
    ) -> None:
        """`folder` is the cache entry of one row length, which lies in the entry of its tokens."""
        self.folder = folder
        self.sources = sources  # the identities of the files that were read
        self._ignored_files = ignored_files
        self._source, self._meta = cache.describe(folder.parent), cache.describe(folder)
        self._tokens = np.asarray(np.memmap(folder.parent / "tokens.bin", TOKEN, "r"))
        self._pieces = np.asarray(np.memmap(folder / "pieces.bin", PIECE, "r"))
        self._rows = np.asarray(np.memmap(folder / "rows.bin", ROW, "r"))
        self.seq_len: int = self._meta["seq_len"]
        self.tokens: int = self._meta["tokens"]  # filler aside
        self.targets: int = self._meta["targets"]
        # It depends on the tokens alone, so moving, compressing or converting a file keeps a run resumable.
        self.fingerprint = cache.key(self._source["sha256"], self.seq_len, len(self))
        self.origin = {"fingerprint": self.fingerprint, "seq_len": self.seq_len}

    def __len__(self) -> int:
        return len(self._rows)

    def count(self, indices: np.ndarray) -> tuple[int, int]:
        """The targets and the tokens in some rows, without reading them."""
        rows = self._rows[indices]
        return int(rows["targets"].sum()), int(rows["tokens"].sum())

    def batch(self, indices: Sequence[int] | np.ndarray, size: int) -> Batch:
        """The given rows, followed by rows of filler up to `size`."""
        flat = np.full(size * self.seq_len, MASKED, np.int64)
        offsets = set(range(0, len(flat) + 1, self.seq_len))
        for row, index in enumerate(indices):
            first, pieces, _, _ = self._rows[index].tolist()
            at = row * self.seq_len
            for start, length in self._pieces[first : first + pieces].tolist():
                flat[at : at + length] = self._tokens[start : start + length]
                flat[at] |= MASKED
                at += length
                offsets.add(at)
        grid = flat.reshape(size, self.seq_len)
        ids, labels = grid & ~MASKED, np.where(grid & MASKED, IGNORED, grid)
        import torch  # only now: a command's help and config errors come without it

        return Batch(torch.from_numpy(ids), torch.from_numpy(labels), torch.tensor(sorted(offsets)))

    def summary(self) -> str:
        filler = 1 - self.tokens / (len(self) * self.seq_len)
        notes = [
            f"{self._source['records']:,} records in {len(self):,} rows of {self.seq_len:,} tokens",
            f"{self.targets:,} targets",
            f"{filler:.1%} filler",
        ]
        if self._meta["conversations"]:
            notes.append(f"{self._meta['cut']:,} of {self._meta['conversations']:,} conversations cut")
        if self._source["unused"]:
            notes.append(f"{self._source['unused']:,} records left out as blank or unanswered")
        if files := self._ignored_files:
            notes.append(f"{len(files):,} files of unknown format left out (first: {files[0]})")
        return ", ".join(notes)
