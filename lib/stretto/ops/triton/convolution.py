"""The causal convolution in Triton. Shapes are those of `stretto.ops.convolution`.

Each program takes a tile of one row's tokens and channels. `x` may be some columns of a wider matrix. Its
STRIDE is a constant, so that loads are as wide as it allows.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_HEIGHT, _WIDTH = tl.constexpr(32), tl.constexpr(64)  # of a tile


def forward(tail: Tensor, positions: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    y = x.new_empty(x.shape)
    _forward[_grid(x)](y, *_operands(tail, positions, x, weight))
    last = x[:, max(x.shape[1] - tail.shape[1], 0) :]
    return y, torch.cat([tail[:, last.shape[1] :], last], 1)


def backward(
    grad: Tensor, grad_tail: Tensor, tail: Tensor, positions: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    operands = _operands(tail, positions, x, weight)
    _, _, positions, columns, seq, channels, size, _ = operands
    inner, by_tile = x.new_empty(x.shape), columns.new_empty(_grid(x)[0], size, channels)
    _through_silu[_grid(x)](inner, by_tile, grad.contiguous(), *operands)
    joined = x.new_empty(len(x), size - 1 + seq, channels)
    _to_inputs[_grid(joined)](joined, inner, grad_tail.contiguous(), positions, columns, seq, channels, size)
    return joined, by_tile.sum(0).T.to(weight.dtype).contiguous()


def _grid(x: Tensor) -> tuple[int, int]:
    return len(x) * triton.cdiv(x.shape[1], _HEIGHT.value), triton.cdiv(x.shape[2], _WIDTH.value)


def _operands(tail: Tensor, positions: Tensor, x: Tensor, weight: Tensor) -> tuple[Any, ...]:
    columns = weight.T.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    tokens = (x if x.stride(2) == 1 else x.contiguous()).flatten(0, 1)
    sizes = *x.shape[1:], len(columns), tokens.stride(0)
    return tail.contiguous(), tokens, positions.contiguous(), columns, *sizes


@triton.jit
def _tile(length):
    """This program's row, its tokens as a column, and its channels as a row."""
    program, per_row = tl.program_id(0).to(tl.int64), tl.cdiv(length, _HEIGHT)
    tokens = program % per_row * _HEIGHT + tl.arange(0, _HEIGHT)
    channels = tl.program_id(1) * _WIDTH + tl.arange(0, _WIDTH)
    return program // per_row, tokens[:, None], channels[None, :]


@triton.jit
def _read(tail, x, positions, seq, lag, CHANNELS: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr):
    """The inputs `lag` tokens before the tile's, or zero where those are of another document."""
    row, t, c = _tile(seq)
    allowed = (tl.load(positions + row * seq + t, t < seq, other=-1) >= lag) & (c < CHANNELS)
    own = tl.load(x + (row * seq + t - lag) * STRIDE + c, allowed & (t >= lag), other=0)
    kept = tl.load(tail + ((row + 1) * (SIZE - 1) + t - lag) * CHANNELS + c, allowed & (t < lag), other=0)
    return tl.where(t >= lag, own, kept)


@triton.jit
def _convolved(
    tail, x, positions, columns, seq, CHANNELS: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr
):
    _, _, c = _tile(seq)
    y = tl.zeros((_HEIGHT, _WIDTH), columns.dtype.element_ty)
    for i in tl.static_range(SIZE):
        inputs = _read(tail, x, positions, seq, SIZE - 1 - i, CHANNELS, SIZE, STRIDE)
        y += inputs.to(y.dtype) * tl.load(columns + i * CHANNELS + c, c < CHANNELS, other=0)
    return y


@triton.jit(do_not_specialize=["seq"])  # or it would compile again for prompts of other lengths
def _forward(
    result, tail, x, positions, columns, seq, CHANNELS: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr
):
    row, t, c = _tile(seq)
    y = _convolved(tail, x, positions, columns, seq, CHANNELS, SIZE, STRIDE)
    y = (y * tl.sigmoid(y)).to(result.dtype.element_ty)
    tl.store(result + (row * seq + t) * CHANNELS + c, y, (t < seq) & (c < CHANNELS))


@triton.jit(do_not_specialize=["seq"])
def _through_silu(
    inner, by_tile, grad, tail, x, positions, columns, seq,
    CHANNELS: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    """The gradient before the activation, and this tile's term of the weight's."""
    row, t, c = _tile(seq)
    y = _convolved(tail, x, positions, columns, seq, CHANNELS, SIZE, STRIDE)
    places, within, gate = (row * seq + t) * CHANNELS + c, (t < seq) & (c < CHANNELS), tl.sigmoid(y)
    passed = tl.load(grad + places, within, other=0).to(y.dtype) * gate * (1 + y * (1 - gate))
    tl.store(inner + places, passed.to(inner.dtype.element_ty), within)
    by_tile += tl.program_id(0).to(tl.int64) * SIZE * CHANNELS
    for i in tl.static_range(SIZE):
        inputs = _read(tail, x, positions, seq, SIZE - 1 - i, CHANNELS, SIZE, STRIDE)
        tl.store(by_tile + i * CHANNELS + c, tl.sum(passed * inputs.to(y.dtype), 0)[None, :], c < CHANNELS)


@triton.jit(do_not_specialize=["seq"])
def _to_inputs(joined, inner, grad_tail, positions, columns, seq, CHANNELS: tl.constexpr, SIZE: tl.constexpr):
    """The gradient of the tail and `x` joined."""
    length = seq + SIZE - 1
    row, s, c = _tile(length)
    within = (s < length) & (c < CHANNELS)
    total = tl.load(grad_tail + (row * (SIZE - 1) + s - seq) * CHANNELS + c, within & (s >= seq), other=0)
    total = total.to(columns.dtype.element_ty)
    for i in tl.static_range(SIZE):
        t = s - i
        allowed = tl.load(positions + row * seq + t, (t >= 0) & (t < seq), other=-1) >= SIZE - 1 - i
        passed = tl.load(inner + (row * seq + t) * CHANNELS + c, allowed & within, other=0)
        total += passed.to(total.dtype) * tl.load(columns + i * CHANNELS + c, c < CHANNELS, other=0)
    tl.store(joined + (row * length + s) * CHANNELS + c, total.to(joined.dtype.element_ty), within)
