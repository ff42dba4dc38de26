"""A batch of ids and labels, checked and planned on the host, ready on the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.nn.vocabulary import IGNORED
from stretto.overlap import Packing, Slice
from stretto.overlap.slices import upload
from stretto.runtime.private import is_tracing


@dataclass
class Targets:
    """The next-token ids of one slice, for its tokens at `rows`; None means all of them."""

    ids: Tensor
    rows: Tensor | None

    @classmethod
    def of(cls, ids: Tensor, device: torch.device, steady: bool) -> "Targets":
        """Leave out masked tokens, so that they get no logits. `steady` pads to one of 8 sizes."""
        if ids.is_meta or is_tracing():
            return cls(ids.to(device), None)
        rows = (ids != IGNORED).nonzero()[:, 0]
        padding = -max(len(rows), 1) % -(-len(ids) // 8) + (not len(rows)) if steady else 0
        if len(rows) + padding >= 0.97 * len(ids):  # too few to be worth a copy
            return cls(upload(ids, device), None)
        return cls(
            upload(F.pad(ids[rows], (0, padding), value=IGNORED), device),
            upload(F.pad(rows, (0, padding)), device),
        )


@dataclass
class Inputs:
    """All that a forward pass reads. From here on, nothing depends on a tensor's values."""

    ids: Tensor  # [batch, seq]
    slices: list[Slice]
    targets: list[Targets]  # one for each slice, or none
    count: Tensor | None  # of targets, but at least 1
    scale: Tensor | None = None  # the summed loss's gradient, if a backward pass is sure to follow

    def tensors(self) -> Iterator[Tensor]:
        """The device tensors, in a fixed order."""
        of_slices = [x for slice in self.slices for x in (slice.positions, slice.offsets)]
        of_targets = [x for targets in self.targets for x in (targets.ids, targets.rows)]
        return (x for x in (self.ids, self.count, *of_slices, *of_targets) if x is not None)


def next_tokens(labels: Tensor, packing: Packing) -> Tensor:
    """Each token's target, `[tokens]`: the next label, unless that starts another document."""
    starts = (packing.positions() == 0).to(labels.device)
    return labels.flatten().long().masked_fill(starts, IGNORED).roll(-1)
