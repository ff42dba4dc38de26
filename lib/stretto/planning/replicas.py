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
        self.trained, self.frozen = model.local_parameters[:, parts]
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
        return self.gathering() / self.plan.stages + max(self.reducing() - beside, 0.0)

    def delay_of_exchanges(self, seconds: float, usage: float) -> float:
        """What a pass loses to traffic of so many `seconds`, if its exchanges need this share of the link.

        Transfers that are under way together share a link evenly: over Gloo one to each other rank, and over
        NCCL one for each group.
        """
        plan = self.plan
        if self.route.is_far or not (usage and seconds):
            return 0.0
        share = 0.5 if plan.hardware.device == "cuda" else (plan.tp - 1) / (plan.tp + plan.replicas - 2)
        speed = min(share / usage, 1) if plan.slices > 1 else 1 / (1 - usage + usage / share)
        return seconds / (1 - speed * usage) * (1 - speed)

    def gathering(self) -> float:
        """The seconds for which the weights are under way once."""
        return self.route.seconds(float(self._gathered().sum()), 0)

    def reducing(self) -> float:
        """The same for a backward pass that sums the gradients."""
        return self.route.seconds(float(self._sent_in_backward().sum()), 0)

    def after_backward(self, ready: np.ndarray, end: float) -> float:
        """The wait for the sums of gradients that are `ready` at these times, in a pass with this `end`."""
        hidden = bool(self.plan.reduction_overlap) and not self.blocks
        slack = end - np.maximum.accumulate(ready[::-1])
        return self._wait(self._sent_in_backward()[::-1], slack, hidden, last_first=True)

    def in_forward(self, needed: np.ndarray) -> float:
        """The wait for weights that are `needed` so long after a pass would start."""
        hidden = bool(self.plan.gather_overlap) or (self.plan.zero == 3 and not self.blocks)
        return self._wait(self._gathered(), needed, hidden, last_first=False)

    def _gathered(self) -> np.ndarray:
        plan = self.plan
        return plan.dtype.itemsize * (self.trained * (plan.zero > 0) + self.frozen * (plan.zero == 3))

    def _sent_in_backward(self) -> np.ndarray:
        zero = self.plan.zero
        # An all-reduce is two collectives, and so is Gloo's own reduce-scatter. Stage 3 gathers again.
        times = 2 if zero == 0 or (zero == 3 and self.blocks) else 1
        return times * GRADIENT * self.reduced + (zero == 3) * self._gathered()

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
