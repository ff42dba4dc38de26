"""The schedule: each step runs on every slice in turn, across layer boundaries.

    compute   A1 B1 A2 B2 A3 ...
    link         A1 B1 A2 B2 ...

A schedule gives out handles for each slice. Handles pass through each block's `forward`, so
that wrappers such as FSDP2 see an input and an output. Backward needs no schedule of its own.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.comm import Partial
from stretto.comm.exchange import Entry, Exchange, Exit, FusedNorm
from stretto.comm.links import Link
from stretto.errors import StrettoError
from stretto.ops.moves import FIRST, TRUST
from stretto.overlap.balance import Balance
from stretto.overlap.slices import Past, Slice
from stretto.overlap.steps import Step
from stretto.runtime.private import labelled
from stretto.runtime.sizes import round_up

Handles = tuple[Tensor, ...]
# It takes x, or on one rank the previous y and the h to add it to.
# It returns y, that sum, and what later slices need.
RunStep = Callable[[Step, Tensor, Tensor | None, Slice, Past], tuple[Tensor, Tensor, Past]]


def _joined(by_slice: Sequence[Handles]) -> Handles:
    """One flat tuple, as module hooks want it. Of n slices, slice i has `handles[i::n]`."""
    return tuple(handle for kind in zip(*by_slice, strict=True) for handle in kind)


class Schedule:
    """The schedule of one rank alone: nothing travels.

    A slice's handles are the last step's y and the h that it is still to be added to.
    """

    applies_final_norm = False

    def __init__(self, steps: Sequence[Step], slices: Sequence[Slice], run: RunStep) -> None:
        self.steps, self.slices, self.run = steps, slices, run
        self.done = 0

    def enter(self, x: Tensor | Partial, dropout: float) -> Handles:
        """Start from `x [tokens, hidden]`."""
        terms = x.term if isinstance(x, Partial) else x
        parts = terms.split([len(s) for s in self.slices]) if len(self.slices) > 1 else [terms]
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
        past: Past = ()
        for i, slice in enumerate(self.slices):
            past = tuple(x[-slice.earlier :] for x in past) if slice.earlier else ()
            own, past = self._advance(i, handles[i :: len(self.slices)], past)
            following.append(own)
        self.done += 1
        return _joined(following)

    def leave(self, handles: Handles) -> Iterator[Tensor]:
        """Each slice's hidden state. A slice is waited for only when it is asked for."""
        return (torch.add(*handles[i :: len(self.slices)]) for i in range(len(self.slices)))

    def _enter(self, i: int, x: Tensor, partial: bool, dropout: float) -> Handles:
        return F.dropout(x, dropout) if dropout else x, x.new_zeros(())

    def _advance(self, i: int, handles: Handles, past: Past) -> tuple[Handles, Past]:
        y, h = handles
        with labelled(f"slice {i}: compute"):
            y, h, past = self.run(self.steps[self.done], y, h, self.slices[i], past)
        return (y, h), past


class ParallelSchedule(Schedule):
    """The schedule of several ranks: each slice always has one exchange in flight.

    `norms[i]` is the norm that the exchange before step i applies, and the last one that of the
    final exchange. The result is replicated, or with `ordinary` an ordinary tensor.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        slices: Sequence[Slice],
        run: RunStep,
        link: Link,
        norms: Sequence[FusedNorm | None],
        ordinary: bool,
        balance: Balance | None,
    ) -> None:
        super().__init__(steps, slices, run)
        self.link, self.norms, self.ordinary, self.balance = link, norms, ordinary, balance
        self.applies_final_norm = norms[-1] is not None
        self.flying: dict[int, Exchange] = {}

    def leave(self, handles: Handles) -> Iterator[Tensor]:
        for i, handle in enumerate(handles):
            whole = isinstance(self.flying[i], Exit)
            x, _ = self._wait(i, handle)
            yield self.link.group.move(x, TRUST) if self.ordinary and not whole else x

    def _enter(self, i: int, x: Tensor, partial: bool, dropout: float) -> Handles:
        if not (partial or dropout or self.norms[0]):
            return self._start(Entry, i, 0, x, None, 0.0)
        return self._start(Exchange, i, 0, x if partial else self.link.group.move(x, FIRST), None, dropout)

    def _advance(self, i: int, handles: Handles, past: Past) -> tuple[Handles, Past]:
        step, following = self.steps[self.done], self.done + 1
        local = step._replace(norm=None if self.norms[self.done] else step.norm, dropout=0.0)
        # Waiting only now gives this slice's exchange the other slices' whole turn to finish.
        x, h = self._wait(i, *handles)
        with labelled(f"slice {i}: compute"):
            y, _, past = self.run(local, x, None, self.slices[i], past)
        last = self.ordinary and following == len(self.steps) and not step.dropout
        return self._start(Exit if last else Exchange, i, following, y, h, step.dropout), past

    def _start(
        self, kind: type[Exchange], i: int, place: int, y: Tensor, h: Tensor | None, dropout: float
    ) -> Handles:
        self.flying[i] = kind(self.link, f"slice {i} exchange", self.norms[place], dropout)
        padding = round_up(len(y), self.link.group.size) - len(y)
        handle = self.flying[i].start(F.pad(y, (0, 0, 0, padding)) if padding else y, h)
        if self.balance:
            self.balance.started(handle)
        return (handle,)

    def _wait(self, i: int, handle: Tensor) -> tuple[Tensor, Tensor]:
        x, h = self.flying.pop(i).wait(handle)
        tokens = len(self.slices[i])
        return x[:tokens] if len(x) > tokens else x, h
