"""AdamW in Triton: each tensor is read once and written once."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import math

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def step_(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    weight: Tensor | None,
    grad_scale: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    step: int,
) -> None:
    tensors = master, grad, exp_avg, exp_avg_sq, weight
    _step[(triton.cdiv(len(master), _BLOCK),)](
        *tensors,
        *(1 if t is None else t.stride(0) for t in tensors),  # Triton compiles a stride of 1 away
        grad_scale,
        len(master),
        # The kernel's numbers are fp32, in which 1 - 0.999 would keep only four digits.
        decay=lr * weight_decay,
        gain1=1 - beta1,
        gain2=1 - beta2,
        step_size=lr / (1 - beta1**step),
        unbias=1 / math.sqrt(1 - beta2**step),
        eps=eps,
        BLOCK=_BLOCK,
        num_warps=8,
    )


@triton.jit
def _step(
    master, grad, exp_avg, exp_avg_sq, weight,
    master_stride, grad_stride, exp_avg_stride, exp_avg_sq_stride, weight_stride,
    grad_scale, n, decay, gain1, gain2, step_size, unbias, eps, BLOCK: tl.constexpr,
):  # fmt: skip
    scale = tl.load(grad_scale)
    if not tl.abs(scale) < float("inf"):  # NaN too
        return
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = i < n
    p = tl.load(master + i * master_stride, live)
    g = tl.load(grad + i * grad_stride, live).to(p.dtype) * scale
    m = tl.load(exp_avg + i * exp_avg_stride, live)
    v = tl.load(exp_avg_sq + i * exp_avg_sq_stride, live)
    m += gain1 * (g - m)
    v += gain2 * (g * g - v)
    p -= decay * p + step_size * m / (tl.sqrt(v) * unbias + eps)
    tl.store(master + i * master_stride, p, live)
    tl.store(exp_avg + i * exp_avg_stride, m, live)
    tl.store(exp_avg_sq + i * exp_avg_sq_stride, v, live)
    if weight is not None:
        tl.store(weight + i * weight_stride, p.to(weight.dtype.element_ty), live)
