"""AdamW by torch's fused kernel, one block at a time."""

import torch
from torch import Tensor

_BLOCK = 1 << 17  # elements that stay in the cache from the scaling to the copy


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
