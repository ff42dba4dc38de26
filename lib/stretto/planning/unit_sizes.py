"""The sizes of the units that a micro-batch is cut into, if each row is one document."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stretto.overlap.pipeline import chains_of, units_of
from stretto.overlap.split import split


def pairs_in_row(length: np.ndarray | int, window: float) -> np.ndarray:
    """Of a query and a key that it sees, among so many tokens from a row's start."""
    reach = np.minimum(length, window)
    return reach * (length - reach / 2)


class UnitSizes(NamedTuple):
    """The arrays have one entry for each unit."""

    tokens: np.ndarray
    slices: np.ndarray
    earlier: np.ndarray  # tokens of its first row that lie in the units before it
    chains: Sequence[range]
    seq_len: int

    @classmethod
    @functools.lru_cache(256)  # many layouts cut alike
    def of(cls, rows: int, slices: int, tp: int, seq_len: int, horizon: float) -> "UnitSizes":
        """The units of a pipeline with this `tp`. For 1, each is a slice."""
        cuts = split(range(0, rows * seq_len + 1, seq_len), slices, horizon)
        units = units_of(len(cuts) - 1, tp)
        bounds = np.array([0, *(cuts[unit.stop] for unit in units)])
        earlier = bounds[:-1] % seq_len
        return cls(
            tokens=np.diff(bounds),
            slices=np.array([len(unit) for unit in units]),
            earlier=earlier,
            chains=chains_of((earlier > 0).tolist()),
            seq_len=seq_len,
        )

    def pairs(self, window: float) -> np.ndarray:
        """Of a query and a key that it sees."""
        whole_rows, rest = np.divmod(self.earlier + self.tokens, self.seq_len)
        to_end = whole_rows * pairs_in_row(self.seq_len, window) + pairs_in_row(rest, window)
        return to_end - pairs_in_row(self.earlier, window)

    @property
    def slice_tokens(self) -> np.ndarray:
        return np.ceil(self.tokens / self.slices)

    @property
    def longest_chain(self) -> int:
        """In tokens."""
        return max(int(self.tokens[chain].sum()) for chain in self.chains)

    @property
    def states(self) -> np.ndarray:
        """How many recurrent states it keeps: one for each slice, where rows are cut."""
        return self.slices * (len(self.chains) < len(self.tokens) or self.slice_tokens.max() < self.seq_len)

    @property
    def stored(self) -> np.ndarray:
        """The tokens whose keys and values a chain stores for its later units. Its first makes the room."""
        stored = np.zeros_like(self.tokens)
        for chain in self.chains:
            stored[chain.start] = self.tokens[chain[:-1]].sum()
        return stored
