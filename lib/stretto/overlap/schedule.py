"""The schedule: each step runs on every slice in turn, across layer boundaries.

    compute   A1 B1 A2 B2 A3 ...
    link         A1 B1 A2 B2 ...

A schedule gives out handles for each slice. Handles pass through each block's `forward`, so
that wrappers such as FSDP2 see an input and an output. Backward needs no schedule of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.comm import Partial
from stretto.comm.exchange import PLAIN, Addition, Entry, Exchange, Exit, FusedNorm, Gather, Scatter, Stay
from stretto.comm.links import Link
from stretto.errors import StrettoError
from stretto.ops.moves import FIRST, TRUST
from stretto.overlap.balance import Balance
from stretto.overlap.carried import Carried, Carrier, Tensors, attended_among, grouped
from stretto.overlap.history import History
from stretto.overlap.slices import Context, Past, Slice
from stretto.overlap.steps import NOTHING, Given, Step, StepResult
from stretto.runtime.private import labelled
from stretto.runtime.sizes import round_up

type Handles = tuple[Tensor, ...]
# The kinds of tensor that a schedule can start from and end with. Stages of a pipeline pass on shards.
type Start = Literal["ordinary", "partial", "sharded"]
type End = Literal["ordinary", "replicated", "sharded"]
# It takes x, or on one rank the previous y and the h to add it to.
type RunStep = Callable[[Step, Tensor, Tensor | None, Slice, Past, Given], StepResult]


class Fusions(NamedTuple):
    """What the exchanges do in place of the steps' own modules."""

    norms: Sequence[FusedNorm | None]  # before each step, and after the last
    additions: Sequence[Addition | None]  # after each step; None where its modules must be called


def _joined(by_slice: Sequence[Handles]) -> Handles:
    """One flat tuple, as module hooks want it. Of n slices, slice i has `handles[i::n]`."""
    return tuple(handle for kind in zip(*by_slice, strict=True) for handle in kind)


class Schedule:
    """The schedule of one rank alone: nothing travels.

    A slice's handles are the last step's y and the h that it is still to be added to.
    """

    applies_final_norm = False

    def __init__(
        self, steps: Sequence[Step], slices: Sequence[Slice], run: RunStep, history: History
    ) -> None:
        self.steps, self.slices, self.run, self.history = steps, slices, run, history
        self.done, self.carrier = 0, Carrier()

    def receive(self, values: Sequence[Carried], by_slice: Sequence[Tensors]) -> None:
        """Take `values` that no step of this schedule has made, for the steps that read them."""
        read = {value.name for step in self.steps for value in step.reads}
        own = [dict(grouped(values, tensors)) for tensors in by_slice]
        for place, value in enumerate(values, 1):
            for i, slice in enumerate(self.slices):
                past: Past = ()
                if value.attended and value.name in read and not slice.run:  # decoding has its cache
                    past = self.history.read(-place, slice)
                    self.history.write(-place, slice, own[i][value] if slice.leaves_past else ())
                self.carrier.write([value], i, own[i][value], past)

    def enter(self, x: Tensor | Partial, dropout: float) -> Handles:
        """Start from `x [tokens, hidden]`."""
        terms = x.term if isinstance(x, Partial) else x
        parts = terms.split(self._entering_lengths()) if len(self.slices) > 1 else [terms]
        return _joined(
            [self._enter(i, part, isinstance(x, Partial), dropout) for i, part in enumerate(parts)]
        )

    def advance(self, handles: Handles) -> Handles:
        """Run the next step on every slice."""
        # A checkpoint calls its block again in backward; a reentrant one also cuts the handles' edges.
        if self.done == len(self.steps) or (handles[0].requires_grad and not torch.is_grad_enabled()):
            raise StrettoError(
                "One block of a decoder cannot be checkpointed or run without gradients on its own: "
                "use the decoder's recompute=, or freeze the block's weights."
            )
        count = len(self.slices)
        following = self._advance(self.steps[self.done], [handles[i::count] for i in range(count)])
        self.done += 1
        return _joined(following)

    def leave(self, handles: Handles) -> Iterator[Tensor]:
        """Each slice's hidden state. A slice is waited for only when it is asked for."""
        return (torch.add(*handles[i :: len(self.slices)]) for i in range(len(self.slices)))

    def _entering_lengths(self) -> list[int]:
        return [len(slice) for slice in self.slices]

    def _enter(self, i: int, x: Tensor, partial: bool, dropout: float) -> Handles:
        return F.dropout(x, dropout) if dropout else x, x.new_zeros(())

    def _advance(self, step: Step, by_slice: Sequence[Handles]) -> list[Handles]:
        is_whole = self.done > 0 and self.steps[self.done - 1].stream_scale is not None
        following: list[Handles] = []
        for i, (y, h) in enumerate(by_slice):
            result = self._compute(step, i, y, None if is_whole else h)
            h = y if is_whole else result.h
            following.append((result.y, h if step.stream_scale is None else h.new_zeros(())))
        return following

    def _compute(self, step: Step, i: int, x: Tensor, h: Tensor | None, summed: Tensors = ()) -> StepResult:
        slice, given = self.slices[i], Given(self.carrier.read(step.reads, i), summed)
        shared = attended_among(step.reads)
        past = self.carrier.pasts[shared, i] if shared else self.history.read(self.done, slice)
        with labelled(f"slice {i}: compute"):
            result = self.run(step, x, h, slice, past, given)
        if not shared:
            self.history.write(self.done, slice, result.present)
        self.carrier.write(step.writes, i, result.handed, past)
        return result


