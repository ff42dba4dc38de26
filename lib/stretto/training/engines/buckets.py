"""Cutting the trained parameters into flat buffers, which are the units that travel between replicas."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from stretto.comm.buckets import bucket_size
from stretto.nn import Shard
from stretto.runtime.sizes import round_up
from stretto.training.engines.state import ParameterGroup, Partition

ALIGNMENT = 128  # values; matmul kernels are slow on weights that do not start on a round address


class BucketLayout(NamedTuple):
    group: ParameterGroup
    places: list[tuple[Shard, slice]]
    size: int


@dataclass(eq=False)
class Bucket:
    shards: list[Shard]
    weights: Tensor  # the parameters' own memory
    grads: Tensor  # their fp32 sums
    own: slice  # the part that this replica updates
    partition: Partition


def lay_out(
    shards: list[Shard], groups: list[ParameterGroup], tp: int, parts: int, alone: Shard | None
) -> list[BucketLayout]:
    """Buckets of `parts` equal parts, in the order of `shards` by their first. `alone` shares with none.

    Cuts follow from whole shapes, so that every tensor-parallel rank starts its collectives in one order.
    """
    limit = bucket_size(sum(_weight(shard, tp) for group in groups for shard in group.shards))
    layouts = []
    for group in groups:
        for members in _runs(group.shards, tp, limit, alone):
            places, end = [], 0
            for shard in members:
                size = math.prod(shard.local_shape)
                places.append((shard, slice(end, end + size)))
                end += round_up(size, ALIGNMENT)
            layouts.append(BucketLayout(group, places, round_up(max(end, 1), parts * ALIGNMENT)))
    position = {shard.parameter: index for index, shard in enumerate(shards)}
    return sorted(layouts, key=lambda layout: position[layout.places[0][0].parameter])


def _weight(shard: Shard, tp: int) -> float:
    """The values that an average rank has."""
    return math.prod(shard.local_shape) if shard.holders else math.prod(shard.shape) / tp


def _runs(shards: list[Shard], tp: int, limit: float, alone: Shard | None) -> Iterator[list[Shard]]:
    """A bucket ends before the parameter that would take it past the limit."""
    members: list[Shard] = []
    size = 0.0
    for shard in shards:
        if members and (size + _weight(shard, tp) > limit or alone in (shard, members[-1])):
            yield members
            members, size = [], 0.0
        members.append(shard)
        size += _weight(shard, tp)
    yield members
