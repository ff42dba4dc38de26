"""Whether a job fits at all, judged by the layouts that need the least memory, however slow they are."""

from collections.abc import Iterator

from stretto.planning.candidate import Candidate
from stretto.planning.layout import Layout
from stretto.planning.rates import Rates
from stretto.planning.sketch import least_bytes
from stretto.planning.space import Space
from stretto.planning.workload import Costs

TRIED = 4  # layouts at most, since cutting stages takes long
LIKELY = 0.8  # a pipeline whose floor is under this share of the room will probably fit


class Frugal:
    def __init__(self, space: Space, rates: Rates) -> None:
        self.space, self.rates, self.room = space, rates, space.hardware.usable
        self.floors = {layout: self._floor(layout) for layout in self._layouts()}  # in bytes

    def fitting(self) -> Candidate | None:
        def order(layout: Layout) -> tuple[float, int]:
            """The likely ones first, and of those the quickest to work out."""
            return max(self.floors[layout] * layout.is_staged, LIKELY * self.room), layout.pp * layout.stages

        hopeful = sorted((layout for layout, floor in self.floors.items() if floor <= self.room), key=order)
        tried = (Candidate(self.space, layout, self.rates) for layout in hopeful[:TRIED])
        return next((candidate for candidate in tried if candidate.fits), None)

    def nearest(self) -> Candidate:
        """The plainest of those that come within a tenth of the lowest floor."""
        limit = 1.1 * min(self.floors.values())
        close = (layout for layout, floor in self.floors.items() if floor <= limit)
        return Candidate(self.space, min(close, key=lambda layout: layout.pp * layout.stages), self.rates)

    def _floor(self, layout: Layout) -> float:
        space = self.space
        if not layout.is_staged:
            return Candidate(space, layout, self.rates).memory
        return least_bytes(Costs(space.model(layout.tp), space.plan(layout), space.seq_len, self.rates))

    def _layouts(self) -> Iterator[Layout]:
        """Of each mesh, with stages and without."""
        space = self.space
        for tp, pp in space.meshes:
            for recompute in space.recomputations(tp, pp)[-2 if pp == 1 else -1 :]:
                zero = max(space.zeros(tp, pp, recompute))
                *_, smallest = space.sizes(space.simplest(tp, pp, recompute=recompute, zero=zero), self.rates)
                yield from space.variants(smallest)[:2]
