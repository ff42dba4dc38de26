"""One layout of a job, with its memory and its time."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from stretto.planning.estimate import memory
from stretto.planning.footprint import USABLE
from stretto.planning.layout import Layout
from stretto.planning.pipeline import Staging
from stretto.planning.plan import Plan
from stretto.planning.rates import Rates
from stretto.planning.sketch import least_bytes
from stretto.planning.space import RECOMPUTE, Space
from stretto.planning.step_time import StepTime, time_without_stages
from stretto.planning.workload import Costs

TRIED = 8  # of the layouts that may need the least memory, so many are worked out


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
        self.fits = self.memory <= USABLE * space.hardware.memory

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


def most_frugal(space: Space, rates: Rates) -> Candidate:
    """A layout that fits if any does, however slow. If none does, about the one that comes nearest."""
    sketches: list[tuple[float, Layout, Costs | None]] = []
    for layout in _smallest_layouts(space, rates):
        if layout.is_staged:
            costs = Costs(space.model(layout.tp), space.plan(layout), space.seq_len, rates)
            sketches.append((least_bytes(costs), layout, costs))
        else:
            sketches.append((Candidate(space, layout, rates).memory, layout, None))
    found: list[Candidate] = []
    for floor, layout, known in sorted(sketches, key=lambda sketch: sketch[0])[:TRIED]:
        if found and (found[-1].fits or floor > USABLE * space.hardware.memory):
            break
        found.append(Candidate(space, layout, rates, known))
    return min(found, key=lambda candidate: candidate.memory)


def _smallest_layouts(space: Space, rates: Rates) -> Iterator[Layout]:
    """Of each mesh, with stages and without."""
    for tp, pp in space.meshes:
        for recompute in space.recomputations(tp, pp)[-2 if pp == 1 else -1 :]:
            zero = max(space.zeros(tp, pp, recompute))
            *_, smallest = space.sizes(space.simplest(tp, pp, recompute=recompute, zero=zero), rates)
            yield from space.variants(smallest)[:2] if smallest.is_staged else [smallest]
