"""The two passes over a chunk of logits that cross-entropy makes, before and after its collective.

`logits` is [n, v], one rank's columns. `columns` [n] holds each row's target, or -1 where it is elsewhere.
With a soft `cap`, the softmax is of the capped logits. Minus infinity is padding, and is not capped.
"""

import math

import torch
from torch import Tensor

from stretto.ops.cpu import softmax as cpu
from stretto.ops.dispatch import on_cuda


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that softmax and sums are computed in."""
    return torch.promote_types(dtype, torch.float32)


def capped(x: Tensor, cap: float | None) -> Tensor:
    """`x`, held smoothly between `-cap` and `cap`."""
    return (x / cap).tanh() * cap if cap else x


def cap_slope(capped_x: Tensor, cap: float) -> Tensor:
    """The derivative of `capped`, from its result."""
    return 1 - (capped_x / cap).square()


def _widened(logits: Tensor, cap: float | None) -> Tensor:
    logits = logits.to(wide(logits.dtype))
    return logits.where(logits.isneginf(), capped(logits, cap)) if cap else logits


@torch.library.custom_op("stretto::softmax_statistics", mutates_args=())
def statistics(logits: Tensor, columns: Tensor, cap: float | None = None) -> Tensor:
    """[2, n]: each row's log-sum-exp, and its target's logit or minus infinity."""
    logits = _widened(logits, cap)
    picked = logits.gather(1, columns.clamp(min=0)[:, None])[:, 0].where(columns >= 0, -math.inf)
    return torch.stack([logits.logsumexp(1), picked])


@statistics.register_fake
def new_statistics(logits: Tensor, columns: Tensor, cap: float | None = None) -> Tensor:
    return logits.new_empty(2, logits.shape[0], dtype=wide(logits.dtype))


@torch.library.custom_op("stretto::softmax_gradient_", mutates_args=("logits",))
def gradient_(logits: Tensor, columns: Tensor, log_sums: Tensor, cap: float | None = None) -> None:
    """Overwrite the logits with their gradient. `log_sums` is [n].

    That is `exp(logits - log_sums)`, less one at the targets, times the slope of the cap.
    """
    values = _widened(logits, cap)
    probabilities = (values - log_sums[:, None]).exp_()
    ones = (columns >= 0).to(probabilities.dtype)[:, None]
    gradient = probabilities.scatter_add_(1, columns.clamp(min=0)[:, None], -ones)
    logits.copy_(gradient * cap_slope(values.clamp(min=-cap), cap) if cap else gradient)


gradient_.register_fake(lambda *arguments: None)
statistics.register_kernel("cpu", cpu.statistics)
gradient_.register_kernel("cpu", cpu.gradient_)
on_cuda(statistics, "softmax", "statistics")
on_cuda(gradient_, "softmax", "gradient_")
