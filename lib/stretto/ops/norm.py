"""LayerNorm and RMSNorm as one op whose derivatives are right at every order.

torch's own LayerNorm treats its statistics as constants from the third derivative on.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stretto.ops.cpu import norm as cpu
from stretto.ops.derivatives import differentiate
from stretto.ops.dispatch import Fusion, on_cpu

aten = torch.ops.aten
fusion = Fusion()
# Up to this many values, as in decoding, calling an op written in Python costs more than the work.
_SMALL = 2**15


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Tensor:
    """The plain formula, which the compiler can fuse with its neighbours."""
    y = x.to(_wide(x))
    if centered:
        y = y - y.mean(-1, keepdim=True)
    y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return (y if bias is None else y + bias).to(x.dtype)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise `x [..., width]`, outside autograd. Returns the result, mean and 1/deviation `[..., 1]`."""
    if fusion.on:
        return _fused_forward(x, weight, bias, eps, centered)
    unread = x.new_zeros((*x.shape[:-1], 1), dtype=_wide(x))  # the reference's backward starts from x
    return reference(x, weight, bias, eps, centered), unread, unread.clone()


@on_cpu(cpu.forward)
def _fused_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, width = x.contiguous(), weight.to(x.dtype), x.shape[-1:]  # the kernels want one type
    if centered:
        return torch.native_layer_norm(x, width, weight, None if bias is None else bias.to(x.dtype), eps)
    y, rstd = aten._fused_rms_norm(x, width, weight, eps)
    return y if bias is None else y.add_(bias), torch.zeros_like(rstd), rstd


def backward(
    grad: Tensor, saved: Sequence[Any], eps: float, centered: bool, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    """Gradients for x, weight and bias, from `saved = (x, weight, bias, mean, rstd)`."""
    gradients = _fused_backward if fusion.on and not torch.is_grad_enabled() else _reference_backward
    return gradients(grad.to(saved[0].dtype), saved, eps, centered, needs)


def _reference_backward(
    grad: Tensor, saved: Sequence[Any], eps: float, centered: bool, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    return differentiate(partial(reference, eps=eps, centered=centered), saved[:3], grad, needs)


@on_cpu(cpu.backward)
def _fused_backward(
    grad: Tensor, saved: Sequence[Any], eps: float, centered: bool, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    x, weight, bias, mean, rstd = saved
    x, grad, weight, width = x.contiguous(), grad.contiguous(), weight.to(x.dtype), x.shape[-1:]
    if centered:
        bias = None if bias is None else bias.to(x.dtype)
        return aten.native_layer_norm_backward(grad, x, width, mean, rstd, weight, bias, list(needs))
    if not x.is_cuda:  # few other back ends have RMSNorm's backward kernel
        return _reference_backward(grad, saved, eps, centered, needs)
    grads = aten._fused_rms_norm_backward(grad, x, width, rstd, weight, list(needs[:2]))
    return *grads, grad.reshape(-1, *width).sum(0) if needs[2] else None


norm_op = torch.library.custom_op("stretto::norm", forward, mutates_args=())
norm_op.register_autocast("cuda", torch.float32)


@norm_op.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    mean = x.new_empty((*x.shape[:-1], 1), dtype=_wide(x))
    return x.new_empty(x.shape), mean, torch.empty_like(mean)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, weight, bias, ctx.eps, ctx.centered = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, weight, bias, *output[1:])


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *backward(grad, ctx.saved_tensors, ctx.eps, ctx.centered, ctx.needs_input_grad[:3]), None, None


norm_op.register_autograd(_backward, setup_context=_save)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Tensor:
    """LayerNorm over the last dimension if `centered`, else RMSNorm."""
    if torch.compiler.is_compiling() or not fusion.on:
        return reference(x, weight, bias, eps, centered)
    is_small = x.numel() <= _SMALL and not torch.is_grad_enabled() and x.dtype == weight.dtype
    if is_small and centered:
        return torch.layer_norm(x, weight.shape, weight, bias, eps)
    if is_small and bias is None:
        return torch.rms_norm(x, weight.shape, weight, eps)
    return norm_op(x, weight, bias, eps, centered)[0]
