"""LayerNorm and RMSNorm as one op whose derivatives are right at every order.

torch's own LayerNorm treats its statistics as constants from the third derivative on.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stretto.ops.derivatives import differentiate

aten = torch.ops.aten
_SMALL = (
    2**15
)  # up to this many values, as in decoding, calling an op written in Python costs more than the work


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Tensor:
    """The plain formula, which the compiler can fuse with its neighbours."""
    y = x.to(_wide(x))
    if centered:
        y = y - y.mean(-1, keepdim=True)
    y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return (y if bias is None else y + bias).to(x.dtype)


def _for_kernel(parameter: Tensor, x: Tensor) -> Tensor:
    # The CPU kernel keeps its statistics in the parameters' type; the CUDA kernel wants one type.
    return parameter.to(_wide(x) if x.is_cpu else x.dtype)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise `x [..., width]`, outside autograd. Returns the result, mean and 1/deviation `[..., 1]`."""
    x, width = x.contiguous(), x.shape[-1:]
    if centered:
        bias = None if bias is None else _for_kernel(bias, x)
        return torch.native_layer_norm(x, width, _for_kernel(weight, x), bias, eps)
    if x.is_cuda:
        y, rstd = aten._fused_rms_norm(x, width, _for_kernel(weight, x), eps)
    else:
        wide = x.to(_wide(x))
        rstd = (
            torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(width[0]).add_(eps).rsqrt_()
        )
        y = (wide * rstd).mul_(weight).to(x.dtype)
    return y if bias is None else y.add_(bias), torch.zeros_like(rstd), rstd


def backward(
    grad: Tensor, saved: Sequence[Any], eps: float, centered: bool, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    """Gradients for x, weight and bias, from `saved = (x, weight, bias, mean, rstd)`."""
    x, weight, bias, mean, rstd = saved
    grad = grad.to(x.dtype)
    if torch.is_grad_enabled():
        return differentiate(
            lambda x, w, b: reference(x, w, b, eps, centered), (x, weight, bias), grad, needs
        )
    x, grad, weight, width = x.contiguous(), grad.contiguous(), _for_kernel(weight, x), x.shape[-1:]
    if x.is_cuda and not centered:
        grads = aten._fused_rms_norm_backward(grad, x, width, rstd, weight, list(needs[:2]))
        return *grads, grad.reshape(-1, *width).sum(0) if needs[2] else None
    bias, dtype = None if bias is None else _for_kernel(bias, x), x.dtype
    # Given bf16, the CPU kernel would also add up the parameters' gradients in bf16.
    x, grad = x.to(weight.dtype), grad.to(weight.dtype)
    dx, *rest = aten.native_layer_norm_backward(grad, x, width, mean, rstd, weight, bias, list(needs))
    if needs[0] and not centered:
        # LayerNorm's fused kernel serves RMSNorm once the term for the mean is put back.
        dx += rstd * (grad @ weight).unsqueeze(-1) / width[0]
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


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Tensor:
    """LayerNorm over the last dimension if `centered`, else RMSNorm."""
    if torch.compiler.is_compiling():
        return reference(x, weight, bias, eps, centered)
    if (
        x.numel() <= _SMALL
        and not torch.is_grad_enabled()
        and x.dtype == weight.dtype
        and (centered or bias is None)
    ):
        width = weight.shape
        return (
            torch.layer_norm(x, width, weight, bias, eps)
            if centered
            else torch.rms_norm(x, width, weight, eps)
        )
    return norm_op(x, weight, bias, eps, centered)[0]
