"""What a pipeline does in one step, as one list of actions that all ranks share.

An action works on one unit in one stage. A unit is a slice or, under tensor parallelism, two slices that hide
each other's exchanges. Units that continue one row form a chain: forward runs along it, because each attends
to the keys and values of those before it, and backward runs against it.

Every rank walks the whole list. It runs its own actions and sends their results, and posts a receive when it
passes an action whose result is for it. So both ends of every transfer stand at the same place in one order.
That needs no tags, and cannot deadlock even if each transfer blocks both ranks.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

QUEUEING = 1.5  # how many times longer a unit is under way in a busy pipeline than in an empty one


class Kind(Enum):
    FORWARD = "F"
    LOSS = "L"  # the head, forward and backward, on the last stage's rank
    RECOMPUTE = "R"  # forward again, where the first pass kept only its input, keys and values
    BACKWARD = "B"  # the gradient of the stage's input
    WEIGHTS = "W"  # the gradients of its weights, which nothing but the update waits for


class Action(NamedTuple):
    kind: Kind
    unit: int
    stage: int
    start: float = 0.0  # predicted, in seconds from the start of the step
    end: float = 0.0

    def destination(self, stages: int) -> int | None:
        """The stage that its result goes to, if that is another."""
        following = self.stage + (self.kind is Kind.FORWARD) - (self.kind is Kind.BACKWARD)
        return following if following != self.stage and 0 <= following < stages else None


class Work(NamedTuple):
    """One unit in one stage: the seconds that each action takes, and the bytes that it leaves."""

    forward: float
    backward: float
    kept: float  # from forward to backward
    weights: float = 0.0  # 0 if backward makes the weights' gradients itself
    factors: float = 0.0  # from backward until the weights' gradients are made
    recompute: float = 0.0  # 0 if forward keeps all that backward needs
    recomputed: float = 0.0  # from then to backward


@dataclass(frozen=True)
class Workload:
    """One step of one replica."""

    ranks: Sequence[int]  # of each stage
    chains: Sequence[range]  # all units, in order
    work: Sequence[Sequence[Work]]  # by unit, then by stage
    loss: Sequence[float]  # seconds, by unit
    wire: Sequence[float]  # seconds that a unit's residual stream takes from one rank to another
    far_wire: Sequence[float] = ()  # the same from one node to another
    nodes: Sequence[int] = ()  # of each rank, if they are not all on one
    widths: Sequence[float] = ()  # of each stage's input, as a multiple of the residual stream's

    def wire_into(self, unit: int, stage: int) -> float:
        """The seconds in which a unit gets here from the stage before, or its gradient gets back."""
        source, destination = self.ranks[stage - 1], self.ranks[stage]
        if source == destination:
            return 0.0
        is_far = self.nodes and self.nodes[source] != self.nodes[destination]
        return (self.far_wire if is_far else self.wire)[unit] * (self.widths[stage] if self.widths else 1)

    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage, owner in enumerate(self.ranks) if owner == rank]

    def chain_bytes(self, stage: int) -> float:
        """What a stage must keep before it can run the first backward of its largest chain."""
        return max(sum(self.work[unit][stage].kept for unit in chain) for chain in self.chains)

    def least_memory(self, rank: int) -> float:
        """The smallest budget that has a schedule: a chain in each stage, and room for its backward."""
        stages = self.stages_of(rank)
        recomputed = sum(max(unit[stage].recomputed for unit in self.work) for stage in stages)
        works = (unit[stage] for unit in self.work for stage in stages)
        growth = max((work.factors - work.kept - work.recomputed for work in works), default=0.0)
        return sum(map(self.chain_bytes, stages)) + recomputed + max(growth, 0.0)

    def least_seconds(self, budgets: Sequence[float], repeats: int) -> float:
        """A rough floor on the time that so many `repeats` of the workload take.

        Each rank must wait for its first unit, and do its work. And each unit takes up some of a rank's
        budget for as long as it is in that stage and the later ones, forward and backward.
        """
        work, occupied = [0.0] * len(budgets), [0.0] * len(budgets)
        for index, (unit, loss) in enumerate(zip(self.work, self.loss, strict=True)):
            work[self.ranks[-1]] += loss
            under_way = loss
            for stage in reversed(range(len(unit))):
                rank, own = self.ranks[stage], unit[stage]
                wire = self.wire_into(index, stage + 1) if stage + 1 < len(unit) else 0.0
                under_way += own.forward + own.backward + 2 * wire
                work[rank] += own.forward + own.recompute + own.backward + own.weights
                occupied[rank] += own.kept * under_way * QUEUEING
        firsts = (self.ranks.index(rank) for rank in range(len(budgets)))
        waits = [sum(own.forward for own in self.work[0][:first]) for first in firsts]
        return max(
            max(wait + repeats * seconds, (repeats - 1) * held / budget)
            for wait, seconds, held, budget in zip(waits, work, occupied, budgets, strict=True)
        )


def units_of(slices: int, tp: int) -> list[range]:
    """The slices of each unit of a micro-batch."""
    size = 2 if tp > 1 else 1
    return [range(first, min(first + size, slices)) for first in range(0, slices, size)]


def chains_of(continues: Sequence[bool]) -> list[range]:
    """The units of each chain, given whether each unit continues a row."""
    starts = [unit for unit, joined in enumerate(continues) if not joined]
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, len(continues)])]


def forward_only(units: int, stages: int) -> list[Action]:
    """The actions of a pass without gradients: a wavefront, in which each stage is a unit behind the last.

    Earlier stages come first in a front. So a rank posts the receive for its next unit before it works on the
    present one, which hides the transfer, and a stage never has more than those two inputs.
    """
    actions = []
    for front in range(units + stages - 1):
        for stage in range(max(0, front - units + 1), min(front + 1, stages)):
            actions.append(Action(Kind.FORWARD, front - stage, stage))
        if front >= stages - 1:
            actions.append(Action(Kind.LOSS, front - stages + 1, stages - 1))
    return actions
