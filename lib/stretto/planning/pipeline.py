"""Chooses a pipeline's slices, stages and schedule, by simulating the candidates."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from stretto.config import TrainConfig
from stretto.data import split_into_micro_batches
from stretto.errors import StrettoError
from stretto.models.pipeline import require_apart
from stretto.overlap.pipeline import Stage, Timeline, Workload, cut_stages, schedule
from stretto.planning.facts import ModelFacts
from stretto.planning.footprint import USABLE
from stretto.planning.rates import Rates
from stretto.planning.workload import Costs

if TYPE_CHECKING:
    from stretto.planning.plan import Plan

STAGES = (1, 2, 4)  # on a rank, that `parallel.stages=auto` chooses from
MOST_SLICES = 1024
TIE = 1.01  # predictions this close count as equal, and less memory decides
SIMULATED = 6  # candidates at most
PATIENCE = (0.0, 0.5)  # the scheduler is run with each, if the step is short
# These bound the time and memory of planning. They count units times stages.
SHORT = 2_000
LONG = 10_000  # candidates with more in one micro-batch are compared without a simulation
LONGEST = 250_000  # a step with more repeats a shorter schedule
SPARE = 0.75  # the share of a device's free memory that may buy speed; the estimate is not exact


@dataclass(frozen=True)
class PipelinePlan:
    stages: Sequence[Stage]
    slices: int  # of a micro-batch
    horizon: float  # by which they are cut
    timeline: Timeline
    memory: Sequence[dict[str, float]]  # bytes at each rank's peak, by what they hold
    rates: Rates  # that it was made for
    micro_batches: int | None = None  # in the timeline, if a step has more


def with_pipeline(config: TrainConfig, model: ModelFacts, plan: "Plan", rates: Rates) -> "Plan":
    """`plan` with its pipeline. For `parallel.slices=auto` it also chooses the micro-batch and slices."""
    _require_stageable(config, model, plan)
    assert config.data.seq_len
    candidates = [
        _Candidate(costs, count)
        for costs in (
            Costs(model, sized, config.data.seq_len, rates) for sized in _sizes(config, plan, rates)
        )
        for count in _stage_counts(config, model, plan.pp)
    ]
    chosen = _fastest([each for each in candidates if each.fits]) or min(
        candidates, key=lambda each: each.least
    )
    require_apart([part.parameters for part in model.parts], chosen.stages)
    return replace(chosen.costs.plan, pipeline=chosen.pipeline())


def has_room(config: TrainConfig, model: ModelFacts, plan: "Plan", rates: Rates) -> bool:
    """Whether `with_pipeline` finds one that fits, judged quickly by its smallest slices."""
    _require_stageable(config, model, plan)
    assert config.data.seq_len
    *_, smallest = _sizes(config, plan, rates)
    costs = Costs(model, smallest, config.data.seq_len, rates)
    if costs.least_bytes_by_part().sum() > plan.pp * USABLE * plan.hardware.memory:
        return False
    for count in _stage_counts(config, model, plan.pp):
        if (candidate := _Candidate(costs, count)).fits:
            require_apart([part.parameters for part in model.parts], candidate.stages)
            return True
    return False


def _fastest(candidates: list["_Candidate"]) -> "_Candidate | None":
    """Only those are simulated that could win."""
    seconds: dict[_Candidate, float] = {}
    for candidate in sorted(candidates, key=lambda each: each.guess):
        if candidate.guess <= TIE * min(seconds.values(), default=math.inf) and len(seconds) < SIMULATED:
            seconds[candidate] = candidate.predict(math.inf)
    ties = [each for each in seconds if seconds[each] <= TIE * min(seconds.values())]
    return min(ties, key=lambda each: each.least, default=None)


def _require_stageable(config: TrainConfig, model: ModelFacts, plan: "Plan") -> None:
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


def _stage_counts(config: TrainConfig, model: ModelFacts, pp: int) -> list[int]:
    """Stages run to the last rank and back, so an even number ends where the embedding is."""
    asked, needs_even = config.parallel.stages, model.blueprint.architecture.tied and pp > 1
    if isinstance(asked, int):
        if needs_even and asked % 2:
            raise StrettoError(
                "A tied embedding and head must lie on one rank. "
                f"Set parallel.stages to an even number, not {asked}."
            )
        return [asked]
    fewest, *more = (count for count in STAGES if not (needs_even and count % 2))
    return [fewest, *(count for count in more if pp > 1 and count * pp <= len(model.parts))]


def _sizes(config: TrainConfig, plan: "Plan", rates: Rates) -> Iterator["Plan"]:
    """Micro-batches and slices with ever smaller units: first fewer rows, and then parts of one."""
    if isinstance(config.parallel.slices, int):
        yield plan
        return
    seq_len, rows, slices = config.data.seq_len, plan.micro_batch, 2 if plan.tp > 1 else 1
    assert seq_len
    # Whoever recomputes slices wants them no larger than speed needs.
    largest = 1.5 * rates.efficient_tokens if plan.recompute == "slice" else math.inf
    while True:
        rows, count = split_into_micro_batches(config.train.global_batch, rows, plan.replicas)
        tokens = rows * seq_len / slices
        is_last = rows == 1 and (tokens < 2 * rates.tokens[0] or 2 * slices > MOST_SLICES)
        if tokens <= largest or is_last:
            yield replace(plan, micro_batch=rows, micro_batches=count, slices=slices)
        if is_last:
            return
        rows, slices = (math.ceil(rows / 2), slices) if rows > 1 else (1, 2 * slices)


class _Candidate:
    """Stages for one size of micro-batch and of slices."""

    def __init__(self, costs: Costs, per_rank: int) -> None:
        self.costs, self.ranks = costs, range(costs.plan.pp)
        self.usable = room = USABLE * costs.plan.hardware.memory
        seconds, sizes = costs.seconds_by_part().tolist(), costs.least_bytes_by_part().tolist()
        for _ in range(4):
            self._settle(cut_stages(seconds, sizes, len(self.ranks), per_rank, room))
            if self.fits:
                break
            # A rank also needs memory that belongs to no part. Make room for it, and cut again.
            held = [sum(sizes[p] for s in self.stages if s.rank == r for p in s.parts) for r in self.ranks]
            room = min(room, max(held)) - (self.least - self.usable)
            room = max(room, sum(sizes) / len(self.ranks))

    @property
    def fits(self) -> bool:
        return self.least <= self.usable

    @cached_property
    def guess(self) -> float:
        """About the least seconds that a step can take, without a simulation."""
        return self._least_seconds(math.inf)

    def pipeline(self) -> PipelinePlan:
        """With the least room for further units in flight that costs no time."""
        costs, units = self.costs, 0.0
        if self.fits:
            enough, ladder = TIE * self.predict(math.inf), [0.0, *(1.4**n for n in range(22)), math.inf]
            units = ladder[bisect.bisect(ladder[:-1], False, key=lambda room: self.predict(room) <= enough)]
        count = costs.plan.micro_batches
        rounds = math.ceil(count / max(LONGEST // self._size(self.one), 1))
        in_round = math.ceil(count / rounds)
        timeline = self._schedule(costs.workload(self.stages, in_round), units)
        memory = [
            needs | {"activations": needs["activations"] + peak}
            for needs, peak in zip(self.fixed, timeline.peaks, strict=True)
        ]
        plan = PipelinePlan(self.stages, costs.plan.slices, costs.horizon, timeline, memory, costs.rates)
        return replace(plan, micro_batches=in_round) if rounds > 1 else plan

    def _settle(self, stages: list[Stage]) -> None:
        self.stages, self.one = stages, self.costs.workload(stages, 1)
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

    def _least_seconds(self, units: float) -> float:
        return self.one.least_seconds(self._budgets(units), self.costs.plan.micro_batches)

    def _schedule(self, workload: Workload, units: float) -> Timeline:
        budgets = self._budgets(units)
        tried = PATIENCE if self._size(workload) <= SHORT else PATIENCE[:1]
        return min((schedule(workload, budgets, each) for each in tried), key=lambda found: found.seconds)

    def predict(self, units: float) -> float:
        """The seconds of a step. A long one is extrapolated from two that reach the steady state."""
        count = self.costs.plan.micro_batches
        if self._size(self.one) > LONG:
            return self._least_seconds(units)
        steady = math.ceil(4 * len(self.ranks) / len(self.one.work))
        if count <= 3 * steady:
            return self._schedule(self.costs.workload(self.stages, count), units).seconds
        short, long = (
            self._schedule(self.costs.workload(self.stages, n * steady), units).seconds for n in (1, 2)
        )
        return max(long + (long - short) * (count / steady - 2), self._least_seconds(units))
