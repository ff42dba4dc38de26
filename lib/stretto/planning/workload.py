"""A pipeline's step as its scheduler sees it: what each action takes in time, and leaves in memory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from stretto.overlap.pipeline import Stage, Work, Workload
from stretto.planning.durations import Durations, horizon_of
from stretto.planning.facts import ModelFacts
from stretto.planning.rates import Rates
from stretto.planning.stage_memory import StageMemory, sum_by_stage
from stretto.planning.unit_sizes import UnitSizes

if TYPE_CHECKING:
    from stretto.planning.plan import Plan


class Costs:
    """For the micro-batches and slices of `plan`, and any stages."""

    def __init__(self, model: ModelFacts, plan: "Plan", seq_len: int, rates: Rates) -> None:
        self.plan, self.rates, self.horizon = plan, rates, horizon_of(model, plan, seq_len, rates)
        self.units = UnitSizes.of(plan, seq_len, model.blueprint.architecture.window, self.horizon)
        self.durations = Durations.of(model, plan, self.units, rates)
        self.memory = StageMemory(model, plan, self.units)
        self.largest = int(self.units.tokens.max())  # of the units, in tokens
        self.activations = self.memory.activations  # bytes for each token, by part

    def seconds_by_part(self) -> np.ndarray:
        """For one micro-batch."""
        return self.durations.total.sum(0)

    def least_bytes_by_part(self) -> np.ndarray:
        return self.memory.least_by_part()

    def fixed_memory(self, stages: Sequence[Stage], rank: int) -> dict[str, float]:
        """The bytes that a rank needs whatever the schedule, by what they hold."""
        return self.memory.fixed(stages, rank)

    def workload(self, stages: Sequence[Stage], micro_batches: int) -> Workload:
        units, work = self.units, self._work(stages)
        wire = self.rates.latency + units.tokens * self.memory.stream / self.rates.link
        shifts = range(0, micro_batches * len(work), len(work))
        return Workload(
            ranks=[stage.rank for stage in stages],
            chains=[range(shift + c.start, shift + c.stop) for shift in shifts for c in units.chains],
            work=work * micro_batches,
            loss=self.durations.total[:, -1].tolist() * micro_batches,
            wire=wire.tolist() * micro_batches,
        )

    def _work(self, stages: Sequence[Stage]) -> list[list[Work]]:
        """Of one micro-batch, by unit and then by stage."""
        forward, recompute, backward, weights = (sum_by_stage(each, stages) for each in self.durations)
        # In the last stage, a chain's last forward is followed by its backward.
        recompute[[chain[-1] for chain in self.units.chains], -1] = 0
        kept, factors, recomputed = self.memory.held(stages, recompute > 0)
        fields = np.stack([forward, backward, kept, weights, factors, recompute, recomputed], -1)
        return [[Work(*in_stage) for in_stage in of_unit] for of_unit in fields.tolist()]
