"""A batch of ids and labels, checked and planned on the host, ready on the device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.nn.vocabulary import IGNORED
from stretto.overlap import Packing, Slice
from stretto.overlap.slices import Room, upload
from stretto.runtime.private import is_tracing
from stretto.runtime.sizes import round_up

QUERY_BLOCK = 128  # tokens; flash attention starts a block of threads for each so many, or for half as many
HEADROOM = 1.25  # that new shapes leave for later batches, in documents and in their length
MOST_PADDING = 3.0  # shapes suit a batch while attention's grid is at most this many times what it needs


class StaticShapes(NamedTuple):
    """Sizes to pad every slice to, so that batches with other documents and targets fit one CUDA graph.

    The larger of two, size by size, is right for the batches of both.
    """

    documents: int  # 0 if each row is one document
    target_eighths: int  # of a slice's tokens
    longest: int  # document, in tokens

    @classmethod
    def of(cls, packing: Packing, cuts: Sequence[int], labels: Tensor) -> "StaticShapes":
        by_slice = next_tokens(labels.cpu(), packing).tensor_split(list(cuts[1:-1]))
        eighths = max(1, *(math.ceil(int((ids != IGNORED).sum()) / _eighth(ids)) for ids in by_slice))
        return cls(packing.most_documents(cuts), eighths, round_up(packing.longest, QUERY_BLOCK))

    @property
    def grid(self) -> int:
        """Attention's blocks for one head: as many for each document as the longest needs."""
        return self.documents * self.longest // QUERY_BLOCK

    @property
    def room(self) -> Room | None:
        return Room(self.documents, self.longest) if self.documents else None

    def suit(self, needed: "StaticShapes") -> bool:
        """Whether these hold a batch that needs those, without much idle work."""
        holds = all(mine >= theirs for mine, theirs in zip(self, needed, strict=True))
        is_near = self.target_eighths <= needed.target_eighths + 1 and self.grid <= MOST_PADDING * needed.grid
        return holds and is_near

    def with_headroom(self) -> "StaticShapes":
        longest = int(self.longest * HEADROOM) // QUERY_BLOCK * QUERY_BLOCK
        return self._replace(documents=math.ceil(self.documents * HEADROOM), longest=longest)


def _eighth(ids: Tensor) -> int:
    return math.ceil(len(ids) / 8)


@dataclass
class Targets:
    """The next-token ids of one slice, for its tokens at `rows`; None means all of them."""

    ids: Tensor
    rows: Tensor | None

    @classmethod
    def of(cls, ids: Tensor, device: torch.device, static: StaticShapes | None) -> "Targets":
        """Leave out masked tokens, so that they get no logits."""
        if ids.is_meta or is_tracing():
            return cls(ids.to(device), None)
        rows = (ids != IGNORED).nonzero()[:, 0]
        size = static.target_eighths * _eighth(ids) if static else len(rows)
        if size >= 0.97 * len(ids):  # too few are left out to be worth a copy
            return cls(upload(ids, device), None)
        padding = 0, size - len(rows)
        return cls(
            upload(F.pad(ids[rows], padding, value=IGNORED), device), upload(F.pad(rows, padding), device)
        )


@dataclass
class Inputs:
    """All that a forward pass reads. From here on, nothing depends on a tensor's values."""

    ids: Tensor  # [batch, seq]
    slices: list[Slice]
    targets: list[Targets]  # one for each slice, or none
    count: Tensor | None  # of targets, but at least 1

    def tensors(self) -> Iterator[Tensor]:
        """The device tensors, in a fixed order."""
        of_slices = [x for each in self.slices for x in (each.positions, each.document_lengths, each.offsets)]
        of_targets = [x for targets in self.targets for x in (targets.ids, targets.rows)]
        return (x for x in (self.ids, self.count, *of_slices, *of_targets) if x is not None)


def next_tokens(labels: Tensor, packing: Packing) -> Tensor:
    """Each token's target, `[tokens]`: the next label, unless that starts another document."""
    starts = (packing.positions() == 0).to(labels.device)
    return labels.flatten().long().masked_fill(starts, IGNORED).roll(-1)
