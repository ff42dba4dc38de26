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


def gain(weight: Tensor, zero_centered: bool) -> Tensor:
    """What the normed values are multiplied by. In bf16, 1 + weight would lose most of a small weight."""
    return 1 + weight.to(_wide(weight)) if zero_centered else weight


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
    dtype, width = x.dtype, x.shape[-1:]
    x, weight = _in_one_type(x, weight)
    if centered:
        bias = None if bias is None else bias.to(x.dtype)
        y, mean, rstd = torch.native_layer_norm(x, width, weight, bias, eps)
        return y.to(dtype), mean, rstd
    y, rstd = aten._fused_rms_norm(x, width, weight, eps)
    return (y if bias is None else y.add_(bias)).to(dtype), torch.zeros_like(rstd), rstd


def _in_one_type(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """As torch's kernels want them. The type is the wider one, so that a gain in fp32 is not rounded."""
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return x.contiguous().to(dtype), weight.to(dtype)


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
    if not (centered or x.is_cuda):  # few other back ends have RMSNorm's backward kernel
        return _reference_backward(grad, saved, eps, centered, needs)
    dtype, width = x.dtype, x.shape[-1:]
    x, weight = _in_one_type(x, weight)
    grad = grad.contiguous().to(x.dtype)
    if centered:
        bias = None if bias is None else bias.to(x.dtype)
        dx, *rest = aten.native_layer_norm_backward(grad, x, width, mean, rstd, weight, bias, list(needs))
    else:
        dx, grad_weight = aten._fused_rms_norm_backward(grad, x, width, rstd, weight, list(needs[:2]))
        rest = [grad_weight, grad.reshape(-1, *width).sum(0) if needs[2] else None]
    return dx.to(dtype) if needs[0] else None, *rest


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


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    zero_centered: bool = False,
) -> Tensor:
    """LayerNorm over the last dimension if `centered`, else RMSNorm.

    The result is multiplied by `weight`, if there is one, or with `zero_centered` by 1 + `weight`.
    """
    weight = x.new_ones(x.shape[-1]) if weight is None else gain(weight, zero_centered)
    if torch.compiler.is_compiling() or not fusion.on:
        return reference(x, weight, bias, eps, centered)
    is_small = x.numel() <= _SMALL and not torch.is_grad_enabled()
    if is_small and x.dtype == weight.dtype:
        if centered:
            return torch.layer_norm(x, weight.shape, weight, bias, eps)
        if bias is None:
            return torch.rms_norm(x, weight.shape, weight, eps)
    elif is_small and zero_centered and not centered and bias is None:
        return torch.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)
    return norm_op(x, weight, bias, eps, centered)[0]
