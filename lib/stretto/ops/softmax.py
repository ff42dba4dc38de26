"""The two passes over a chunk of logits that cross-entropy makes, before and after its collective.

`logits` is [n, v], one rank's columns. `columns` [n] holds each row's target, or -1 where it is elsewhere.
"""

import math

import torch
from torch import Tensor

from stretto.ops.dispatch import on_cuda

_BLOCK = 1 << 17  # elements that stay in a CPU's cache between operations


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that softmax and sums are computed in."""
    return torch.promote_types(dtype, torch.float32)


def _exp_(x: Tensor) -> Tensor:
    return x.mul_(math.log2(math.e)).exp2_()  # torch's exp calls MKL, which is slow on some CPUs


def _rows_in_cache(logits: Tensor) -> int:
    return math.ceil(_BLOCK / logits.shape[1])


@torch.library.custom_op("stretto::softmax_statistics", mutates_args=())
def statistics(logits: Tensor, columns: Tensor) -> Tensor:
    """[2, n]: each row's log-sum-exp, and its target's logit or minus infinity."""
    result = new_statistics(logits, columns)
    rows = _rows_in_cache(logits)
    for block, out in zip(logits.split(rows), result[0].split(rows), strict=True):
        peak = block.amax(1, keepdim=True).to(result.dtype).nan_to_num_(math.nan, 0, 0)
        torch.add(_exp_(block - peak).sum(1).log_(), peak[:, 0], out=out)
    result[1] = logits.gather(1, columns.clamp(min=0)[:, None])[:, 0].where(columns >= 0, -math.inf)
    return result


@statistics.register_fake
def new_statistics(logits: Tensor, columns: Tensor) -> Tensor:
    return logits.new_empty(2, logits.shape[0], dtype=wide(logits.dtype))


@torch.library.custom_op("stretto::softmax_gradient_", mutates_args=("logits",))
def gradient_(logits: Tensor, columns: Tensor, log_sums: Tensor) -> None:
    """Overwrite the logits with `exp(logits - log_sums)`, less one at the targets. `log_sums` is [n]."""
    rows = _rows_in_cache(logits)
    minus_one = -(columns >= 0).to(log_sums.dtype)
    pieces = (t[:, None].split(rows) for t in (log_sums, columns.clamp(min=0), minus_one))
    for block, log_sum, column, change in zip(logits.split(rows), *pieces, strict=True):
        block.copy_(_exp_(block.to(log_sums.dtype).sub_(log_sum)).scatter_add_(1, column, change))


gradient_.register_fake(lambda *arguments: None)
on_cuda(statistics, "softmax", "statistics")
on_cuda(gradient_, "softmax", "gradient_")
