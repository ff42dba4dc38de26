"""Attention for a slice that continues a row.

The kernels want the earlier keys and the slice's own in one tensor. If each slice kept that tensor for
backward, a row's memory would grow with the square of its slices. These ops join the two for the length of a
call, and keep the parts. They are opaque, so that the compiler does not keep the joined tensor either.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.ops import attention, attention_tiles
from stretto.ops.dispatch import autocast_like_linear


def _joined(
    k: Tensor, v: Tensor, earlier_k: Tensor, earlier_v: Tensor, offsets: Tensor, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and values that the window reaches, and the offsets among them."""
    unseen = max(len(earlier_k) - window + 1, 0) if window else 0
    if unseen:
        offsets = torch.stack([offsets[0], (offsets[1] - unseen).clamp(min=0)])
    return torch.cat([earlier_k[unseen:], k]), torch.cat([earlier_v[unseen:], v]), offsets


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
    scale: float | None = None,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    k, v, offsets = _joined(k, v, earlier_k, earlier_v, offsets, window)
    return attention.attention_op(q, k, v, offsets, bounds, window, dropout, scale, soft_cap)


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
    scale: float | None = None,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of q, of all keys and of all values."""
    keys = len(earlier_k) + len(k)
    k, v, offsets = _joined(k, v, earlier_k, earlier_v, offsets, window)
    options = window, dropout, scale, soft_cap
    dq, dk, dv = attention.gradients(grad, q, k, v, out, lse, state, offsets, bounds, *options)
    if unseen := keys - len(k):
        dk, dv = (F.pad(x, (0, 0, 0, 0, unseen, 0)) for x in (dk, dv))
    return dq, dk, dv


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
    (*operands, offsets, bounds), ctx.options = inputs[:7], inputs[7:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*operands, *output, offsets, bounds)


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    backward: Any = _gradients if torch.is_grad_enabled() else _backward_op
    dq, dk, dv = backward(grad, *saved, *ctx.options)
    earlier = saved[3].shape[0]
    return (
        dq,
        dk[earlier:],
        dv[earlier:],
        dk[:earlier],
        dv[:earlier],
        *[None] * (len(ctx.needs_input_grad) - 5),
    )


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
    scale: float | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """`attention` to the `earlier` keys and values followed by `k` and `v`."""
    op = _dropout_op if dropout else _plain_op
    return op(q, k, v, *earlier, offsets, bounds, window, dropout, scale, soft_cap)[0]
