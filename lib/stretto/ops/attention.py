"""Causal attention within packed documents, as one op.

The compiler sees one opaque call, so new document boundaries change data and never code.

    q        [n, heads, size]
    k, v     [m, kv heads, size]    m >= n: earlier tokens come first
    offsets  [2, documents + 1]     int32; where each document starts among queries and among keys
    bounds   [3], on the host       longest run of queries, of keys, and whether all runs are one length
"""

from typing import Any

import torch
from torch import Tensor

from stretto.ops import attention_cuda, attention_tiles
from stretto.ops.cpu import attention as cpu
from stretto.ops.dispatch import autocast_like_linear

attention_op = torch.library.custom_op("stretto::attention", attention_tiles.forward, mutates_args=())
backward_op = torch.library.custom_op(
    "stretto::attention_backward", attention_tiles.backward, mutates_args=()
)
attention_op.register_kernel("cpu", cpu.forward)
backward_op.register_kernel("cpu", cpu.backward)
attention_op.register_kernel("cuda", attention_cuda.forward)
backward_op.register_kernel("cuda", attention_cuda.backward)


@torch.library.custom_op(
    "stretto::attention_with_dropout", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def dropout_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    bounds: Tensor,
    window: int,
    dropout: float,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`stretto::attention`, marked as drawing random numbers.

    Compiled recomputation saves and restores the generator around a marked op, which no CUDA graph can
    capture. Attention without dropout must therefore go unmarked.
    """
    return attention_op(q, k, v, offsets, bounds, window, dropout, scale, soft_cap)


@backward_op.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, k, v, offsets, bounds, *ctx.options = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(q, k, v, *output, offsets, bounds)


def gradients(grad: Tensor, *operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`stretto::attention_backward` or, where a higher derivative may follow, its formulas."""
    if not torch.is_grad_enabled():
        return backward_op(grad, *operands)
    *_, dropout, _, soft_cap = operands
    if dropout and attention_cuda.kernel_of(grad, dropout, soft_cap):
        raise RuntimeError("Flash attention's dropout cannot be differentiated twice: use eval() or float32.")
    return attention_tiles.backward(grad, *operands)


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *gradients(grad, *ctx.saved_tensors, *ctx.options), *[None] * (len(ctx.needs_input_grad) - 3)


for _op in (attention_op, dropout_op):
    _op.register_fake(lambda q, *_: attention_tiles.new_results(q))
    _op.register_autograd(_backward, setup_context=_save)
autocast_like_linear("attention")
autocast_like_linear("attention_with_dropout")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    bounds: Tensor,
    window: int = 0,
    dropout: float = 0.0,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """Returns `[n, heads, size]`. With a `window`, a token sees that many tokens, itself included.

    A score is q . k times `scale`, by default size ** -0.5. A `soft_cap` c turns it into c * tanh(score / c).
    """
    op = dropout_op if dropout else attention_op
    return op(q, k, v, offsets, bounds, window, dropout, scale, soft_cap)[0]
