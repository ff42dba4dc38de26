"""Cross-entropy's passes over the logits, a few rows at a time."""

import math

import torch
from torch import Tensor

_BLOCK = 1 << 17  # elements that stay in the cache between operations


def statistics(logits: Tensor, columns: Tensor) -> Tensor:
    result = logits.new_empty(2, len(logits), dtype=torch.promote_types(logits.dtype, torch.float32))
    rows = _rows_in_cache(logits)
    for block, out in zip(logits.split(rows), result[0].split(rows), strict=True):
        peak = block.amax(1, keepdim=True).to(result.dtype).nan_to_num_(math.nan, 0, 0)
        torch.add(_exp_(block - peak).sum(1).log_(), peak[:, 0], out=out)
    result[1] = logits.gather(1, columns.clamp(min=0)[:, None])[:, 0].where(columns >= 0, -math.inf)
    return result


def gradient_(logits: Tensor, columns: Tensor, log_sums: Tensor) -> None:
    rows = _rows_in_cache(logits)
    minus_one = -(columns >= 0).to(log_sums.dtype)
    pieces = (t[:, None].split(rows) for t in (log_sums, columns.clamp(min=0), minus_one))
    for block, log_sum, column, change in zip(logits.split(rows), *pieces, strict=True):
        block.copy_(_exp_(block.to(log_sums.dtype).sub_(log_sum)).scatter_add_(1, column, change))


def _exp_(x: Tensor) -> Tensor:
    return x.mul_(math.log2(math.e)).exp2_()  # torch's exp calls MKL, which is slow on some CPUs


def _rows_in_cache(logits: Tensor) -> int:
    return math.ceil(_BLOCK / logits.shape[1])
