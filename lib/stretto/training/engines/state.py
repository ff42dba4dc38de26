"""Training state in flat tensors, and where each stretch of them belongs in the model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stretto.comm.holders import Holders
from stretto.nn import Shard


@dataclass(frozen=True)
class StateView:
    """Consecutive elements of a flattened local parameter, or of one of its Adam moments."""

    kind: str  # "weights", "exp_avg" or "exp_avg_sq"
    shard: Shard
    start: int
    values: Tensor  # [n], a view of live state
    writes: bool  # True on exactly one of the ranks that hold these values


@dataclass(frozen=True)
class ParameterGroup:
    """Trainable parameters that the optimizer treats alike."""

    shards: list[Shard]
    decays: bool
    holders: Holders | None  # if tensor-parallel ranks hold copies
    owner: bool  # no lower rank holds the same values


@dataclass(frozen=True)
class Segment:
    """Elements `start` onwards of a flattened local parameter, which lie at `place` in a partition."""

    shard: Shard
    start: int
    place: slice
    writes: bool


def segments_within(own: slice, places: Iterable[tuple[Shard, slice]]) -> list[Segment]:
    """What lies in this replica's `own` part of a flat buffer, which has parameters at `places`."""
    segments = []
    for shard, place in places:
        first, stop = max(place.start, own.start), min(place.stop, own.stop)
        if first < stop:
            segments.append(
                Segment(shard, first - place.start, slice(first - own.start, stop - own.start), True)
            )
    return segments


class Partition:
    """This rank's share of some fp32 master weights of one group, and of their Adam moments."""

    def __init__(self, group: ParameterGroup, master: Tensor, segments: list[Segment]) -> None:
        self.group, self.master, self.segments = group, master, segments
        self.exp_avg, self.exp_avg_sq = torch.zeros_like(master), torch.zeros_like(master)

    def views(self) -> Iterator[StateView]:
        for kind, flat in (
            ("weights", self.master),
            ("exp_avg", self.exp_avg),
            ("exp_avg_sq", self.exp_avg_sq),
        ):
            for segment in self.segments:
                yield StateView(
                    kind,
                    segment.shard,
                    segment.start,
                    flat[segment.place],
                    segment.writes and segment.shard.owner,
                )
