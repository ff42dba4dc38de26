"""Rough floors on a pipeline's time and memory, which hold wherever its stages are cut."""

import numpy as np

from stretto.overlap.pipeline.actions import QUEUEING
from stretto.planning.replicas import Replicas
from stretto.planning.traffic import nodes_of_stages
from stretto.planning.workload import Costs

SPARE = 0.75  # the share of a device's free memory that may buy speed; the estimate is not exact


def least_bytes(costs: Costs) -> float:
    """On the fullest rank."""
    return _fullest(costs.least_bytes_by_part, costs.plan.pp)


class Sketch:
    """Arrays have one entry for each unit of a micro-batch."""

    def __init__(self, costs: Costs) -> None:
        self.costs, plan, pp = costs, costs.plan, costs.plan.pp
        stages, (ahead, behind), (near, far) = pp * plan.stages, costs.borders, costs.wires()
        forward, _, backward, weights = (each[:, :-1].sum(1) for each in costs.durations)
        forward, backward = forward + stages * ahead, backward + stages * behind
        crossings = len(set(nodes_of_stages(plan))) - 1
        lap = crossings * far + (pp - 1 - crossings) * near  # from the first rank to the last
        trips = forward + backward + 2 * plan.stages * lap + sum(each[:, -1] for each in costs.durations)

        # Of the busiest rank or link, for each micro-batch.
        on_rank = _fullest(costs.seconds_by_part, pp) + plan.stages * (ahead + behind).sum()
        self.work = float(max(on_rank, 2 * plan.stages * (far if crossings else near).sum() * (pp > 1)))
        # The last rank waits for the first unit. If nothing is queued, also for the last gradient.
        self.idle = float((forward[0] + (0 if weights.any() else backward[0])) * (pp - 1) / stages + lap[0])
        # A chain turns round only when its last unit has reached the head.
        chain = list(costs.units.chains[0])
        self.chain = float(trips[chain].min() + np.sort((forward + backward)[chain])[1:].sum() / pp)
        self.starved = self._starved(trips)

    @property
    def is_cramped(self) -> bool:
        """Whether more memory would make it faster."""
        count = self.costs.plan.micro_batches
        return (count - 1) * self.starved > max(count * self.work + self.idle, self.chain)

    def seconds(self, micro_batches: int) -> float:
        """Of the passes in one schedule."""
        return max(micro_batches * self.work + self.idle, self.chain, (micro_batches - 1) * self.starved)

    def beside_passes(self) -> float:
        """What replicas and the update add to a step."""
        costs, plan = self.costs, self.costs.plan
        replicas = Replicas(costs.model, plan, costs.seq_len, costs.rates, range(len(costs.model.parts)))
        # These are all ranks' seconds together. In the end, each has a few micro-batches to run backward.
        backward = float(costs.durations.backward.sum() + costs.durations.weights.sum())
        return (
            replicas.least_wait(min(plan.micro_batches, plan.pp) * backward) + replicas.update()
        ) / plan.pp

    def _starved(self, trips: np.ndarray) -> float:
        """The seconds for each micro-batch, if a unit starts only when an earlier one has freed its room."""
        costs, plan = self.costs, self.costs.plan
        if plan.recompute == "slice":  # what is in flight is small
            return 0.0
        for_token = float(costs.activations.sum()) / plan.pp
        free = plan.hardware.usable - float(costs.least_bytes_by_part.sum()) / plan.pp
        budget = costs.units.longest_chain * for_token + SPARE * max(free, 0)
        # A rank's stages hold a unit for half of its trip on average.
        return float(costs.units.tokens @ trips) / 2 * QUEUEING * for_token / budget


def _fullest(loads: np.ndarray, ranks: int) -> float:
    """A floor on the largest sum, if whole `loads` are dealt out. Of the largest n, a rank gets n / ranks."""
    sums, counts = np.cumsum(np.append(0, np.sort(loads)[::-1])), np.arange(1, len(loads) + 1)
    forced = sums[counts] - sums[counts - np.ceil(counts / ranks).astype(int)]
    return float(max(sums[-1] / ranks, forced.max()))
