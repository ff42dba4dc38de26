"""What passes a cut for one unit: the residual stream, and the values that are carried across.

They are one tensor, forward and backward. So a cut is one transfer, whatever crosses it, and a stage that
only passes a value on does so with its gradient too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stretto.overlap import Slice
from stretto.overlap.carried import Carried, Tensors
from stretto.overlap.schedule import shard_length


class Message(NamedTuple):
    """The layout on one of so many tensor-parallel `ranks`. With no `carried` values it is the stream's."""

    slices: Sequence[Slice]
    carried: Sequence[Carried]
    hidden_size: int
    ranks: int

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = self._shapes()
        return (sum(map(math.prod, shapes)),) if self.carried else shapes[0]

    def pack(self, stream: Tensor, by_slice: Sequence[Tensors]) -> Tensor:
        if not self.carried:
            return stream
        return torch.cat([stream.flatten(), *(x.flatten() for tensors in by_slice for x in tensors)])

    def unpack(self, message: Tensor) -> tuple[Tensor, list[Tensors]]:
        """The stream, and each slice's carried tensors. As views, any one would keep all allocated."""
        if not self.carried:
            return message, [() for _ in self.slices]
        shapes = self._shapes()
        pieces = message.split([math.prod(shape) for shape in shapes])
        stream, *others = (x.view(shape).clone() for x, shape in zip(pieces, shapes, strict=True))
        each = len(others) // len(self.slices)
        return stream, [tuple(others[start : start + each]) for start in range(0, len(others), each)]

    def _shapes(self) -> list[tuple[int, ...]]:
        stream = sum(shard_length(slice, self.ranks) for slice in self.slices), self.hidden_size
        by_token = [value.shape for value in self.carried for _ in range(value.tensors)]
        return [stream, *((len(slice), *shape) for slice in self.slices for shape in by_token)]
