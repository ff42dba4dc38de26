"""List scheduling: simulate the step, and give each rank that falls idle its most urgent action.

Memory cannot cause a deadlock. Each stage has its own share of its rank's budget, which holds a whole chain
at least, and takes chains in order. So the oldest chain can always go on. Weight gradients wait in whatever
room the stages are not using, and run when it is needed.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from stretto.overlap.pipeline.actions import Action, Kind, Workload

INBOX = 4  # the most messages from one side that a stage has been sent and has not yet used
_ROUNDING = 1 + 1e-9  # bytes are added and taken away as floats
# The urgencies of actions that nothing is waiting for yet. They fill the gaps.
_EARLY_LOSS, _EARLY_RECOMPUTE, _WEIGHTS = -1e12, -2e12, -3e12


@dataclass(frozen=True)
class Timeline:
    actions: Sequence[Action]  # by their start
    peaks: Sequence[float]  # bytes, by rank

    @cached_property
    def seconds(self) -> float:
        return max(action.end for action in self.actions)

    @property
    def bubble(self) -> float:
        """The share of the ranks' time in which they are idle."""
        return 1 - sum(action.end - action.start for action in self.actions) / len(self.peaks) / self.seconds


# An action that could start: its urgency, kind, unit and stage, when its input arrives, its seconds, and the
# bytes that it adds. A planner makes millions, and plain tuples take half the time of named ones.
_Option = tuple[float, Kind, int, int, float, float, float]


def schedule(workload: Workload, budgets: Sequence[float], patience: float = 0.0) -> Timeline:
    """An order in which no rank holds more bytes than its budget, which is its `least_memory` or more.

    A rank with nothing urgent to do stays idle if a message is due within `patience` times the length of the
    action that it could fill the gap with.
    """
    return _Simulation(workload, budgets, patience).run()


def _urgency(earlier_units: int, earlier_stages: int) -> float:
    """An action is the more urgent the more work waits for it: in its stage, and on the way round."""
    return -(earlier_units + 0.75 * earlier_stages)


