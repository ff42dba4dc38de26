"""A pipeline's step as its scheduler sees it: what each action takes in time, and leaves in memory."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from stretto.overlap.pipeline import Stage, Work, Workload
from stretto.planning.durations import HOST_ACTION, Durations, exchange_seconds, horizon_of
from stretto.planning.facts import ModelFacts
from stretto.planning.footprint import defers_in_stages
from stretto.planning.rates import Rates
from stretto.planning.stage_memory import StageMemory, sum_by_stage
from stretto.planning.traffic import between_stages, nodes_of_stages
from stretto.planning.unit_sizes import UnitSizes

if TYPE_CHECKING:
    from stretto.planning.plan import Plan


class Costs:
    """For the micro-batches and slices of `plan`, and any stages."""

    def __init__(
        self, model: ModelFacts, plan: "Plan", seq_len: int, rates: Rates, horizon: float | None = None
    ) -> None:
        self.model, self.plan, self.seq_len, self.rates = model, plan, seq_len, rates
        self.horizon = horizon or horizon_of(model, plan, seq_len, rates)
        self.units = UnitSizes.of(plan.micro_batch, plan.slices, plan.tp, seq_len, self.horizon)
        self.compute = Durations.of(model, plan, self.units, rates, defers_in_stages(plan))
        self.exchange = exchange_seconds(model, plan, self.units, rates)[:, None]
        self.durations = self._with_exchanges() if plan.tp > 1 else self.compute
        self.memory = StageMemory(model, plan, self.units)
        self.largest = int(self.units.tokens.max())  # of the units, in tokens
        self.activations = self.memory.activations  # bytes for each token, by part
        self.seconds_by_part = self.durations.total.sum(0)  # for one micro-batch
        self.least_bytes_by_part = self.memory.least_by_part()
        self.borders = self._at_borders()

    def with_stages(self, count: int) -> "Costs":
        """For so many on each rank. None of these figures depends on that."""
        other = copy.copy(self)
        other.plan = replace(self.plan, stages=count)
        return other

    def fixed_memory(self, stages: Sequence[Stage], rank: int) -> dict[str, float]:
        """The bytes that a rank needs whatever the schedule, by what they hold."""
        return self.memory.fixed(stages, rank)

    def workload(self, stages: Sequence[Stage], micro_batches: int) -> Workload:
        units, work = self.units, self._work(stages)
        near, far = self.wires()
        shifts = range(0, micro_batches * len(work), len(work))
        return Workload(
            ranks=[stage.rank for stage in stages],
            chains=[range(shift + c.start, shift + c.stop) for shift in shifts for c in units.chains],
            work=work * micro_batches,
            loss=self.durations.total[:, -1].tolist() * micro_batches,
            wire=near.tolist() * micro_batches,
            far_wire=far.tolist() * micro_batches,
            nodes=nodes_of_stages(self.plan),
            widths=(self.memory.inputs(stages) / self.memory.stream).tolist(),
        )

    def wires(self) -> list[np.ndarray]:
        """For each unit, the residual stream's seconds to the next rank: on the same node, and on another."""
        sizes = self.units.tokens * self.memory.stream
        return [route.seconds(sizes) for route in between_stages(self.plan, self.rates)]

    def _at_borders(self) -> tuple[np.ndarray, np.ndarray]:
        """For each unit, what a stage's two ends add to a forward and to a backward action.

        The first all-gather and the last reduce-scatter have no slice to hide behind. But the turns next to
        them hide only half an exchange each, and so are shorter if they would wait for a whole one.
        """
        units, half = self.units, self.exchange[:, 0] / 2
        sending = (self.plan.pp > 1 and not self.rates.runs_ahead) * self.rates.bus.busy * self.memory.stream
        starting = (not self.rates.runs_ahead) * HOST_ACTION * self.rates.host
        forward, backward = (
            starting + units.tokens * sending + (units.slices > 1) * 2 * np.clip(turn - half, 0, half)
            for turn in (
                each[:, 1:-1].mean(1) / units.slices for each in (self.compute.forward, self.compute.backward)
            )
        )
        return forward, backward

    def _with_exchanges(self) -> Durations:
        """A unit's two slices take turns, with one exchange under way in each. One slice alone waits."""
        slices, wire = self.units.slices[:, None], self.exchange

        def slowed(seconds: np.ndarray) -> np.ndarray:
            steps = np.where(slices > 1, np.maximum(seconds, slices * wire), seconds + wire)[:, 1:-1]
            # The embedding's and the head's exchanges each have one half more than a border has.
            ends = seconds[:, [0, -1]] + slices * wire / 2
            return np.hstack([ends[:, :1], steps, ends[:, 1:]]) * (seconds > 0)

        forward, recompute, backward, weights = self.compute
        return Durations(slowed(forward), slowed(recompute), slowed(backward), weights)

    def _work(self, stages: Sequence[Stage]) -> list[list[Work]]:
        """Of one micro-batch, by unit and then by stage."""
        forward, recompute, backward, weights = (sum_by_stage(each, stages) for each in self.durations)
        ahead, behind = (each[:, None] for each in self.borders)
        forward, recompute, backward = forward + ahead, recompute + ahead * (recompute > 0), backward + behind
        # In the last stage, a chain's last forward is followed by its backward.
        recompute[[chain[-1] for chain in self.units.chains], -1] = 0
        kept, factors, recomputed = self.memory.held(stages, recompute > 0)
        fields = np.stack([forward, backward, kept, weights, factors, recompute, recomputed], -1)
        return [[Work(*in_stage) for in_stage in of_unit] for of_unit in fields.tolist()]
