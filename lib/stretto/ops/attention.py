"""Causal attention within packed documents, as one op.

The compiler sees one opaque call, so new document boundaries change data and never code.

    q        [n, heads, size]
    k, v     [m, kv heads, size]    m >= n: earlier tokens come first
    offsets  [2, documents + 1]     int32; where each document starts among queries and among keys
    bounds   [3], on the host       longest run of queries, of keys, and whether all runs are one length
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from stretto.ops import attention_cuda, attention_tiles
from stretto.ops.dispatch import autocast_like_linear

attention_op = torch.library.custom_op(
    "stretto::attention", attention_tiles.forward, mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
_backward_op = torch.library.custom_op(
    "stretto::attention_backward", attention_tiles.backward, mutates_args=()
)
attention_op.register_kernel("cuda", attention_cuda.forward)
_backward_op.register_kernel("cuda", attention_cuda.backward)
autocast_like_linear("attention")
_differentiable_backward = partial(attention_tiles.backward, differentiable=True)


@attention_op.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(q.shape), lse, q.new_empty(2, dtype=torch.int64)


@_backward_op.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, k, v, offsets, bounds, ctx.window, ctx.dropout = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(q, k, v, *output, offsets, bounds)


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    arguments: Any = (grad, *ctx.saved_tensors, ctx.window, ctx.dropout)
    if not torch.is_grad_enabled():
        return *_backward_op(*arguments), None, None, None, None
    if ctx.dropout and attention_cuda.is_fused(grad):
        raise RuntimeError("Flash attention's dropout cannot be differentiated twice: use eval() or float32.")
    return *_differentiable_backward(*arguments), None, None, None, None


attention_op.register_autograd(_backward, setup_context=_save)


def attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, bounds: Tensor, window: int = 0, dropout: float = 0.0
) -> Tensor:
    """Returns `[n, heads, size]`. With a `window`, a token sees that many tokens, itself included."""
    return attention_op(q, k, v, offsets, bounds, window, dropout)[0]
