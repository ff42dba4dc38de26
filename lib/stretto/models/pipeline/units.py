"""A step's micro-batches as the units that a pipeline's actions work on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from stretto.models.inputs import Inputs, Targets
from stretto.nn.guards import Audits
from stretto.overlap import Slice
from stretto.overlap.pipeline import units_of
from stretto.runtime.seeds import seed_of


@dataclass(frozen=True)
class Unit:
    slices: Sequence[Slice]
    ids: Tensor  # [tokens]
    targets: Sequence[Targets]  # one for each slice
    seed: int  # of its dropout
    audits: Audits  # shared by the units of a micro-batch

    def forget_tables(self) -> None:
        """Or they would pile up for all tokens of a step. A step that is yet to be recomputed needs them."""
        for slice in self.slices:
            slice.tables.clear()


def units_in(batches: Sequence[Inputs], seeds: Sequence[int], tp: int) -> list[Unit]:
    units = []
    for inputs, seed in zip(batches, seeds, strict=True):
        # A row's slices differ in length and in their past, and would each be compiled on their own.
        varies = sum(each.reads_past for each in inputs.slices) > 1
        slices = [replace(each, varies=varies) for each in inputs.slices]
        spans = [slice(span.start, span.stop) for span in units_of(len(slices), tp)]
        ids = inputs.ids.flatten().split([sum(map(len, slices[span])) for span in spans])
        audits: Audits = {}
        for span, own in zip(spans, ids, strict=True):
            units.append(Unit(slices[span], own, inputs.targets[span], seed_of(seed, span.start), audits))
    return units
