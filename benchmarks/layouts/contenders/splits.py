"""Where to cut the model for one of torch's pipeline schedules: a search over simulated steps.

The model is a list of units: the embedding, every sublayer, and the head. Stage `i` holds those from
`cuts[i]` to `cuts[i + 1]`.
"""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.layouts.cases import Case
from stretto.nn.costs import ATTENTION_BACKWARD

TRIALS = 4000


class Action(NamedTuple):
    kind: str  # F forward, I input gradient, W weight gradient, B both gradients
    stage: int
    row: int


class Cost(NamedTuple):
    """FLOPs for one row."""

    forward: float
    input_gradient: float
    weight_gradient: float


def unit_costs(case: Case, fused_head: bool, recompute: bool) -> list[Cost]:
    matmuls, mixing = case.matmul_flops(), case.attention_flops()
    a, f, h = matmuls["attention"], matmuls["feed_forward"], matmuls["head"]
    attention = Cost(a + mixing, a + ATTENTION_BACKWARD * mixing + recompute * (a + mixing), a)
    feed_forward = Cost(f, f + recompute * f, f)
    head = Cost(3 * h, 0, 0) if fused_head else Cost(h, h, h)
    return [Cost(0, 0, 0), *[attention, feed_forward] * case.config.layers, head]


class Simulation:
    """`orders` has each rank's actions. A transfer between ranks lasts as long as `transfer` FLOPs."""

    def __init__(self, orders: Sequence[Sequence[Action]], costs: Sequence[Cost], transfer: float) -> None:
        self.costs, self.ranks = costs, len(orders)
        owner = {action.stage: rank for rank, order in enumerate(orders) for action in order}
        self.stages = len(owner)
        # In an order that can run: the rank, the action, the place of what it waits for, and the delay.
        self.steps: list[tuple[int, Action, int, float]] = []
        places, queues = {None: -1}, [list(reversed(order)) for order in orders]
        while any(queues):
            before = len(self.steps)
            for rank, queue in enumerate(queues):
                while queue and (source := self._source(queue[-1])) in places:
                    action = queue.pop()
                    places[action._replace(kind=action.kind.replace("B", "I"))] = len(self.steps)
                    delay = transfer if source and owner[source.stage] != rank else 0
                    self.steps.append((rank, action, places[source], delay))
            assert len(self.steps) > before, "the schedule deadlocks"

    def _source(self, action: Action) -> Action | None:
        if action.kind == "F" and action.stage > 0:
            return action._replace(stage=action.stage - 1)
        if action.kind in "IB" and action.stage < self.stages - 1:
            return Action("I", action.stage + 1, action.row)
        return None

    def length(self, cuts: Sequence[int]) -> float:
        """Of a step, in FLOPs."""
        durations = []
        for start, stop in itertools.pairwise(cuts):
            forward, inputs, weights = map(sum, zip(*self.costs[start:stop], strict=True))
            if start == 0:  # torch does all of the first stage's backward as its weight gradient
                inputs, weights = 0, inputs + weights
            durations.append({"F": forward, "I": inputs, "W": weights, "B": inputs + weights})
        free, ends = [0.0] * self.ranks, [0.0] * (len(self.steps) + 1)
        for place, (rank, (kind, stage, _), source, delay) in enumerate(self.steps):
            free[rank] = ends[place] = max(free[rank], ends[source] + delay) + durations[stage][kind]
        return max(free)

    def best_cuts(self) -> list[int]:
        """Anneal from equal costs. A move shrinks one stage, and grows another by as many units."""
        units, draw = len(self.costs), random.Random(0)
        totals = list(itertools.accumulate(map(sum, self.costs), initial=0))
        cuts = [0]
        for stage in range(1, self.stages):
            room = range(cuts[-1] + 1, units - (self.stages - stage) + 1)
            cuts.append(min(room, key=lambda cut: abs(totals[cut] - totals[-1] * stage / self.stages)))
        best = now = (self.length([*cuts, units]), [*cuts, units])
        for trial in range(TRIALS if self.stages > 1 else 0):
            (first, last), shift = sorted(draw.sample(range(self.stages), 2)), draw.choice((-2, -1, 1, 2))
            cuts = [cut + shift * (first < index <= last) for index, cut in enumerate(now[1])]
            if all(a < b for a, b in itertools.pairwise(cuts)):
                length = self.length(cuts)
                if length <= now[0] * (1 + 0.01 * (1 - trial / TRIALS) * draw.expovariate(1)):
                    now = (length, cuts)
                    best = min(best, now)
        return best[1]
