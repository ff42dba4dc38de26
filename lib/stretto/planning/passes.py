"""How long a replica's passes take without a pipeline, by playing the schedule of its exchanges through."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stretto.overlap.balance import CHAIN, Turn, paces
from stretto.planning.durations import Durations, exchange_seconds, horizon_of
from stretto.planning.facts import ModelFacts
from stretto.planning.rates import Rates
from stretto.planning.unit_sizes import UnitSizes

if TYPE_CHECKING:
    from stretto.planning.plan import Plan


class PassTimes(NamedTuple):
    """Seconds of one micro-batch."""

    forward: float  # with the head, which makes its gradients at once
    backward: float
    backlog: float = 0.0  # multiply-adds of weight gradients that it leaves to the next

    @property
    def seconds(self) -> float:
        return self.forward + self.backward


class Passes:
    """Arrays are by slice, and then by part of the model."""

    def __init__(self, model: ModelFacts, plan: "Plan", seq_len: int, rates: Rates) -> None:
        self.plan, horizon = plan, horizon_of(model, plan, seq_len, rates)
        slices = UnitSizes.of(plan.micro_batch, plan.slices, 1, seq_len, horizon)
        queues = bool(plan.deferred_gradients and plan.exchange_overlap)
        self.durations = durations = Durations.of(model, plan, slices, rates, queues)
        self.wire: list[float] = exchange_seconds(model, plan, slices, rates).tolist()
        reaches = slices.earlier + np.minimum(slices.earlier + slices.tokens, seq_len)
        self.sizes = list(zip(slices.tokens.tolist(), reaches.tolist(), strict=True))
        self.steps = [part.arithmetic for part in model.parts[1:-1]]
        queued = queues * sum(steps.trained for steps in model.in_steps) * plan.micro_batch * seq_len
        # The queue is paced in multiply-adds. These are the seconds of one.
        self.pace = durations.weights[:, 1:-1].sum() / queued if queued else 0.0

    @cached_property
    def turns(self) -> list[Turn]:
        return [step.turn(*size, self.plan.recompute) for step in self.steps for size in self.sizes]

    @property
    def compute(self) -> float:
        """Of a step, if no rank ever waited."""
        return self.plan.micro_batches * float(self.durations.total.sum())

    @property
    def on_link(self) -> float:
        """How long the exchanges of one forward or one backward pass keep the link busy."""
        return sum(self.wire) * (self.durations.forward.shape[1] - 1)

    def step(self) -> tuple[float, PassTimes, PassTimes]:
        """The seconds of all micro-batches, and the times of the first and of the last."""
        count, alone = self.plan.micro_batches, self._play(0.0, False)
        if not self.plan.carried_gradients:
            return count * alone.seconds, alone, alone
        first = self._play(0.0, True)
        middle = self._play(first.backlog, True) if count > 2 else first
        last = self._play(middle.backlog, False)

        def chain(length: int) -> float:
            if length < 2:
                return length * alone.seconds
            return first.seconds + (length - 2) * middle.seconds + last.seconds

        return count // CHAIN * chain(CHAIN) + chain(count % CHAIN), first, last

    def _play(self, backlog: float, carry: bool) -> PassTimes:
        forward, _, backward, _ = self.durations
        head = self.durations.total[:, -1]
        if self.plan.tp == 1:
            return PassTimes(float(forward[:, :-1].sum() + head.sum()), float(backward[:, :-1].sum()))
        count = len(self.wire)
        ahead = behind = [0.0] * (len(self.turns) + 1)
        if self.pace:
            ahead, behind = paces(self.turns, count, backlog, carry, from_partial=True, to_head=True)

        clock = _Clock(self.wire, forward[:, 0].sum())
        clock.send_all(range(count))
        clock.now += ahead[0] * self.pace
        for turn, seconds in enumerate(forward[:, 1:-1].T.ravel().tolist()):
            clock.take_turn(turn % count, seconds)
            clock.now += ahead[turn + 1] * self.pace
        for slice, seconds in enumerate(head.tolist()):
            clock.wait(slice)
            clock.now += seconds
        middle, queued, credit = clock.now, 0.0, 0.0

        clock.send_all(range(count)[::-1])
        for turn, seconds in reversed(list(enumerate(backward[:, 1:-1].T.ravel().tolist()))):
            clock.take_turn(turn % count, seconds)
            queued += self.turns[turn].weight_gradients * bool(self.pace)
            credit += behind[turn + 1] + (behind[0] if turn == 0 else 0)
            done = min(credit, queued)
            clock.now, queued, credit = clock.now + done * self.pace, queued - done, credit - done
        clock.wait(0)
        end = clock.now + backward[:, 0].sum() + (0 if carry else queued * self.pace)
        return PassTimes(float(middle), float(end - middle), queued * carry)


class _Clock:
    """One rank's device, and its link, which carries one exchange at a time."""

    def __init__(self, wire: Sequence[float], now: float) -> None:
        self.wire, self.now, self.link_free = wire, float(now), 0.0
        self.arrivals = [0.0] * len(wire)  # of each slice's exchange

    def send_all(self, slices: range) -> None:
        for slice in slices:
            self.arrivals[slice] = self.link_free = max(self.link_free, self.now) + self.wire[slice]

    def wait(self, slice: int) -> None:
        self.now = max(self.now, self.arrivals[slice])

    def take_turn(self, slice: int, seconds: float) -> None:
        self.wait(slice)
        self.now += seconds
        self.send_all(range(slice, slice + 1))