class _Simulation:
    def __init__(self, workload: Workload, budgets: Sequence[float], patience: float) -> None:
        self.workload, self.budgets, self.patience, self.work = workload, budgets, patience, workload.work
        count, ranks = len(workload.ranks), range(len(budgets))
        self.last, self.units = count - 1, len(workload.work)
        self.stages = [workload.stages_of(rank) for rank in ranks]
        self.shares = {stage: share for rank in ranks for stage, share in self._shares(rank)}
        # Reversing twice changes nothing, so this gives both the unit at a place and the place of a unit.
        self.backward_order = [unit for chain in workload.chains for unit in reversed(chain)]
        self.chain_end = {unit: chain.stop for chain in workload.chains for unit in chain}
        # Of each stage: how far it is, what it holds, and when the messages that it was sent arrive.
        self.forwards, self.backwards = [0] * count, [0] * count
        self.kept, self.has_recomputed = [0.0] * count, [False] * count
        self.inputs: list[deque[float]] = [deque() for _ in range(count)]
        self.gradients: list[deque[float]] = [deque() for _ in range(count)]
        self.losses: list[tuple[int, int]] = []  # a heap of those that can run, in backward's order
        # Of each rank.
        self.free, self.used, self.peaks = [0.0] * len(ranks), [0.0] * len(ranks), [0.0] * len(ranks)
        self.queued: list[deque[tuple[int, int]]] = [deque() for _ in ranks]
        self.channels: dict[int, float] = defaultdict(float)  # when each is free, by its two ranks' bits
        self.alarms = [(0.0, rank) for rank in ranks]
        self.actions: list[Action] = []

    def run(self) -> Timeline:
        while self.alarms:
            now, rank = heapq.heappop(self.alarms)
            if now >= self.free[rank] and (chosen := self._choose(rank, now)):
                self._start(chosen, rank, now)
        assert self.backwards[0] == self.units and not any(self.queued)
        return Timeline(self.actions, self.peaks)

    def _shares(self, rank: int) -> Iterator[tuple[int, float]]:
        """Spare memory goes to the stages by how long they wait for a gradient to come back."""
        spare = self.budgets[rank] - self.workload.least_memory(rank)
        if spare < 0:
            raise ValueError(f"The budget of rank {rank} is {-spare:,.0f} bytes short of one chain.")
        chains = {stage: self.workload.chain_bytes(stage) for stage in self.stages[rank]}
        claims = {stage: size * (self.last - stage + 1) for stage, size in chains.items()}
        for stage, claim in claims.items():
            yield stage, chains[stage] + (spare * claim / sum(claims.values()) if claim else 0.0)

    def _choose(self, rank: int, now: float) -> _Option | None:
        room, best, soonest = self.budgets[rank] * _ROUNDING - self.used[rank], None, math.inf
        for option in self._options(rank):
            if option is None:
                continue
            urgency, _, _, _, ready, _, growth = option
            if growth > room:
                continue
            if ready > now:
                soonest = min(soonest, ready)
            elif best is None or urgency > best[0]:
                best = option
        if best is None:
            return None
        urgency, _, _, _, _, seconds, _ = best
        return best if urgency > _EARLY_LOSS or soonest - now > self.patience * seconds else None

    def _options(self, rank: int) -> list[_Option | None]:
        """What the rank can do now, or when a message arrives that is on its way."""
        options: list[_Option | None] = []
        for stage in self.stages[rank]:
            if stage == 0 or self.inputs[stage]:
                options.append(self._forward(stage))
            if self.backwards[stage] < self.forwards[stage]:
                options.append(self._backward(stage))
        if self.losses and rank == self.workload.ranks[-1]:
            place, unit = self.losses[0]
            urgency = _urgency(place, self.last) if place == self.backwards[-1] else _EARLY_LOSS
            options.append((urgency, Kind.LOSS, unit, self.last, 0.0, self.workload.loss[unit], 0.0))
        if self.queued[rank]:
            unit, stage = self.queued[rank][0]
            work = self.work[unit][stage]
            options.append((_WEIGHTS, Kind.WEIGHTS, unit, stage, 0.0, work.weights, -work.factors))
        return options

    def _forward(self, stage: int) -> _Option | None:
        unit = self.forwards[stage]
        if unit == self.units:
            return None
        work = self.work[unit][stage]
        if self.kept[stage] + work.kept > self.shares[stage] * _ROUNDING:
            return None
        if stage < self.last and len(self.inputs[stage + 1]) >= INBOX:
            return None
        ready = self.inputs[stage][0] if stage else 0.0
        return _urgency(unit, stage), Kind.FORWARD, unit, stage, ready, work.forward, work.kept

    def _backward(self, stage: int) -> _Option | None:
        place = self.backwards[stage]
        if self.forwards[stage] < self.chain_end[unit := self.backward_order[place]]:
            return None
        if stage == self.last:
            ready = None if self.losses and self.losses[0][0] == place else 0.0
        else:
            ready = self.gradients[stage][0] if self.gradients[stage] else None
        work = self.work[unit][stage]
        if work.recompute and not self.has_recomputed[stage]:
            urgency = _EARLY_RECOMPUTE if ready is None else _urgency(place, 2 * self.last - stage)
            return urgency, Kind.RECOMPUTE, unit, stage, 0.0, work.recompute, work.recomputed
        if ready is None or (stage > 0 and len(self.gradients[stage - 1]) >= INBOX):
            return None
        growth = work.factors - work.kept - work.recomputed
        return (
            _urgency(place, 2 * self.last - stage),
            Kind.BACKWARD,
            unit,
            stage,
            ready,
            work.backward,
            growth,
        )

    def _start(self, option: _Option, rank: int, now: float) -> None:
        _, kind, unit, stage, _, seconds, growth = option
        action, work = Action(kind, unit, stage, now, now + seconds), self.work[unit][stage]
        self.actions.append(action)
        self.free[rank] = action.end
        self.used[rank] += growth
        self.peaks[rank] = max(self.peaks[rank], self.used[rank])
        heapq.heappush(self.alarms, (action.end, rank))
        match kind:
            case Kind.FORWARD:
                self.forwards[stage] += 1
                self.kept[stage] += work.kept
                self._pass_on(action, self.inputs, stage - 1)
                if stage == self.last:
                    heapq.heappush(self.losses, (self.backward_order[unit], unit))
            case Kind.LOSS:
                heapq.heappop(self.losses)
            case Kind.RECOMPUTE:
                self.has_recomputed[stage] = True
            case Kind.BACKWARD:
                self.backwards[stage] += 1
                self.kept[stage] -= work.kept
                self.has_recomputed[stage] = False
                self._pass_on(action, self.gradients, stage + 1)
                if work.weights:
                    self.queued[rank].append((unit, stage))
            case Kind.WEIGHTS:
                self.queued[rank].popleft()

    def _pass_on(self, action: Action, inboxes: list[deque[float]], source: int) -> None:
        """Take the action's message from `source` out of its inbox, and put its result into the next."""
        ranks = self.workload.ranks
        if 0 <= source <= self.last:
            if len(inboxes[action.stage]) == INBOX:
                heapq.heappush(self.alarms, (action.start, ranks[source]))
            inboxes[action.stage].popleft()
        if (destination := action.destination(len(ranks))) is None:
            return
        arrival, receiver = action.end, ranks[destination]
        if receiver != ranks[action.stage]:
            # The receive is posted when the receiver's present action ends, and a pair takes one at a time.
            pair = 1 << ranks[action.stage] | 1 << receiver
            wire = self.workload.wire_into(action.unit, max(action.stage, destination))
            arrival = max(arrival, self.free[receiver], self.channels[pair]) + wire
            self.channels[pair] = arrival
        inboxes[destination].append(arrival)
        heapq.heappush(self.alarms, (arrival, receiver))