class ParallelSchedule(Schedule):
    """The schedule of several ranks: each slice always has one exchange in flight.

    `run_part` runs what comes before a step's sum over the ranks, or after its exchange's first half.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        slices: Sequence[Slice],
        run: RunStep,
        run_part: RunStep,
        history: History,
        link: Link,
        fusions: Fusions,
        kinds: tuple[Start, End],
        balance: Balance | None,
    ) -> None:
        super().__init__(steps, slices, run, history)
        self.run_part, self.link, self.balance = run_part, link, balance
        self.norms, self.additions = fusions
        self.start, self.end = kinds
        self.applies_final_norm = self.norms[-1] is not None
        self.flying: dict[int, Exchange] = {}

    def leave(self, handles: Handles) -> Iterator[Tensor]:
        for i, handle in enumerate(handles):
            whole = isinstance(self.flying[i], Exit)
            x, _ = self._wait(i, handle)
            yield self.link.group.move(x, TRUST) if self.end == "ordinary" and not whole else x

    def _entering_lengths(self) -> list[int]:
        ranks = self.link.group.size if self.start == "sharded" else 1
        return [shard_length(slice, ranks) for slice in self.slices]

    def _enter(self, i: int, x: Tensor, partial: bool, dropout: float) -> Handles:
        addition = Addition(dropout)
        if self.start == "sharded":
            return self._lead_to(0, Gather, i, x, None, addition)
        if not (partial or dropout or self.norms[0]):
            return self._lead_to(0, Entry, i, x, None, addition)
        y = x if partial else self.link.group.move(x, FIRST)
        return self._lead_to(0, self._kind_before(0, addition), i, y, None, addition)

    def _advance(self, step: Step, by_slice: Sequence[Handles]) -> list[Handles]:
        place, addition = self.done + 1, self.additions[self.done]
        norm = None if self.norms[self.done] else step.norm
        local = step._replace(norm=norm, post_norm=None, scale=1.0, dropout=0.0, stream_scale=None)
        following: list[Handles] = []
        for i, (x, h, summed) in enumerate(self._arrivals(local, by_slice)):
            y = self._compute(local, i, x, None, summed).y
            if addition:
                following.append(self._lead_to(place, self._kind_before(place, addition), i, y, h, addition))
            else:
                following.append((self._start(Scatter(self.link, f"slice {i} exchange"), i, y, None), h))
        return following if addition else [self._add(step, i, *own) for i, own in enumerate(following)]

    def _arrivals(self, step: Step, by_slice: Sequence[Handles]) -> Iterator[tuple[Tensor, Tensor, Tensors]]:
        """Each slice's x, its h, and what has come of the step's `before_sum`.

        Waiting only when a slice is asked for gives its exchange the other slices' whole turn to finish.
        """
        arrivals = (self._wait(i, *handles) for i, handles in enumerate(by_slice))
        if step.before_sum is None:
            yield from ((x, h, ()) for x, h in arrivals)
            return
        first = Step(step.norm, step.before_sum, 0.0, step.modules)
        exact, halfway = replace(self.link, wire="exact"), []
        for i, (x, h) in enumerate(arrivals):
            given = Given(self.carrier.read(step.reads, i))
            with labelled(f"slice {i}: compute"):
                half = self.run_part(first, x, None, self.slices[i], (), given)
            handle = self._start(Exchange(exact, f"slice {i} sum"), i, half.y, None)
            halfway.append((x, h, half.handed, handle))
        for i in range(len(halfway)):
            x, h, handed, handle = halfway.pop(0)
            yield x, h, (self._wait(i, handle)[0], *handed)

    def _add(self, step: Step, i: int, handle: Tensor, h: Tensor) -> Handles:
        """Add a step's result to the stream by calling its modules, between the halves of the exchange."""
        total, _ = self._wait(i, handle)
        real = max(len(self.slices[i]) - self.link.group.rank * len(total), 0)  # the rest is padding
        rest = Step(None, _unchanged, step.dropout, step.modules, step.post_norm, step.scale)
        y = self.run_part(rest, total[:real], None, self.slices[i], (), NOTHING).y
        h = h + F.pad(y, (0, 0, 0, len(h) - len(y)))
        h = h if step.stream_scale is None else step.stream_scale(h)
        place = self.done + 1
        kind = Stay if self._kind_before(place, PLAIN) is Scatter else Gather
        return self._lead_to(place, kind, i, h, None, PLAIN)

    def _kind_before(self, place: int, addition: Addition) -> type[Exchange]:
        """Of the exchange before the step at `place`, or after the last step."""
        if place < len(self.steps):
            return Exchange
        if self.end == "sharded":
            return Scatter
        return Exit if self.end == "ordinary" and addition.is_plain else Exchange

    def _lead_to(
        self, place: int, kind: type[Exchange], i: int, y: Tensor, h: Tensor | None, addition: Addition
    ) -> Handles:
        """Start the exchange that the step at `place` waits for."""
        handle = self._start(kind(self.link, f"slice {i} exchange", self.norms[place], addition), i, y, h)
        if self.balance:
            self.balance.started(handle)
        return (handle,)

    def _start(self, exchange: Exchange, i: int, y: Tensor, h: Tensor | None) -> Tensor:
        self.flying[i] = exchange
        padding = round_up(len(y), self.link.group.size) - len(y) if exchange.halves.scatters else 0
        return exchange.start(F.pad(y, (0, 0, 0, padding)) if padding else y, h)

    def _wait(self, i: int, handle: Tensor) -> tuple[Tensor, Tensor]:
        x, h = self.flying.pop(i).wait(handle)
        tokens = len(self.slices[i])
        return x[:tokens] if len(x) > tokens else x, h


def _unchanged(x: Tensor, context: Context) -> Partial:
    return Partial(x)


def shard_length(slice: Slice, ranks: int) -> int:
    """The tokens of a slice's residual stream that each of `ranks` holds, padding included."""
    return round_up(len(slice), ranks) // ranks
