"""Both norms by LayerNorm's kernels, which keep their statistics and sums in the parameters' type.

The parameters are therefore widened to fp32. torch has no fused RMSNorm for CPUs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    x, width, wide = x.contiguous(), x.shape[-1], torch.promote_types(x.dtype, torch.float32)
    if centered:
        return torch.native_layer_norm(
            x, [width], weight.to(wide), None if bias is None else bias.to(wide), eps
        )
    values = x.to(wide)
    rstd = torch.linalg.vector_norm(values, dim=-1, keepdim=True).square_().div_(width).add_(eps).rsqrt_()
    y = (values * rstd).mul_(weight).to(x.dtype)
    return y if bias is None else y.add_(bias), torch.zeros_like(rstd), rstd


def backward(
    grad: Tensor, saved: Sequence[Any], eps: float, centered: bool, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    x, weight, bias, mean, rstd = saved
    width, wide = x.shape[-1], torch.promote_types(x.dtype, torch.float32)
    grad, weight, bias = grad.contiguous().to(wide), weight.to(wide), None if bias is None else bias.to(wide)
    dx, *rest = torch.ops.aten.native_layer_norm_backward(
        grad, x.contiguous().to(wide), [width], mean, rstd, weight, bias, list(needs)
    )
    if needs[0] and not centered:
        # LayerNorm's kernel serves RMSNorm once the term for the mean is put back.
        dx += rstd * (grad @ weight).unsqueeze(-1) / width
    return dx.to(x.dtype) if needs[0] else None, *rest
