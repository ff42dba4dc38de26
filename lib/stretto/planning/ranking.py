"""Ranks the layouts that fit, and works out as few of them as it can.

They wait in one queue, each under a floor on its step's time. The lowest is taken further, which splits it
into several, raises its floor or ends in a prediction. The effort is counted and never timed, so that equal
arguments give an equal result.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from stretto.planning.candidate import Candidate
from stretto.planning.durations import FP8_SPEEDUP
from stretto.planning.layout import Layout
from stretto.planning.pipeline import micro_batches_in_a_round
from stretto.planning.rates import Rates
from stretto.planning.sketch import Sketch, least_bytes
from stretto.planning.space import Space
from stretto.planning.step_time import least_without_stages
from stretto.planning.workload import Costs

TIE = 1.01  # predictions this close count as equal
RUNNERS_UP = 3
# In simulated units times stages. Past the first, only meshes without a prediction go on, and past the second
# none does.
EFFORT, MOST_EFFORT = 25_000, 40_000
CUTTING = 15_000  # the same for cutting stages
UNEVEN = 0.1  # about what uneven stages add to a step, if there are as many as parts


def rank(space: Space, rates: Rates) -> list[Candidate]:
    """The simplest of the fastest, and then the fastest of some other meshes. Empty if it finds none."""
    found = _Queue(space, rates).run()
    by_mesh = [sorted(each, key=_seconds) for each in found.values()]
    if not by_mesh:
        return []
    limit = TIE * min(_seconds(each[0]) for each in by_mesh)
    ties = (candidate for each in by_mesh for candidate in each if _seconds(candidate) <= limit)
    best = min(ties, key=Candidate.complexity)
    others = sorted((each[0] for each in by_mesh if best not in each), key=_seconds)
    return [best, *others[:RUNNERS_UP]]


def _seconds(candidate: Candidate) -> float:
    return candidate.option.time.seconds


class _Queue:
    def __init__(self, space: Space, rates: Rates) -> None:
        self.space, self.rates, self.room = space, rates, space.hardware.usable
        self.heap: list[tuple[float, int, float, tuple[int, int], Callable[[], None]]] = []
        self.order, self.effort, self.cutting, self.has_fit = itertools.count(), 0.0, 0.0, False
        self.found: dict[tuple[int, int], list[Candidate]] = defaultdict(list)  # by tp and pp
        self.fastest: dict[tuple[int, int], float] = {}

    def run(self) -> dict[tuple[int, int], list[Candidate]]:
        for tp, pp in self.space.meshes:
            self._push(self._floor_of_mesh(tp, pp), (tp, pp), partial(self._open, tp, pp))
        while self.heap and self.effort < MOST_EFFORT and (self.has_fit or self.cutting < 3 * CUTTING):
            _, _, floor, mesh, go_on = heapq.heappop(self.heap)
            if self._may_matter(floor, mesh):
                go_on()
        return self.found

    def _push(self, floor: float, mesh: tuple[int, int], go_on: Callable[[], None], stages: int = 0) -> None:
        """`stages` that are yet to be cut will be uneven, the more so the fewer parts each has."""
        guess = floor * (1 + UNEVEN * stages / len(self.space.narrowest.parts))
        heapq.heappush(self.heap, (guess, next(self.order), floor, mesh, go_on))

    def _may_matter(self, floor: float, mesh: tuple[int, int]) -> bool:
        times = sorted(self.fastest.values()) + [math.inf] * (RUNNERS_UP + 1)
        if mesh in self.fastest and self.effort > EFFORT:
            return False
        to_beat = min(times[RUNNERS_UP], self.fastest.get(mesh, math.inf) / TIE)
        return floor <= max(TIE * times[0], to_beat)

    def _floor_of_mesh(self, tp: int, pp: int) -> float:
        """By its matmuls or its exchanges alone, and before the model is built for it."""
        space, rates = self.space, self.rates
        steps = len(space.narrowest.parts) - 2
        rows = math.ceil(space.config.train.global_batch * tp * pp / space.hardware.ranks)
        multiplies = sum(2 * each.matmuls + each.trained for each in space.narrowest.in_steps) / tp
        peak = max(rates.matmul) * max(rates.narrowed) * FP8_SPEEDUP
        # Four collectives a step, of at least a byte for each value.
        sent = 4 * steps * space.blueprint.architecture.hidden_size * (1 - 1 / tp)
        return rows * space.seq_len / pp * max(multiplies / peak, sent / rates.bus.rate)

    def _open(self, tp: int, pp: int) -> None:
        space, recomputations = self.space, self.space.recomputations(tp, pp)
        if pp > 1 or recomputations == ["slice"]:
            self._open_staged(tp, pp, recomputations)
            return
        in_steps = [each for each in recomputations if each != "slice"]
        for place, zero in enumerate(space.zeros(tp, pp, in_steps[0])):
            has_any, is_roomy = self._open_unstaged(space.simplest(tp, pp, zero=zero), in_steps)
            # One rank recomputes slices with their exchanges, and so only where nothing else fits.
            if not (place or has_any) and "slice" in recomputations:
                self._open_staged(tp, pp, ["slice"])
            if is_roomy and (zero == 0 or space.config.parallel.overlap_gather):
                return  # further stages only save memory

    def _open_unstaged(self, largest: Layout, recomputations: list[str]) -> tuple[bool, bool]:
        """Each size with the least recomputation that fits. Returns whether any fits, and whether all do."""
        space, has_any, is_roomy = self.space, False, True
        for size in space.sizes(largest, self.rates):
            variants, is_plain = space.variants(size), False
            for layout in variants:
                tried = (
                    Candidate(space, layout._replace(recompute=each), self.rates) for each in recomputations
                )
                candidate = next((each for each in tried if each.fits), None)
                is_plain = candidate is not None and candidate.layout.recompute == recomputations[0]
                has_any, is_roomy = has_any or candidate is not None, is_roomy and is_plain
                if candidate:
                    self.has_fit = True
                    floor = least_without_stages(candidate.model, candidate.plan, space.seq_len, self.rates)
                    self._push(floor, (layout.tp, layout.pp), partial(self._predict, candidate))
            # Fewer rows can pay only where slices are chosen to hide exchanges.
            if is_plain and len(variants) == 1:
                break
        return has_any, is_roomy

    def _open_staged(self, tp: int, pp: int, recomputations: list[str]) -> None:
        space = self.space
        for zero in space.zeros(tp, pp, recomputations[0]):
            ladders: dict[tuple[int, int], list[Layout]] = defaultdict(list)  # by rows and slices
            for recompute in recomputations:
                for size in space.sizes(space.simplest(tp, pp, zero=zero, recompute=recompute), self.rates):
                    ladders[size.micro_batch, size.slices].append(size)
            for ladder in ladders.values():
                self._sketch(ladder, [each.stages for each in space.variants(ladder[0])])
                # A given number of slices is meant for the given rows, if those fit.
                if space.config.parallel.slices != "auto" and Candidate(space, ladder[0], self.rates).fits:
                    break

    def _sketch(self, ladder: list[Layout], counts: list[int]) -> None:
        """With these `counts` of stages. Each layout recomputes more, in case the last lacks room."""
        if not (ladder and counts):
            return
        space, (layout, *others) = self.space, ladder
        costs, cramped = Costs(space.model(layout.tp), space.plan(layout), space.seq_len, self.rates), []
        if least_bytes(costs) > self.room:
            self._sketch(others, counts)
            return
        for count in counts:
            sketch = Sketch(costs.with_stages(count))
            in_round, beside = micro_batches_in_a_round(sketch.costs), sketch.beside_passes()
            floor = sketch.seconds(in_round) * costs.plan.micro_batches / in_round + beside
            go_on = partial(self._cut, sketch.costs, beside, [] if sketch.is_cramped else others)
            self._push(floor, (layout.tp, layout.pp), go_on, layout.pp * count)
            cramped += [count] * sketch.is_cramped
        self._sketch(others, cramped)

    def _cut(self, costs: Costs, beside: float, ladder: list[Layout]) -> None:
        layout = costs.plan.layout
        if self.cutting > CUTTING and self.has_fit:
            return
        candidate = Candidate(self.space, layout, self.rates, costs)
        assert candidate.staging
        self.cutting += candidate.staging.effort
        if candidate.fits:
            self.has_fit, floor = True, candidate.staging.least_seconds() + beside
            self._push(floor, (layout.tp, layout.pp), partial(self._predict, candidate))
        if candidate.staging.is_cramped:
            self._sketch(ladder, [layout.stages])

    def _predict(self, candidate: Candidate) -> None:
        layout, staging = candidate.layout, candidate.staging
        mesh, before = (layout.tp, layout.pp), staging.effort if staging else 0
        self.fastest[mesh] = min(self.fastest.get(mesh, math.inf), _seconds(candidate))
        self.found[mesh].append(candidate)
        self.effort += staging.effort - before if staging else len(candidate.model.parts) * layout.slices / 8
