"""Attention for a slice that continues a row.

The kernels want the earlier keys and the slice's own in one tensor. If each slice kept that tensor for
backward, a row's memory would grow with the square of its slices. These ops join the two for the length of a
call, and keep the parts. They are opaque, so that the compiler does not keep the joined tensor either.
"""

from typing import Any

import torch
from torch import Tensor

from stretto.ops import attention, attention_tiles
from stretto.ops.dispatch import autocast_like_linear


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    earlier_k: Tensor,
    earlier_v: Tensor,
    offsets: Tensor,
    bounds: Tensor,
    window: int,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    k, v = torch.cat([earlier_k, k]), torch.cat([earlier_v, v])
    return attention.attention_op(q, k, v, offsets, bounds, window, dropout)


def _gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    earlier_k: Tensor,
    earlier_v: Tensor,
    out: Tensor,
    lse: Tensor,
    state: Tensor,
    offsets: Tensor,
    bounds: Tensor,
    window: int,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of q, of all keys and of all values."""
    k, v = torch.cat([earlier_k, k]), torch.cat([earlier_v, v])
    return attention.gradients(grad, q, k, v, out, lse, state, offsets, bounds, window, dropout)


_plain_op = torch.library.custom_op("stretto::attention_continued", _forward, mutates_args=())
_dropout_op = torch.library.custom_op(
    "stretto::attention_with_dropout_continued",
    _forward,
    mutates_args=(),
    tags=(torch.Tag.nondeterministic_seeded,),
)
_backward_op = torch.library.custom_op("stretto::attention_continued_backward", _gradients, mutates_args=())


@_backward_op.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, earlier_k: Tensor, *_: Any) -> tuple[Tensor, ...]:
    keys = earlier_k.shape[0] + k.shape[0]
    return q.new_empty(q.shape), k.new_empty(keys, *k.shape[1:]), v.new_empty(keys, *v.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *operands, offsets, bounds, ctx.window, ctx.dropout = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*operands, *output, offsets, bounds)


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    backward: Any = _gradients if torch.is_grad_enabled() else _backward_op
    dq, dk, dv = backward(grad, *saved, ctx.window, ctx.dropout)
    earlier = saved[3].shape[0]
    return dq, dk[earlier:], dv[earlier:], dk[:earlier], dv[:earlier], None, None, None, None


for _op in (_plain_op, _dropout_op):
    _op.register_fake(lambda q, *_: attention_tiles.new_results(q))
    _op.register_autograd(_backward, setup_context=_save)
autocast_like_linear("attention_continued")
autocast_like_linear("attention_with_dropout_continued")


def continued_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    earlier: tuple[Tensor, Tensor],
    offsets: Tensor,
    bounds: Tensor,
    window: int = 0,
    dropout: float = 0.0,
) -> Tensor:
    """`attention` to the `earlier` keys and values followed by `k` and `v`."""
    op = _dropout_op if dropout else _plain_op
    return op(q, k, v, *earlier, offsets, bounds, window, dropout)[0]
