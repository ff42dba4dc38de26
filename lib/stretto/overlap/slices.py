"""A batch as packed tokens, and what one slice of it knows about the rest."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stretto.errors import StrettoError
from stretto.ops.attention import attention
from stretto.runtime.private import is_tracing

Offsets = Tensor | Sequence[int] | None
Past = tuple[Tensor, ...]


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without making the host wait for it."""
    if x.is_cpu and device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


@dataclass(frozen=True)
class Packing:
    """Token offsets, from 0 to the end, of the rows and of the documents within them."""

    rows: Sequence[int]
    documents: Sequence[int]

    @classmethod
    def of(cls, rows: int, length: int, offsets: Offsets = None) -> "Packing":
        """Rows of one length, each one document unless `offsets` cut them further."""
        if rows * length == 0:
            raise StrettoError(f"The batch has no tokens: its shape is [{rows}, {length}].")
        starts = range(0, rows * length + 1, length)
        if offsets is None:
            return cls(starts, starts)
        if isinstance(offsets, Tensor):
            if is_tracing():
                raise StrettoError("A captured graph fixes the document boundaries: pass offsets as a list.")
            offsets = offsets.tolist()
        given = list(offsets)
        integers = all(isinstance(offset, int | np.integer) for offset in given)
        if not integers or given[:1] != [0] or given[-1] != starts[-1] or given != sorted(given):
            raise StrettoError(
                f"offsets must be integers that rise from 0 to {starts[-1]}, the batch's number of tokens."
            )
        return cls(starts, sorted({*given, *starts}))

    @property
    def longest(self) -> int:
        """The number of tokens in the longest document."""
        return int(np.diff(self.documents).max())

    def positions(self) -> Tensor:
        """Each token's place in its document, `[tokens]`, on the host."""
        offsets = np.asarray(self.documents)
        return torch.from_numpy(np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets)))

    def cut(self, cuts: Sequence[int], device: torch.device, steady: bool = False) -> list["Slice"]:
        """One slice between each two cuts. `steady` pads, so that a CUDA graph fits other documents."""
        positions = upload(self.positions(), device)
        return [self._slice(a, b, positions[a:b], steady) for a, b in itertools.pairwise(cuts)]

    def _slice(self, start: int, stop: int, positions: Tensor, steady: bool) -> "Slice":
        earlier, at_stop = (cut - self.rows[bisect.bisect_right(self.rows, cut) - 1] for cut in (start, stop))
        first = bisect.bisect_right(self.documents, start)
        inner = self.documents[first : bisect.bisect_left(self.documents, stop)]
        queries = np.array([start, *inner, stop]) - start
        keys = np.array([self.documents[first - 1], *inner, stop]) - (start - earlier)
        lengths = np.diff(queries)
        equal = not earlier and lengths.min() == lengths.max()
        offsets, bounds = np.stack([queries, keys]), [lengths.max(), np.diff(keys).max(), equal]
        if steady and not equal:
            room = max(64, 1 << (len(queries) - 1).bit_length())
            longest = np.diff(self.rows).max()
            offsets = np.pad(offsets, [(0, 0), (0, room - len(queries))], mode="edge")
            bounds = [min(longest, stop - start), longest, False]
        on_device = upload(torch.from_numpy(offsets.astype(np.int32)), positions.device)
        on_host = torch.from_numpy(np.array(bounds, dtype=np.int64))
        return Slice(positions, on_device, on_host, earlier, reads_past=earlier > 0, leaves_past=at_stop > 0)


@dataclass(eq=False)
class Slice:
    """A run of tokens. `offsets` and `bounds` are those of `stretto.ops.attention`."""

    positions: Tensor
    offsets: Tensor
    bounds: Tensor
    earlier: int  # tokens of its first row that lie in the slices before it
    # Whether a row crosses its start and its end. Compiled code reads these, and so fits any `earlier`.
    reads_past: bool = False
    leaves_past: bool = False
    varies: bool = False  # whether compiled code should expect other lengths
    run: Any = None  # a runner to take the place of the decoder's, which then adopts nothing
    tables: dict[str, Tensor] = field(default_factory=dict)  # functions of positions, shared by all layers

    def __len__(self) -> int:
        return self.positions.shape[0]

    def context(self, past: Past) -> "Context":
        return Context(self, past)


class Context:
    """What a sublayer that mixes tokens is told about its slice.

    Each call of a sublayer gets a new one, a recomputation too, so earlier keys and values reach
    it as arguments and nothing is shared between calls.
    """

    def __init__(self, slice: Slice, past: Past) -> None:
        self.slice, self.past = slice, past
        self.present: Past = ()
        self.wanted: Tensor | None = None  # the only tokens whose results are read, if not all

    @property
    def positions(self) -> Tensor:
        """Each token's place in its document, `[tokens]`."""
        return self.slice.positions

    def extend(self, x: Tensor) -> Tensor:
        """`x [tokens, ...]`, preceded by its values for the earlier tokens of the same row.

        Those may belong to other documents: a token's own document reaches back `positions` tokens.
        """
        if self.slice.reads_past:
            if len(self.present) == len(self.past):
                raise StrettoError("A sublayer must make the same calls of its context for every slice.")
            x = torch.cat([self.past[len(self.present)], x])
        self.present = (*self.present, x)
        return x

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None, dropout: float = 0.0
    ) -> Tensor:
        """Causal attention within documents. `q` and the result are `[tokens, heads, size]`.

        `k` and `v` are `[tokens, kv heads, size]`, for this slice's tokens alone.
        """
        k, v = self.extend(k), self.extend(v)
        return attention(q, k, v, self.slice.offsets, self.slice.bounds, window or 0, dropout)
