"""What travels between two sublayers, behind one start and one wait.

    h' = h + dropout(reduce_scatter(y))       y partial; h and h' sharded by tokens
    x  = all_gather(norm(h'))                 x replicated

    dh = dh' + norm^T(reduce_scatter(dx))     the backward exchange has the same shape
    dy = all_gather(dropout(dh))

`start` and `wait` are two autograd nodes. The wait's backward starts the backward exchange and the
start's backward waits for it. Autograd runs nodes in reverse order of creation, so whatever was
computed between them hides the exchange in both passes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.comm.links import BOTH, Halves, Link, Wait
from stretto.ops import norm
from stretto.ops.moves import SHARE, SPLIT, TRUST
from stretto.runtime.private import labelled


class FusedNorm(NamedTuple):
    """A norm for the exchange to apply to its shard. The parameters are replicated."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


class Exchange:
    """One exchange of one slice, whose tokens are a multiple of the group's size."""

    halves = BOTH

    def __init__(self, link: Link, name: str, norm: FusedNorm | None = None, dropout: float = 0.0) -> None:
        self.link, self.name, self.norm, self.dropout = link, name, norm, dropout
        self.parameters = norm[:2] if norm else (None, None)
        self._waits: list[Wait] = []

    def start(self, y: Tensor, h: Tensor | None) -> Tensor:
        """Returns an empty handle, which carries the autograd edge to `wait`."""
        self.dtype = y.dtype
        return _Start.apply(self, y, h, *self.parameters)

    def wait(self, handle: Tensor) -> tuple[Tensor, Tensor]:
        """Returns x and h'."""
        return _Wait.apply(self, handle)

    def _forward(self, y: Tensor, h: Tensor | None) -> Wait:
        kept = None
        if self.dropout:  # drawn here, because the middle may run on another thread
            kept = torch.rand(len(y) // self.link.group.size, y.shape[1], device=y.device) >= self.dropout

        def middle(total: Tensor) -> tuple[Tensor, Any]:
            after = self._drop(total, kept)
            after = after if h is None else h + after
            shard, *statistics = norm.forward(after, *self.norm) if self.norm else (after, None, None)
            return shard, (after, *statistics, kept)

        # Under autocast h is wider than y. A normed x only feeds matmuls, so it travels narrow.
        dtype = y.dtype if self.norm or h is None else torch.promote_types(y.dtype, h.dtype)
        return self.link.start(y, middle, dtype, self.name, self.halves)

    def _backward(self, dx: Tensor, dh: Tensor, saved: tuple[Any, ...]) -> Wait:
        *operands, kept = saved
        needs = [True, *(p is not None and p.requires_grad for p in self.parameters)]

        def middle(total: Tensor) -> tuple[Tensor, Any]:
            grads: Any = (
                norm.backward(total, operands, *self.norm[2:], needs) if self.norm else (total, None, None)
            )
            before = dh + grads[0]
            return self._drop(before, kept), (before, *grads[1:])

        mirrored = Halves(scatters=self.halves.gathers, gathers=self.halves.scatters)
        return self.link.start(dx, middle, self.dtype, f"{self.name}, backward", mirrored)

    def _drop(self, x: Tensor, kept: Tensor | None) -> Tensor:
        return x if kept is None else x * kept / (1 - self.dropout or 1)


class Entry(Exchange):
    """The first exchange of an ordinary tensor: only its gradient has to travel."""

    def _forward(self, y: Tensor, h: Tensor | None) -> Wait:
        return lambda: (y.detach(), (self.link.group.move(y.detach(), SPLIT), None, None, None))

    def _backward(self, dx: Tensor, dh: Tensor, saved: tuple[Any, ...]) -> Wait:
        wait = super()._backward(dx, dh, saved)
        return lambda: (self.link.group.move(wait()[0], TRUST), (None, None, None))


class Exit(Exchange):
    """The last exchange, to an ordinary tensor: its gradient is whole, so nothing travels back."""

    def _backward(self, dx: Tensor, dh: Tensor, saved: tuple[Any, ...]) -> Wait:
        move = self.link.group.move
        return lambda: (move(dx, SHARE), (move(dx, SPLIT), None, None))


class StageExit(Exchange):
    """The first half of the exchange between two stages. Its x is the shard h', which travels on."""

    halves = Halves(scatters=True, gathers=False)


class StageEntry(Exchange):
    """The second half. Its y is that shard."""

    halves = Halves(scatters=False, gathers=True)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, y: Tensor, h: Tensor | None, *parameters: Tensor | None
    ) -> Tensor:
        ctx.exchange = exchange
        with labelled(f"{exchange.name}: start"):
            exchange._waits.append(exchange._forward(y, h))
        return y.new_empty(0)

    @staticmethod
    def backward(ctx: Any, handle: Tensor) -> tuple[Tensor | None, ...]:
        with labelled(f"{ctx.exchange.name}, backward: wait"):
            dy, rest = ctx.exchange._waits.pop()()
        return tuple(
            g if need else None for g, need in zip((None, dy, *rest), ctx.needs_input_grad, strict=True)
        )


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, handle: Tensor) -> tuple[Tensor, Tensor]:
        with labelled(f"{exchange.name}: wait"):
            x, (h, mean, rstd, kept) = exchange._waits.pop()()
        ctx.exchange = exchange
        ctx.save_for_backward(h if exchange.norm else None, *exchange.parameters, mean, rstd, kept)
        return x, h

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dh: Tensor) -> tuple[None, Tensor]:
        with labelled(f"{ctx.exchange.name}, backward: start"):
            ctx.exchange._waits.append(ctx.exchange._backward(dx, dh, ctx.saved_tensors))
        return None, dx.new_empty(0)
