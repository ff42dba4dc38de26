"""Clipping, AdamW and the low-precision copy of the weights, in one pass over memory."""

import math

import torch
from torch import Tensor

from stretto.errors import StrettoError
from stretto.ops.cpu import adamw as cpu
from stretto.ops.dispatch import on_cuda


@torch.no_grad()
def adamw_step_(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    weight: Tensor | None,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    step: int,
    grad_scale: Tensor,
) -> None:
    """Take AdamW step number `step` (from 1) on `grad * grad_scale`, and copy the result to `weight`.

    All tensors are [n], but for the scalar `grad_scale`; if that is not finite, nothing changes.
    `grad` may have any floating type and is only read.
    """
    shapes = {tuple(t.shape) for t in (master, grad, exp_avg, exp_avg_sq, weight) if t is not None}
    if master.dim() != 1 or len(shapes) > 1:
        raise StrettoError(f"AdamW got shapes {sorted(shapes)}. Pass flat tensors of one length.")
    if step < 1:
        raise StrettoError(f"AdamW got step {step}. Count steps from 1.")
    step_op(master, grad, exp_avg, exp_avg_sq, weight, grad_scale, lr, *betas, eps, weight_decay, step)


@torch.library.custom_op("stretto::adamw_step_", mutates_args=("master", "exp_avg", "exp_avg_sq", "weight"))
def step_op(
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
    # Multiplied in and never tested, so that the host does not wait for a GPU that runs this.
    finite = grad_scale.isfinite()
    live = finite.to(master.dtype)
    grad = (grad.to(master.dtype) * grad_scale).masked_fill_(~finite, 0)
    exp_avg.lerp_(grad, live * (1 - beta1))
    exp_avg_sq.lerp_(grad.square_(), live * (1 - beta2))
    deviation = (exp_avg_sq / (1 - beta2**step)).sqrt_().add_(eps).masked_fill_(~finite, math.inf)
    master.mul_(1 - live * (lr * weight_decay)).addcdiv_(exp_avg, deviation, value=-lr / (1 - beta1**step))
    if weight is not None:
        torch.where(finite, master.to(weight.dtype), weight, out=weight)


step_op.register_fake(lambda *arguments: None)
step_op.register_kernel("cpu", cpu.step_)
on_cuda(step_op, "adamw", "step_")
