"""When to run queued weight gradients, so that every exchange has about the same compute to hide behind.

A turn is one step on one slice, and one exchange travels during each. All exchanges take equally long, but
turns do not: attention is shorter than the feed-forward, and a forward pass has a third of the compute for
half of the exchanges. Weight gradients fill the short turns up, those of the next forward pass too.

The amounts follow from shapes alone. So a CUDA graph can hold them, and all ranks launch in one order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from stretto.overlap.gradients import WeightGradients

# Weight gradients are carried from one micro-batch to the next within a chain, which is one CUDA graph.
# This many bring a step within 2% of an endless chain's, and longer ones only take longer to capture.
CHAIN = 8


class Turn(NamedTuple):
    """Multiply-adds over all ranks."""

    forward: float
    backward: float  # without the weights' gradients
    weight_gradients: float

    def halved(self) -> "Turn":
        """For a step in two halves, of which only one runs beside an exchange."""
        return self._replace(forward=self.forward / 2, backward=self.backward / 2)


def fill_up(loads: Sequence[float], extra: float) -> list[float]:
    """Share out `extra` so that it raises the lowest `loads` to one level."""
    level, total = math.inf, extra
    for count, load in enumerate(sorted(loads), 1):
        if load >= level:
            break
        total += load
        level = total / count
    return [max(level - load, 0.0) for load in loads]


def paces(
    turns: Sequence[Turn], slices: int, backlog: float, carry: bool, from_partial: bool, to_head: bool
) -> tuple[list[float], list[float]]:
    """How much of the queue runs after each turn, forward and backward. Each list has one more at its start.

    That is for the first exchange of a pass, which has no turn beside it. But if the pass starts from an
    ordinary tensor, nothing travels then; and if it ends with one, no head hides the last exchange.
    """
    forward, backward, new = (sum(column) for column in zip(*turns, strict=True))
    # Carried factors take the place of activations that backward has freed. Up to half of them
    # are no larger than those, so the peak of memory stays where it was.
    carried = min(max((backward + new - forward) / 2, 0), new / 2) if carry else 0
    first, last = (0 if idle else math.inf for idle in (from_partial, not to_head))
    *in_forward, at_end = fill_up([first, *(turn.forward for turn in turns), last], backlog)
    in_forward[-1] += at_end
    # Backward's last exchange gets one step's worth at most. LoRA's tasks are cheap enough to all fit
    # there, but would keep every layer's activations until then.
    loads, due = [turn.backward for turn in turns], new - carried
    tail = min(fill_up([0, *loads], due)[0], slices * max(turn.weight_gradients for turn in turns))
    return in_forward, [tail, *fill_up(loads, due - tail)]


class Balance:
    """Paces the queue through the `turns` of one pass, which are in forward order."""

    def __init__(
        self, queue: WeightGradients, turns: Sequence[Turn], slices: int, from_partial: bool, to_head: bool
    ) -> None:
        self.forward, self.backward = paces(turns, slices, queue.backlog, queue.carry, from_partial, to_head)
        self.queue, self.slices, self.exchanges = queue, slices, 0

    def started(self, handle: Tensor) -> None:
        """Call it after each exchange's start. The first bring the slices in, and the rest end a turn."""
        self.exchanges += 1
        place = self.exchanges - self.slices  # in the lists, of the turn that has just ended
        if place >= 0:
            self.queue.work(self.forward[place])
        # In backward the following turn comes just before the wait for this exchange, and so does the hook.
        if handle.requires_grad and 0 <= place + 1 < len(self.backward):
            queue, amount = self.queue, self.backward[place + 1]
            handle.register_hook(lambda _: queue.work(amount))
