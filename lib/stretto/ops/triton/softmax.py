"""Cross-entropy's passes in Triton: one read for the statistics, one read and write for the gradient."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from stretto.ops.softmax import new_statistics

_BLOCK = 4096


def statistics(logits: Tensor, columns: Tensor, cap: float | None = None) -> Tensor:
    result = new_statistics(logits, columns)
    n, local_vocab = logits.shape
    _statistics[(n,)](
        logits, *logits.stride(), columns.contiguous(), result, n, local_vocab, cap, _BLOCK, num_warps=8
    )
    return result


def gradient_(logits: Tensor, columns: Tensor, log_sums: Tensor, cap: float | None = None) -> None:
    n, local_vocab = logits.shape
    _gradient[(n * triton.cdiv(local_vocab, _BLOCK),)](
        logits,
        *logits.stride(),
        columns.contiguous(),
        log_sums.contiguous(),
        local_vocab,
        cap,
        _BLOCK,
        num_warps=8,
    )


@triton.jit
def _tanh(x):
    small = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, small - 1, 1 - small) / (1 + small)


@triton.jit
def _capped(z, CAP: tl.constexpr):
    if CAP is not None:
        z = tl.where(z == -float("inf"), z, CAP * _tanh(z / CAP))
    return z


@triton.jit(do_not_specialize=["n"])  # or it would compile again when the number of targets changes
def _statistics(
    logits,
    row_stride,
    stride,
    columns,
    result,
    n,
    LOCAL_VOCAB: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    wide = result.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    peak = tl.full((), -3e38, wide)  # finite, so that a run of minus infinities sums to 0 and not to NaN
    sums = tl.zeros((BLOCK,), wide)
    for start in range(0, LOCAL_VOCAB, BLOCK):
        i = start + tl.arange(0, BLOCK).to(tl.int64)
        z = _capped(tl.load(logits + i * stride, i < LOCAL_VOCAB, other=-float("inf")).to(wide), CAP)
        new_peak = tl.maximum(peak, tl.max(z))
        sums = sums * tl.exp(peak - new_peak) + tl.exp(z - new_peak)
        peak = new_peak
    tl.store(result + row, peak + tl.log(tl.sum(sums)))
    column = tl.load(columns + row)
    picked = tl.load(logits + column * stride, column >= 0, other=-float("inf")).to(wide)
    tl.store(result + n + row, _capped(picked, CAP))


@triton.jit
def _gradient(
    logits, row_stride, stride, columns, log_sums, local_vocab, CAP: tl.constexpr, BLOCK: tl.constexpr
):
    program, per_row = tl.program_id(0).to(tl.int64), tl.cdiv(local_vocab, BLOCK)
    row, i = program // per_row, program % per_row * BLOCK + tl.arange(0, BLOCK)
    places = logits + row * row_stride + i * stride
    log_sum = tl.load(log_sums + row)
    z = _capped(tl.load(places, i < local_vocab).to(log_sum.dtype), CAP)
    p = tl.exp(z - log_sum)
    p = tl.where(i == tl.load(columns + row), p - 1, p)
    if CAP is not None:
        tanh = tl.maximum(z / CAP, -1.0)  # which padding is below
        p *= 1 - tanh * tanh
    tl.store(places, p.to(logits.dtype.element_ty), i < local_vocab)
