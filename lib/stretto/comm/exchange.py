"""What travels between two sublayers, behind one start and one wait.

    h' = h + f(reduce_scatter(y))             y partial; h and h' sharded by tokens
    x  = all_gather(norm(h'))                 x replicated

    dh = dh' + norm^T(reduce_scatter(dx))     the backward exchange has the same shape
    dy = all_gather(f^T(dh))

f is what a block applies to a sublayer's result: a norm, a scale, dropout. A constant may multiply all of h'.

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


class Addition(NamedTuple):
    """h' = stream_scale * (h + dropout(scale * norm(y)))"""

    dropout: float = 0.0
    norm: FusedNorm | None = None
    scale: float = 1.0
    stream_scale: Tensor | None = None  # it gets no gradient

    @property
    def is_plain(self) -> bool:
        return not self.dropout and self.norm is None and self.scale == 1 and self.stream_scale is None


PLAIN = Addition()


class Exchange:
    """One exchange of one slice, whose tokens are a multiple of the group's size."""

    halves = BOTH

    def __init__(
        self, link: Link, name: str, norm: FusedNorm | None = None, addition: Addition = PLAIN
    ) -> None:
        self.link, self.name, self.norm, self.addition = link, name, norm, addition
        self.parameters = *_parameters_of(norm), *_parameters_of(addition.norm)
        self._waits: list[Wait] = []

    def start(self, y: Tensor, h: Tensor | None) -> Tensor:
        """Returns an empty handle, which carries the autograd edge to `wait`."""
        self.dtype = y.dtype
        return _Start.apply(self, y, h, *self.parameters)

    def wait(self, handle: Tensor) -> tuple[Tensor, Tensor]:
        """Returns x and h'."""
        return _Wait.apply(self, handle)[:2]

    def _forward(self, y: Tensor, h: Tensor | None) -> Wait:
        kept, dropout = None, self.addition.dropout
        if dropout:  # drawn here, because the middle may run on another thread
            kept = torch.rand(len(y) // self.link.group.size, y.shape[1], device=y.device) >= dropout

        def middle(total: Tensor) -> tuple[Tensor, Any]:
            added, *post_statistics = _normed(total, self.addition.norm)
            added = self._scaled_and_dropped(added, kept)
            after = self._stream_scaled(added if h is None else h + added)
            shard, *statistics = _normed(after, self.norm)
            return shard, (after, total if self.addition.norm else None, kept, *statistics, *post_statistics)

        # Under autocast h is wider than y. A normed x only feeds matmuls, so it travels narrow.
        dtype = y.dtype if self.norm or h is None else torch.promote_types(y.dtype, h.dtype)
        return self.link.start(y, middle, dtype, self.name, self.halves)

    def _backward(self, dx: Tensor, dh: Tensor, dtotal: Tensor | None, saved: tuple[Any, ...]) -> Wait:
        """Only a higher derivative has a `dtotal`: that of the sum which the first one has read."""
        kept, operands, post_operands = saved[0], saved[1:6], saved[6:]
        needs = [p is not None and p.requires_grad for p in self.parameters]

        def middle(total: Tensor) -> tuple[Tensor, Any]:
            grad, *grads = _norm_gradients(total, operands, self.norm, needs[:2])
            before = self._stream_scaled(dh + grad)
            added = self._scaled_and_dropped(before, kept)
            dy, *post_grads = _norm_gradients(added, post_operands, self.addition.norm, needs[2:])
            return dy if dtotal is None else dy + dtotal, (before, *grads, *post_grads)

        mirrored = Halves(scatters=self.halves.gathers, gathers=self.halves.scatters)
        return self.link.start(dx, middle, self.dtype, f"{self.name}, backward", mirrored)

    def _scaled_and_dropped(self, x: Tensor, kept: Tensor | None) -> Tensor:
        x = x if self.addition.scale == 1 else x * self.addition.scale
        return x if kept is None else x * kept / (1 - self.addition.dropout or 1)

    def _stream_scaled(self, x: Tensor) -> Tensor:
        return x if self.addition.stream_scale is None else x * self.addition.stream_scale


def _parameters_of(fused: FusedNorm | None) -> tuple[Tensor | None, Tensor | None]:
    return (fused.weight, fused.bias) if fused else (None, None)


def _normed(x: Tensor, fused: FusedNorm | None) -> tuple[Any, ...]:
    """The result, and two statistics for backward."""
    return norm.forward(x, *fused) if fused else (x, None, None)


def _norm_gradients(grad: Tensor, saved: tuple[Any, ...], fused: FusedNorm | None, needs: list[bool]) -> Any:
    """For the input, the weight and the bias."""
    return norm.backward(grad, saved, *fused[2:], [True, *needs]) if fused else (grad, None, None)


class Entry(Exchange):
    """The first exchange of an ordinary tensor: only its gradient has to travel."""

    def _forward(self, y: Tensor, h: Tensor | None) -> Wait:
        return lambda: (y.detach(), (self.link.group.move(y.detach(), SPLIT), *[None] * 6))

    def _backward(self, dx: Tensor, dh: Tensor, dtotal: Tensor | None, saved: tuple[Any, ...]) -> Wait:
        wait = super()._backward(dx, dh, dtotal, saved)
        return lambda: (self.link.group.move(wait()[0], TRUST), [None] * 5)


class Exit(Exchange):
    """The last exchange, if plain, to an ordinary tensor: its gradient is whole, so nothing travels back."""

    def _backward(self, dx: Tensor, dh: Tensor, dtotal: Tensor | None, saved: tuple[Any, ...]) -> Wait:
        move = self.link.group.move
        return lambda: (move(dx, SHARE), (move(dx, SPLIT), *[None] * 4))


class Scatter(Exchange):
    """The first half of an exchange, as at the end of a stage. Its x is the shard h'."""

    halves = Halves(scatters=True, gathers=False)


class Gather(Exchange):
    """The second half. Its y is that shard."""

    halves = Halves(scatters=False, gathers=True)


class Stay(Exchange):
    """Neither half, for a shard that is already what a stage passes on."""

    halves = Halves(scatters=False, gathers=False)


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
    def forward(ctx: Any, exchange: Exchange, handle: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        with labelled(f"{exchange.name}: wait"):
            x, (h, total, kept, *statistics) = exchange._waits.pop()()
        ctx.exchange, ctx.outputs = exchange, [(each.shape, each.dtype, each.device) for each in (x, h)]
        operands = h if exchange.norm else None, *exchange.parameters[:2], *statistics[:2]
        ctx.save_for_backward(kept, *operands, total, *exchange.parameters[2:], *statistics[2:])
        # The sum is a result so that a higher derivative can pass through it. A first one brings it nothing.
        ctx.set_materialize_grads(False)
        return x, h, total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor]:
        dx, dh = (
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(grads, ctx.outputs, strict=False)
        )
        with labelled(f"{ctx.exchange.name}, backward: start"):
            ctx.exchange._waits.append(ctx.exchange._backward(dx, dh, grads[2], ctx.saved_tensors))
        return None, dx.new_empty(0)
