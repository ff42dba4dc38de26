"""A pipeline's stages and schedule for one layout, with what they take in time and memory."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from stretto.errors import StrettoError
from stretto.models.pipeline import require_apart
from stretto.overlap.pipeline import Kind, Stage, Timeline, Workload, cut_stages, schedule
from stretto.planning.facts import ModelFacts
from stretto.planning.rates import Rates
from stretto.planning.sketch import SPARE, Sketch
from stretto.planning.step_time import StepTime, time_in_stages
from stretto.planning.workload import Costs

if TYPE_CHECKING:
    from stretto.planning.plan import Plan

ENOUGH = 1.003  # memory that makes a step faster by less than this is not spent
ROOMY = 3  # times the memory that its units in flight need, with which a pipeline surely lacks none
PATIENCE = (0.0, 0.5)  # the scheduler is run with each, if the step is short
# These bound the time and memory of planning. They count units times stages.
SHORT = 1_000
LONG = 5_000  # no more are simulated to predict a time
LONGEST = 60_000  # a step with more repeats a shorter schedule


@dataclass(frozen=True)
class PipelinePlan:
    stages: Sequence[Stage]
    slices: int  # of a micro-batch
    horizon: float  # by which they are cut
    timeline: Timeline
    memory: Sequence[dict[str, float]]  # bytes at each rank's peak, by what they hold
    micro_batches: int | None = None  # in the timeline, if a step has more


def require_stageable(model: ModelFacts, plan: "Plan") -> None:
    asked = f"parallel.pp={plan.pp}" if plan.pp > 1 else "train.recompute=slice"
    without = {"parallel.pp=1": plan.pp > 1, "train.recompute=full": plan.recompute == "slice"}
    instead = " ".join(override for override, needed in without.items() if needed)
    if model.unstageable:
        raise StrettoError(
            f"{asked} cannot run {model.blueprint.target}: {model.unstageable}. "
            f"Subclass stretto.GPT and swap its sublayers, or set {instead}."
        )
    if reason := model.blueprint.why_entangled():
        raise StrettoError(
            f"{asked} cannot run {model.blueprint.target}: {reason}. Only the residual stream passes between "
            f"parts. Keep each to its own modules, or set {instead.replace('full', 'none')}. If you are sure "
            "that no result depends on this, give the class the attribute stretto_audit = False."
        )
    if plan.deepspeed:
        raise StrettoError(
            f"{asked} runs on Stretto's own engine. Set parallel.zero to 0 or 1 and parallel.offload=false, "
            f"or set {instead}."
        )
    require_enough_parts(model, plan.pp)


def require_enough_parts(model: ModelFacts, pp: int) -> None:
    if pp > (most := len(model.parts) - model.blueprint.architecture.tied):
        raise StrettoError(
            f"This model has parts for at most {most} pipeline ranks. Lower parallel.pp to that."
        )


def micro_batches_in_a_round(costs: Costs) -> int:
    """Those that one schedule holds."""
    plan = costs.plan
    most = max(LONGEST // (len(costs.units.tokens) * plan.pp * plan.stages), 1)
    return math.ceil(plan.micro_batches / math.ceil(plan.micro_batches / most))


class Staging:
    """Stages for the layout of `costs`. Memory is counted in the units that a rank has room for in flight."""

    def __init__(self, costs: Costs, stages: Sequence[Stage] | None = None) -> None:
        self.costs, self.sketch, self.ranks = costs, Sketch(costs), range(costs.plan.pp)
        self.usable = room = costs.plan.hardware.usable
        self.effort = 0  # so far, in simulated units times stages
        self.units = math.inf
        if stages:
            self._settle(stages)
            return
        seconds, sizes = costs.seconds_by_part.tolist(), costs.least_bytes_by_part.tolist()
        for _ in range(4):
            self._settle(cut_stages(seconds, sizes, len(self.ranks), costs.plan.stages, room))
            self.effort += self._size(self.one) // 8 + len(self.stages) ** 2 // 3
            if self.fits:
                break
            # A rank also needs memory that belongs to no part. Make room for it, and cut again.
            held = [sum(sizes[p] for s in self.stages if s.rank == r for p in s.parts) for r in self.ranks]
            room = min(room, max(held)) - (self.least - self.usable)
            room = max(room, sum(sizes) / len(self.ranks))

    @property
    def fits(self) -> bool:
        return self.least <= self.usable

    @property
    def is_cramped(self) -> bool:
        """Whether more memory might make it faster. The floors are too hopeful there, hence the margin."""
        budgets, many = [budget / ROOMY for budget in self._budgets(math.inf)], 1000
        unlimited = self.one.least_seconds([math.inf] * len(budgets), many)
        return not self.fits or self.one.least_seconds(budgets, many) > unlimited

    def least_seconds(self) -> float:
        """About the least that all passes can take, without a simulation."""
        return self._least_seconds(self.in_round) * self.costs.plan.micro_batches / self.in_round

    def time(self) -> StepTime:
        """A long schedule is extrapolated from its first micro-batches."""
        count, floor = self.in_round, self._least_seconds(self.in_round)
        first = min(count, max(3 * self.steady, SHORT // self._size(self.one)), LONG // self._size(self.one))
        if not first:
            return self._with_replicas(floor, None)
        timeline = self._schedule(first)
        if first == count:
            return self._with_replicas(timeline.seconds, timeline)
        later = max(floor - self._least_seconds(first), (count - first) * self._period(timeline))
        return self._with_replicas(max(timeline.seconds + later, floor), timeline)

    def time_at(self, rates: Rates) -> StepTime:
        """The same stages and slices on hardware that they were not made for."""
        costs = self.costs
        other = Staging(Costs(costs.model, costs.plan, costs.seq_len, rates, costs.horizon), self.stages)
        other.units = self.units
        return other.time()

    def finish(self) -> tuple["Plan", StepTime]:
        """The plan with its schedule, in the least memory that costs no time."""
        costs, count = self.costs, self.costs.plan.micro_batches
        require_apart([part.parameters for part in costs.model.parts], self.stages)
        self.units = self._fewest_units() if self.fits else 0.0
        timeline = self._schedule(self.in_round)
        memory = [
            needs | {"activations": needs["activations"] + peak}
            for needs, peak in zip(self.fixed, timeline.peaks, strict=True)
        ]
        pipeline = PipelinePlan(
            self.stages,
            costs.plan.slices,
            costs.horizon,
            timeline,
            memory,
            self.in_round if self.in_round < count else None,
        )
        return replace(costs.plan, pipeline=pipeline), self._with_replicas(timeline.seconds, timeline)

    def _with_replicas(self, seconds: float, timeline: Timeline | None) -> StepTime:
        """From the `seconds` of one round."""
        rounds = self.costs.plan.micro_batches / self.in_round
        return time_in_stages(self.costs, self.stages, rounds * seconds, timeline)

    def _period(self, timeline: Timeline) -> float:
        """The seconds between the starts of micro-batches, once each waits for an earlier one's room."""
        units, actions = len(self.one.work), [action for action in timeline.actions if action.stage == 0]
        is_full = next(action.end for action in actions if action.kind is Kind.BACKWARD)
        starts = [
            a.start for a in actions if a.kind is Kind.FORWARD and not a.unit % units and a.start >= is_full
        ]
        return (starts[-1] - starts[1]) / (len(starts) - 2) if len(starts) > 3 else 0.0

    def _least_seconds(self, micro_batches: int) -> float:
        by_ranks = self.one.least_seconds(self._budgets(self.units), micro_batches)
        return max(by_ranks, self.sketch.seconds(micro_batches))

    def _fewest_units(self) -> float:
        def seconds(units: float) -> float:
            self.units = units
            return self.time().seconds

        # A simulation that never reaches the steady state would miss a shortage.
        if min(3 * self.steady, self.in_round) * self._size(self.one) > LONG:
            return math.inf
        enough, ladder = ENOUGH * seconds(math.inf), [0.0, *(1.7**n for n in range(14)), math.inf]
        return ladder[bisect.bisect(ladder[:-1], False, key=lambda units: seconds(units) <= enough)]

    def _settle(self, stages: Sequence[Stage]) -> None:
        self.stages, self.one = stages, self.costs.workload(stages, 1)
        self.in_round = micro_batches_in_a_round(self.costs)
        # After so many micro-batches, the pipeline is in its steady state.
        self.steady = math.ceil(3 * len(self.ranks) / len(self.one.work))
        self.fixed = [self.costs.fixed_memory(stages, rank) for rank in self.ranks]
        self.floors = [self.one.least_memory(rank) for rank in self.ranks]
        self.least = max(
            sum(needs.values()) + floor for needs, floor in zip(self.fixed, self.floors, strict=True)
        )

    def _budgets(self, units: float) -> list[float]:
        """With room for so many units beyond one chain, as far as the devices have it."""
        unit = self.costs.largest * float(self.costs.activations.sum()) / len(self.ranks)
        return [
            floor + max(min(units * unit, SPARE * (self.usable - sum(needs.values()) - floor)), 0)
            for needs, floor in zip(self.fixed, self.floors, strict=True)
        ]

    def _size(self, workload: Workload) -> int:
        return len(workload.work) * len(self.stages)

    def _schedule(self, micro_batches: int) -> Timeline:
        workload, budgets = self.costs.workload(self.stages, micro_batches), self._budgets(self.units)
        tried = PATIENCE if self._size(workload) <= SHORT else PATIENCE[:1]
        self.effort += len(tried) * self._size(workload)
        return min((schedule(workload, budgets, each) for each in tried), key=lambda found: found.seconds)
