"""What replicas add to a step: the traffic that their passes do not hide, and the update."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from stretto.comm.buckets import bucket_size
from stretto.planning.facts import ModelFacts
from stretto.planning.rates import Rates
from stretto.planning.traffic import collective

if TYPE_CHECKING:
    from stretto.planning.plan import Plan

GRADIENT = 4  # bytes, on the wire too
# With offload. Neither is measured: parameters a second on a rank's share of the CPUs, and bytes over PCIe.
HOST_UPDATE, HOST_LINK = 2e8, 12e9


class Replicas:
    """For one rank, which holds these `parts` of the model. Times are given for each of them, in order."""

    def __init__(
        self, model: ModelFacts, plan: "Plan", seq_len: int, rates: Rates, parts: Sequence[int]
    ) -> None:
        self.plan, self.rates = plan, rates
        self.route = collective(plan.hardware, rates, plan.replicas, plan.tp, ring=plan.zero == 0)
        self.trained = np.array([model.parts[part].local_trained for part in parts], dtype=float)
        self.frozen = np.array([model.parts[part].local_frozen for part in parts], dtype=float)
        self.reduced = self.trained.copy()
        if plan.sparse_embedding and 0 in parts:  # at most one row for each token of the step
            tokens = plan.replicas * plan.micro_batches * plan.micro_batch * seq_len
            self.reduced[0] *= min(tokens / model.blueprint.architecture.vocab_size, 1)
        # On a CPU, DeepSpeed waits for each collective where it starts it.
        self.blocks = plan.deepspeed and plan.hardware.device == "cpu"

    def update(self) -> float:
        plan, rates = self.plan, self.rates
        own = float(self.trained.sum()) / (plan.replicas if plan.zero else 1)
        seconds = own / rates.update
        if plan.offload and plan.hardware.device == "cuda":
            seconds = own / HOST_UPDATE + own * (GRADIENT + plan.dtype.itemsize) / HOST_LINK
        # All ranks sum the norm, the loss and the peak of memory, up a tree and down again.
        link = rates.network if plan.hardware.nodes > 1 else rates.bus
        return seconds + 3 * 2 * math.log2(plan.hardware.ranks) * link.latency

    def least_wait(self, beside: float) -> float:
        """A floor on a step's waits, if the sum of the gradients has at most so many seconds `beside` it."""
        plan, once = self.plan, self.route.seconds(float(self.reduced.sum()), 0)
        gathering = (
            plan.dtype.itemsize * once / plan.stages if plan.zero else 0.0
        )  # the first stage's weights
        return gathering + max(GRADIENT * once * (1 if plan.zero else 2) - beside, 0.0)

    def after_backward(self, ready: np.ndarray, end: float) -> float:
        """The wait for the sums of gradients that are `ready` at these times, in a pass with this `end`."""
        plan, sizes = self.plan, GRADIENT * self.reduced
        # An all-reduce is two collectives, and so is Gloo's own reduce-scatter.
        sizes *= 2 if plan.zero == 0 or (plan.zero == 3 and self.blocks) else 1
        if plan.zero == 3:  # backward gathers the weights again
            sizes += plan.dtype.itemsize * (self.trained + self.frozen)
        hidden = plan.reduction_overlap and not self.blocks
        return self._wait(
            sizes[::-1], end - np.maximum.accumulate(ready[::-1]), bool(hidden), last_first=True
        )

    def in_forward(self, needed: np.ndarray) -> float:
        """The wait for weights that are `needed` so long after a pass would start."""
        plan = self.plan
        if plan.zero == 0:
            return 0.0
        sizes = plan.dtype.itemsize * (self.trained + self.frozen * (plan.zero == 3))
        hidden = plan.gather_overlap or (plan.zero == 3 and not self.blocks)
        return self._wait(sizes, needed, bool(hidden), last_first=False)

    def _wait(self, sizes: np.ndarray, slack: np.ndarray, hidden: bool, last_first: bool) -> float:
        """Buckets of these bytes travel in turn. `slack` is how much of the pass can run beside each part's.

        In backward that is what follows the part, and a bucket holds up those after it. In forward it is what
        comes before the part, and a bucket waits for those before it.
        """
        total = float(sizes.sum())
        if self.plan.replicas == 1 or not total:
            return 0.0
        count = math.ceil(self.trained.sum() / bucket_size(self.trained.sum())) or 1
        if not hidden:
            return self.route.seconds(total, count)
        each, places = self.route.seconds(total / count), np.arange(count)
        # A bucket leaves when its last value is ready, and is needed with its first.
        edges = (places + (0.999 if last_first else 0.001)) * total / count
        beside = slack[np.searchsorted(np.cumsum(sizes), edges)]
        queue = each * (count - places if last_first else places + 1)
        # The processor's own share of the work delays the pass, and so is never hidden.
        busy = 0.0 if self.rates.runs_ahead else total * self.route.busy
        return max(float((queue - beside).max()), busy)
