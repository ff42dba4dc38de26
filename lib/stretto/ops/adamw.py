"""Clipping, AdamW and the low-precision copy of the weights, in one pass over memory."""

import torch
from torch import Tensor

from stretto.errors import StrettoError
from stretto.ops.dispatch import on_cuda

_BLOCK = 1 << 17  # elements that stay in a CPU's cache from the scaling to the copy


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
    _step(master, grad, exp_avg, exp_avg_sq, weight, grad_scale, lr, *betas, eps, weight_decay, step)


@torch.library.custom_op("stretto::adamw_step_", mutates_args=("master", "exp_avg", "exp_avg_sq", "weight"))
def _step(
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
    if not grad_scale.isfinite():
        return
    steps = [torch.full((), step, dtype=torch.float32, device=master.device)]
    scratch = master.new_empty(min(_BLOCK, len(master)))
    for start in range(0, len(master), _BLOCK):
        block = slice(start, start + _BLOCK)
        state = master[block], exp_avg[block], exp_avg_sq[block]
        p, m, v = dense = [t.contiguous() for t in state]  # torch's kernel ignores strides
        g = scratch[: len(p)].copy_(grad[block]).mul_(grad_scale)
        torch._fused_adamw_(
            [p], [g], [m], [v], [], steps,
            lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay,
            amsgrad=False, maximize=False,
        )  # fmt: skip
        for old, new in zip(state, dense, strict=True):
            old.copy_(new)  # free where the two are one
        if weight is not None:
            weight[block] = p


_step.register_fake(lambda *arguments: None)
on_cuda(_step, "adamw", "step_")
