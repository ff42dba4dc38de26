"""One layout of a job, with its memory and its time."""

from functools import cached_property
from typing import NamedTuple

from stretto.planning.estimate import memory
from stretto.planning.layout import Layout
from stretto.planning.pipeline import Staging
from stretto.planning.plan import Plan
from stretto.planning.rates import Rates
from stretto.planning.space import RECOMPUTE, Space
from stretto.planning.step_time import StepTime, time_without_stages
from stretto.planning.workload import Costs


class Option(NamedTuple):
    layout: Layout
    time: StepTime
    memory: float  # bytes on the fullest rank


class Candidate:
    """One layout, with its stages cut if it has any."""

    def __init__(self, space: Space, layout: Layout, rates: Rates, costs: Costs | None = None) -> None:
        self.layout, self.model, self.plan = layout, space.model(layout.tp), space.plan(layout)
        self.seq_len, self.rates, self.staging = space.seq_len, rates, None
        if layout.is_staged:
            self.staging = Staging(costs or Costs(self.model, self.plan, self.seq_len, rates))
        self.memory = self.staging.least if self.staging else self._bytes(self.plan)
        self.fits = self.memory <= space.hardware.usable

    @cached_property
    def option(self) -> Option:
        return Option(
            self.layout, self.staging.time() if self.staging else self.time_at(self.rates), self.memory
        )

    def time_at(self, rates: Rates) -> StepTime:
        if self.staging:
            return self.staging.time_at(rates)
        return time_without_stages(self.model, self.plan, self.seq_len, rates)

    def finish(self) -> tuple[Plan, Option]:
        if not self.staging:
            return self.plan, self.option
        plan, time = self.staging.finish()
        return plan, Option(self.layout, time, self._bytes(plan))

    def complexity(self) -> tuple[float, ...]:
        """Fewer mechanisms are simpler, and then less of each. ZeRO stage 1 counts as the plain one."""
        pp, tp, _, zero, recompute, rows, slices, stages = self.layout
        mechanisms = self.plan.deepspeed, RECOMPUTE.index(recompute), (tp > 1) + (pp > 1), pp > 1
        size = self.memory if self.staging else -rows
        return *mechanisms, tp * pp, tp, (1, 0, 2, 3).index(zero), stages, slices, size

    def _bytes(self, plan: Plan) -> float:
        return sum(memory(self.model, plan, self.seq_len).values())
