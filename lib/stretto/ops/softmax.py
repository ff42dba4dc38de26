"""The two passes over a chunk of logits that cross-entropy makes, before and after its collective.

`logits` is [n, v], one rank's columns. `columns` [n] holds each row's target, or -1 where it is elsewhere.
"""

import math

import torch
from torch import Tensor

from stretto.ops.cpu import softmax as cpu
from stretto.ops.dispatch import on_cuda


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that softmax and sums are computed in."""
    return torch.promote_types(dtype, torch.float32)


@torch.library.custom_op("stretto::softmax_statistics", mutates_args=())
def statistics(logits: Tensor, columns: Tensor) -> Tensor:
    """[2, n]: each row's log-sum-exp, and its target's logit or minus infinity."""
    logits = logits.to(wide(logits.dtype))
    picked = logits.gather(1, columns.clamp(min=0)[:, None])[:, 0].where(columns >= 0, -math.inf)
    return torch.stack([logits.logsumexp(1), picked])


@statistics.register_fake
def new_statistics(logits: Tensor, columns: Tensor) -> Tensor:
    return logits.new_empty(2, logits.shape[0], dtype=wide(logits.dtype))


@torch.library.custom_op("stretto::softmax_gradient_", mutates_args=("logits",))
def gradient_(logits: Tensor, columns: Tensor, log_sums: Tensor) -> None:
    """Overwrite the logits with `exp(logits - log_sums)`, less one at the targets. `log_sums` is [n]."""
    probabilities = (logits - log_sums[:, None]).exp_()
    ones = (columns >= 0).to(probabilities.dtype)[:, None]
    logits.copy_(probabilities.scatter_add_(1, columns.clamp(min=0)[:, None], -ones))


gradient_.register_fake(lambda *arguments: None)
statistics.register_kernel("cpu", cpu.statistics)
gradient_.register_kernel("cpu", cpu.gradient_)
on_cuda(statistics, "softmax", "statistics")
on_cuda(gradient_, "softmax", "gradient_")
