"""A short causal convolution of each channel within packed documents, followed by SiLU.

    tail       [batch, size - 1, channels]    the inputs just before `x`
    positions  [batch, seq]                   each token's place in its document
    x          [batch, seq, channels]
    weight     [channels, size]               its last column multiplies the token itself

A token reads no further back than its position, so a tail from another document does no harm.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.ops.derivatives import differentiate
from stretto.ops.dispatch import on_cuda


def reference(tail: Tensor, positions: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    joined = torch.cat([tail, x], 1)
    y = F.silu(_convolved(joined, positions, weight)).to(x.dtype)
    return y.contiguous(), joined[:, x.shape[1] :].clone(memory_format=torch.contiguous_format)


def _taps(positions: Tensor, weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each column of `weight`: the inputs that it reads, whether each token may, and the column."""
    size, wide = weight.shape[1], torch.promote_types(dtype, torch.float32)
    for i, column in enumerate(weight.T.contiguous().to(wide)):
        yield slice(i, i + positions.shape[1]), (positions >= size - 1 - i)[..., None].to(wide), column


def _convolved(joined: Tensor, positions: Tensor, weight: Tensor) -> Tensor:
    *earlier, (own, _, column) = _taps(positions, weight, joined.dtype)
    y = joined[:, own] * column
    for read, allowed, column in earlier:
        y.addcmul_(joined[:, read] * allowed, column)
    return y


def _gradients(
    grad: Tensor, grad_tail: Tensor, tail: Tensor, positions: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Of the tail and `x` joined, and of the weight."""
    joined = torch.cat([tail, x], 1)
    y = _convolved(joined, positions, weight)
    grad = torch.ops.aten.silu_backward(grad.to(y.dtype), y)
    grad_joined, grad_columns = F.pad(grad_tail.to(y.dtype), (0, 0, x.shape[1], 0)), []
    for read, allowed, column in _taps(positions, weight, x.dtype):
        passed = torch.mul(grad, allowed, out=y)
        grad_joined[:, read].addcmul_(passed, column)
        grad_columns.append(passed.mul_(joined[:, read]).sum((0, 1)))
    return grad_joined.to(x.dtype).contiguous(), torch.stack(grad_columns, 1).to(weight.dtype)


convolution_op = torch.library.custom_op("stretto::causal_convolution", reference, mutates_args=())
backward_op = torch.library.custom_op("stretto::causal_convolution_backward", _gradients, mutates_args=())
on_cuda(convolution_op, "convolution", "forward")
on_cuda(backward_op, "convolution", "backward")


@convolution_op.register_fake
def _(tail: Tensor, positions: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(tail.shape)


@backward_op.register_fake
def _(
    grad: Tensor, grad_tail: Tensor, tail: Tensor, positions: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], tail.shape[1] + x.shape[1], x.shape[2]), weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        return tuple(differentiate(reference, saved, grads, ctx.needs_input_grad))
    joined, grad_weight = backward_op(*grads, *saved)
    kept = saved[0].shape[1]
    return joined[:, :kept], None, joined[:, kept:], grad_weight


convolution_op.register_autograd(_backward, setup_context=_save)


def causal_convolution(tail: Tensor, positions: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the result in the shape and type of `x`, and the tail for the tokens that follow."""
    return convolution_op(tail, positions, x, weight)
