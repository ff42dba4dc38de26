"""The schedule: each step runs on every slice in turn, across layer boundaries.

    compute   A1 B1 A2 B2 A3 ...
    link         A1 B1 A2 B2 ...

A schedule gives out handles for each slice. Handles pass through each block's `forward`, so
that wrappers such as FSDP2 see an input and an output. Backward needs no schedule of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.comm import Partial
from stretto.comm.exchange import Entry, Exchange, Exit, FusedNorm, StageEntry, StageExit
from stretto.comm.links import Link
from stretto.errors import StrettoError
from stretto.ops.moves import FIRST, TRUST
from stretto.overlap.balance import Balance
from stretto.overlap.history import History
from stretto.overlap.slices import Past, Slice
from stretto.overlap.steps import Step
from stretto.runtime.private import labelled
from stretto.runtime.sizes import round_up

type Handles = tuple[Tensor, ...]
# The kinds of tensor that a schedule can start from and end with. Stages of a pipeline pass on shards.
type Start = Literal["ordinary", "partial", "sharded"]
type End = Literal["ordinary", "replicated", "sharded"]
# It takes x, or on one rank the previous y and the h to add it to.
# It returns y, that sum, and what later slices need.
type RunStep = Callable[[Step, Tensor, Tensor | None, Slice, Past], tuple[Tensor, Tensor, Past]]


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
        self.done = 0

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
        following = []
        for i, slice in enumerate(self.slices):
            past = self.history.read(self.done, slice)
            own, present = self._advance(i, handles[i :: len(self.slices)], past)
            self.history.write(self.done, slice, present)
            following.append(own)
        self.done += 1
        return _joined(following)

    def leave(self, handles: Handles) -> Iterator[Tensor]:
        """Each slice's hidden state. A slice is waited for only when it is asked for."""
        return (torch.add(*handles[i :: len(self.slices)]) for i in range(len(self.slices)))

    def _entering_lengths(self) -> list[int]:
        return [len(slice) for slice in self.slices]

    def _enter(self, i: int, x: Tensor, partial: bool, dropout: float) -> Handles:
        return F.dropout(x, dropout) if dropout else x, x.new_zeros(())

    def _advance(self, i: int, handles: Handles, past: Past) -> tuple[Handles, Past]:
        y, h = handles
        with labelled(f"slice {i}: compute"):
            y, h, present = self.run(self.steps[self.done], y, h, self.slices[i], past)
        return (y, h), present


class ParallelSchedule(Schedule):
    """The schedule of several ranks: each slice always has one exchange in flight.

    `norms[i]` is the norm that the exchange before step i applies, and the last one that of the
    final exchange.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        slices: Sequence[Slice],
        run: RunStep,
        history: History,
        link: Link,
        norms: Sequence[FusedNorm | None],
        kinds: tuple[Start, End],
        balance: Balance | None,
    ) -> None:
        super().__init__(steps, slices, run, history)
        self.link, self.norms, self.balance = link, norms, balance
        self.start, self.end = kinds
        self.applies_final_norm = norms[-1] is not None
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
        if self.start == "sharded":
            return self._start(StageEntry, i, 0, x, None, dropout)
        if not (partial or dropout or self.norms[0]):
            return self._start(Entry, i, 0, x, None, 0.0)
        y = x if partial else self.link.group.move(x, FIRST)
        return self._start(self._kind_before(0, dropout), i, 0, y, None, dropout)

    def _advance(self, i: int, handles: Handles, past: Past) -> tuple[Handles, Past]:
        step, following = self.steps[self.done], self.done + 1
        local = step._replace(norm=None if self.norms[self.done] else step.norm, dropout=0.0)
        # Waiting only now gives this slice's exchange the other slices' whole turn to finish.
        x, h = self._wait(i, *handles)
        with labelled(f"slice {i}: compute"):
            y, _, present = self.run(local, x, None, self.slices[i], past)
        kind = self._kind_before(following, step.dropout)
        return self._start(kind, i, following, y, h, step.dropout), present

    def _kind_before(self, place: int, dropout: float) -> type[Exchange]:
        """Of the exchange before the step at `place`, or after the last step."""
        if place < len(self.steps):
            return Exchange
        if self.end == "sharded":
            return StageExit
        return Exit if self.end == "ordinary" and not dropout else Exchange

    def _start(
        self, kind: type[Exchange], i: int, place: int, y: Tensor, h: Tensor | None, dropout: float
    ) -> Handles:
        self.flying[i] = kind(self.link, f"slice {i} exchange", self.norms[place], dropout)
        padding = round_up(len(y), self.link.group.size) - len(y) if kind.halves.scatters else 0
        handle = self.flying[i].start(F.pad(y, (0, 0, 0, padding)) if padding else y, h)
        if self.balance:
            self.balance.started(handle)
        return (handle,)

    def _wait(self, i: int, handle: Tensor) -> tuple[Tensor, Tensor]:
        x, h = self.flying.pop(i).wait(handle)
        tokens = len(self.slices[i])
        return x[:tokens] if len(x) > tokens else x, h


def shard_length(slice: Slice, ranks: int) -> int:
    """The tokens of a slice's residual stream that each of `ranks` holds, padding included."""
    return round_up(len(slice), ranks) // ranks
