"""Cross-entropy's passes over the logits, a few rows at a time."""

import math

import torch
from torch import Tensor

_BLOCK = 1 << 17  # elements that stay in the cache between operations


def statistics(logits: Tensor, columns: Tensor, cap: float | None = None) -> Tensor:
    result = logits.new_empty(2, len(logits), dtype=torch.promote_types(logits.dtype, torch.float32))
    rows = _rows_in_cache(logits)
    for block, out in zip(logits.split(rows), result[0].split(rows), strict=True):
        block = _capped(block, cap)[0] if cap else block
        peak = block.amax(1, keepdim=True).to(result.dtype).nan_to_num_(math.nan, 0, 0)
        torch.add(_exp_(block - peak).sum(1).log_(), peak[:, 0], out=out)
    picked = logits.gather(1, columns.clamp(min=0)[:, None])[:, 0].where(columns >= 0, -math.inf)
    result[1] = _capped(picked, cap)[0] if cap else picked
    return result


def gradient_(logits: Tensor, columns: Tensor, log_sums: Tensor, cap: float | None = None) -> None:
    rows = _rows_in_cache(logits)
    minus_one = -(columns >= 0).to(log_sums.dtype)
    pieces = (t[:, None].split(rows) for t in (log_sums, columns.clamp(min=0), minus_one))
    for block, log_sum, column, change in zip(logits.split(rows), *pieces, strict=True):
        values, tanh = _capped(block, cap) if cap else (block.to(log_sums.dtype), None)
        gradient = _exp_(values.sub_(log_sum)).scatter_add_(1, column, change)
        block.copy_(gradient if tanh is None else torch.ops.aten.tanh_backward(gradient, tanh))


def _capped(logits: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """The capped logits in at least fp32, and the tanh that they are a multiple of."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    tanh = (logits * (1 / cap)).tanh_()
    values = tanh * cap
    # Few blocks have padding, and a mask is several times slower than a minimum.
    return values if logits.amin() > -math.inf else values.masked_fill_(logits.isneginf(), -math.inf), tanh


def _exp_(x: Tensor) -> Tensor:
    return x.mul_(math.log2(math.e)).exp2_()  # torch's exp calls MKL, which is slow on some CPUs


def _rows_in_cache(logits: Tensor) -> int:
    return math.ceil(_BLOCK / logits.shape[1])
