"""A linear layer whose three matmuls run in fp8, with one scale per tensor.

Unlike the other kernels, this is no opaque op. Inside a compiled sublayer the compiler sees each
maximum and cast, and fuses them into the norm or activation that made the values.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.errors import StrettoError

_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2  # gradients need range more than precision
_ALIGNMENT = 16  # cuBLAS takes no other sizes in fp8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for x [..., in], weight [out, in] and bias [out], of any sizes."""
    if x.numel() == 0 or weight.numel() == 0:
        return F.linear(x, weight, bias)
    device = x.device.type
    autocast = not x.is_meta and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
    tokens, outputs = x.reshape(-1, x.shape[-1]), weight.shape[0]
    y = _Linear.apply(_aligned(tokens), _aligned(weight), dtype)
    y = y[: tokens.shape[0], :outputs].reshape(*x.shape[:-1], outputs)
    return y.contiguous() if bias is None else y + bias.to(dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        x_scale, weight_scale = _scale(x, _VALUES), _scale(weight, _VALUES)
        x8, weight8 = _cast(x, x_scale, _VALUES), _cast(weight, weight_scale, _VALUES)
        # The input is kept in fp8, at half the size. The weight is cast again later: a kept copy
        # would cost memory for every slice, and undo the sharding of ZeRO-3.
        ctx.dtypes = x.dtype, weight.dtype
        ctx.save_for_backward(x8 if weight.requires_grad else None, x_scale, weight, weight_scale)
        return _matmul(x8, x_scale, weight8, weight_scale, dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        if torch.is_grad_enabled():
            raise StrettoError("fp8 layers have no second derivative. Turn fp8 off to use create_graph=True.")
        x8, x_scale, weight, weight_scale = ctx.saved_tensors
        scale = _scale(grad, _GRADIENTS)
        grad8 = _cast(grad, scale, _GRADIENTS)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _matmul(
                grad8, scale, _cast(weight.T, weight_scale, _VALUES), weight_scale, ctx.dtypes[0]
            )
        if ctx.needs_input_grad[1]:
            grad_weight = _matmul(grad8.T, scale, x8.T, x_scale, ctx.dtypes[1])
        return grad_x, grad_weight, None


def _aligned(matrix: Tensor) -> Tensor:
    rows, columns = (-size % _ALIGNMENT for size in matrix.shape)
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def _scale(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The least power of two that brings `x` into the range of `dtype`; not finite if `x` is not.

    A power of two changes no mantissa, so how a value rounds does not depend on its slice or shard.
    """
    # Row by row, the maximum fuses with whatever made `x`; at once, a gate's gradient would be read again.
    least = x.abs().amax(1).amax().float() / torch.finfo(dtype).max
    return least.clamp(min=torch.finfo(torch.float32).tiny).log2().ceil().exp2()


def _cast(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.float() * scale.reciprocal()).to(dtype)


def _matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, fast: bool = False
) -> Tensor:
    """`(a * a_scale) @ (b * b_scale).T`. `fast` sums in less than fp32, too little for a sum over tokens."""
    # cuBLAS wants the summed dimension to be the contiguous one in both factors.
    return torch._scaled_mm(
        a.contiguous(), b.contiguous().T, a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast
    )
