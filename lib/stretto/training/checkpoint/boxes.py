"""Turns a rank's flat state into boxes of the logical tensors, which is all that a checkpoint knows of."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from stretto.nn import Shard
from stretto.runtime.private import is_persistent
from stretto.training.engines.state import StateView


@dataclass(frozen=True)
class Box:
    key: str  # "<kind>/<logical name>"
    shape: tuple[int, ...]  # of the logical tensor
    offsets: tuple[int, ...]  # of `values` in it
    values: Tensor


def view_boxes(view: StateView) -> Iterator[Box]:
    for corner, values in _unflatten(view.values, view.start, tuple(view.shard.local_shape)):
        yield from shard_boxes(view.kind, view.shard, corner, values)


def shard_boxes(kind: str, shard: Shard, corner: tuple[int, ...], values: Tensor) -> Iterator[Box]:
    """Cut `values`, which lie at `corner` in the local tensor, where the shard's spans meet."""
    key, dim, position = f"{kind}/{shard.name}", shard.dim, 0
    if not shard.shape:
        yield Box(key, (), (), values)
        return
    for span in shard.spans:
        first, stop = max(position, corner[dim]), min(position + len(span), corner[dim] + values.shape[dim])
        if first < stop and values.numel():
            offsets = (*corner[:dim], span.start + first - position, *corner[dim + 1 :])
            yield Box(key, tuple(shard.shape), offsets, values.narrow(dim, first - corner[dim], stop - first))
        position += len(span)


def buffer_boxes(model: nn.Module, of: Callable[[nn.Module], bool] = lambda module: True) -> Iterator[Box]:
    """The buffers that belong in a state dict. Ask anew each time: a module may replace its buffers."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if of(module) and is_persistent(module, name) and buffer.numel():
                key = "buffers/" + f"{path}.{name}".lstrip(".")
                yield Box(key, tuple(buffer.shape), (0,) * buffer.ndim, buffer.detach())


def _unflatten(flat: Tensor, start: int, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Cut elements `start` onwards of a tensor into (corner, view): a row's end, rows, a row's start."""
    if not shape and len(flat):
        yield (), flat.view(())
        return
    width = math.prod(shape[1:])
    while len(flat):
        row, column = divmod(start, width)
        if column == 0 and len(flat) >= width:
            taken = len(flat) - len(flat) % width
            yield (row,) + (0,) * len(shape[1:]), flat[:taken].view(-1, *shape[1:])
        else:
            taken = min(len(flat), width - column)
            for corner, values in _unflatten(flat[:taken], column, shape[1:]):
                yield (row, *corner), values[None]
        flat, start = flat[taken:], start + taken
