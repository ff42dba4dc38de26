"""Values that a step hands to later steps of the same slice, beside the residual stream.

They are arguments and results of the steps, so recomputation and the compiler treat them as any other.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from stretto.errors import StrettoError
from stretto.overlap.slices import Past

type Tensors = tuple[Tensor, ...]


class Carried(NamedTuple):
    """A value that consists of so many `tensors`, each `[tokens, *shape]` on this rank."""

    name: str
    shape: tuple[int, ...]
    tensors: int = 1
    dealt: int = 0  # `shape[0]` over all ranks, or 0 if the value is replicated
    attended: bool = False  # whether it is keys and values, of which readers see the row's earlier slices too

    def width(self, ranks: int) -> int:
        """The most numbers that one of so many `ranks` holds for each token."""
        first, *others = self.shape
        return self.tensors * (math.ceil(self.dealt / ranks) or first) * math.prod(others)


TOKEN_IDS = Carried("token ids", ())


def attended_among(values: Sequence[Carried]) -> str | None:
    """The name of those that are keys and values, if any."""
    return next((value.name for value in values if value.attended), None)


class Carrier:
    """Holds the carried values of one pass, by name and by the number of the slice."""

    def __init__(self) -> None:
        self.values: dict[tuple[str, int], Tensors] = {}
        self.pasts: dict[tuple[str, int], Past] = {}  # of keys and values, which all their readers share

    def read(self, values: Sequence[Carried], slice: int) -> Tensors:
        for value in values:
            if (value.name, slice) in self.values:
                continue
            if value == TOKEN_IDS:
                raise StrettoError("A block reads the token ids: put it in a decoder, and give that ids=.")
            raise StrettoError(
                f"A block reads the {value.name}, which no block before it hands on. "
                "Keep it in one decoder with the block that does, and after that one."
            )
        return tuple(x for value in values for x in self.values[value.name, slice])

    def write(self, values: Sequence[Carried], slice: int, tensors: Tensors, past: Past = ()) -> None:
        """`past` is what the row's earlier slices have left of the keys and values among them."""
        if len(tensors) != (declared := sum(value.tensors for value in values)):
            raise StrettoError(
                f"A step has handed on {len(tensors)} tensors, but its `writes` declare {declared}."
            )
        for value, own in grouped(values, tensors):
            self.values[value.name, slice] = own
            if not value.attended:
                continue
            if past and len(past) != len(own):
                raise StrettoError(
                    f"The sublayer that hands on the {value.name} may mix tokens by one context.attend alone."
                )
            self.pasts[value.name, slice] = past


def grouped(values: Sequence[Carried], tensors: Tensors) -> Iterator[tuple[Carried, Tensors]]:
    """Each value with its own among the `tensors` of all."""
    for value in values:
        yield value, tensors[: value.tensors]
        tensors = tensors[value.tensors :]
