"""The causal convolution in Triton. Shapes are those of `stretto.ops.convolution`.

Each program takes a tile of one row's tokens and channels. `x` may be a part of a wider tensor.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS, _CHANNELS = 32, 64


def forward(tail: Tensor, positions: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    y = x.new_empty(x.shape)
    _forward[_grid(x)](y, *_operands(tail, positions, x, weight))
    last = x[:, max(x.shape[1] - tail.shape[1], 0) :]
    return y, torch.cat([tail[:, last.shape[1] :], last], 1)


def backward(
    grad: Tensor, grad_tail: Tensor, tail: Tensor, positions: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    (batch, seq, channels), operands = x.shape, _operands(tail, positions, x, weight)
    _, positions, _, columns, *_ = operands
    inner, by_tile = x.new_empty(x.shape), columns.new_empty(_grid(x)[0], *columns.shape)
    _through_silu[_grid(x)](inner, by_tile, grad.contiguous(), *operands)
    joined = x.new_empty(batch, tail.shape[1] + seq, channels)
    _to_inputs[_grid(joined)](
        joined,
        inner,
        grad_tail.contiguous(),
        positions,
        columns,
        seq,
        channels,
        len(columns),
        _TOKENS,
        _CHANNELS,
    )
    return joined, by_tile.sum(0).T.to(weight.dtype).contiguous()


def _grid(x: Tensor) -> tuple[int, int]:
    return len(x) * triton.cdiv(x.shape[1], _TOKENS), triton.cdiv(x.shape[2], _CHANNELS)


def _operands(tail: Tensor, positions: Tensor, x: Tensor, weight: Tensor) -> tuple[Any, ...]:
    columns = weight.T.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    sizes = *x.shape[1:], len(columns), _TOKENS, _CHANNELS
    return tail.contiguous(), positions.contiguous(), x, columns, *x.stride(), *sizes


@triton.jit
def _tile(length, TOKENS: tl.constexpr, CHANNELS: tl.constexpr):
    """This program's row, its tokens as a column, and its channels as a row."""
    program, per_row = tl.program_id(0).to(tl.int64), tl.cdiv(length, TOKENS)
    tokens = program % per_row * TOKENS + tl.arange(0, TOKENS)
    return (
        program // per_row,
        tokens[:, None],
        (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :],
    )


@triton.jit
def _read(tail, positions, x, x_row, x_token, x_channel, row, t, c, seq, channels, lag, SIZE: tl.constexpr):
    """The inputs `lag` tokens before the tokens `t`, or zero where those are of another document."""
    allowed = (tl.load(positions + row * seq + t, t < seq, other=-1) >= lag) & (c < channels)
    own = tl.load(x + row * x_row + (t - lag) * x_token + c * x_channel, allowed & (t >= lag), other=0)
    kept = tl.load(tail + ((row + 1) * (SIZE - 1) + t - lag) * channels + c, allowed & (t < lag), other=0)
    return tl.where(t >= lag, own, kept)


@triton.jit
def _convolved(
    tail, positions, x, columns, x_row, x_token, x_channel, row, t, c, seq, channels, SIZE: tl.constexpr
):
    y = tl.zeros((t.shape[0], c.shape[1]), columns.dtype.element_ty)
    for i in tl.static_range(SIZE):
        inputs = _read(
            tail, positions, x, x_row, x_token, x_channel, row, t, c, seq, channels, SIZE - 1 - i, SIZE
        )
        y += inputs.to(y.dtype) * tl.load(columns + i * channels + c, c < channels, other=0)
    return y


@triton.jit(do_not_specialize=["seq"])  # or it would compile again for prompts of other lengths
def _forward(
    result, tail, positions, x, columns, x_row, x_token, x_channel, seq, channels,
    SIZE: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    row, t, c = _tile(seq, TOKENS, CHANNELS)
    y = _convolved(tail, positions, x, columns, x_row, x_token, x_channel, row, t, c, seq, channels, SIZE)
    y = (y * tl.sigmoid(y)).to(result.dtype.element_ty)
    tl.store(result + (row * seq + t) * channels + c, y, (t < seq) & (c < channels))


@triton.jit(do_not_specialize=["seq"])
def _through_silu(
    inner, by_tile, grad, tail, positions, x, columns, x_row, x_token, x_channel, seq, channels,
    SIZE: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The gradient before the activation, and this tile's term of the weight's."""
    row, t, c = _tile(seq, TOKENS, CHANNELS)
    y = _convolved(tail, positions, x, columns, x_row, x_token, x_channel, row, t, c, seq, channels, SIZE)
    places, within, gate = (row * seq + t) * channels + c, (t < seq) & (c < channels), tl.sigmoid(y)
    passed = tl.load(grad + places, within, other=0).to(y.dtype) * gate * (1 + y * (1 - gate))
    tl.store(inner + places, passed.to(inner.dtype.element_ty), within)
    by_tile += tl.program_id(0).to(tl.int64) * SIZE * channels
    for i in tl.static_range(SIZE):
        inputs = _read(
            tail, positions, x, x_row, x_token, x_channel, row, t, c, seq, channels, SIZE - 1 - i, SIZE
        )
        tl.store(by_tile + i * channels + c, tl.sum(passed * inputs.to(y.dtype), 0)[None, :], c < channels)


@triton.jit(do_not_specialize=["seq"])
def _to_inputs(
    joined, inner, grad_tail, positions, columns, seq, channels,
    SIZE: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The gradient of the tail and `x` joined."""
    length = seq + SIZE - 1
    row, s, c = _tile(length, TOKENS, CHANNELS)
    within = (s < length) & (c < channels)
    total = tl.load(grad_tail + (row * (SIZE - 1) + s - seq) * channels + c, within & (s >= seq), other=0)
    total = total.to(columns.dtype.element_ty)
    for i in tl.static_range(SIZE):
        t = s - i
        allowed = tl.load(positions + row * seq + t, (t >= 0) & (t < seq), other=-1) >= SIZE - 1 - i
        passed = tl.load(inner + (row * seq + t) * channels + c, allowed & within, other=0)
        total += passed.to(total.dtype) * tl.load(columns + i * channels + c, c < channels, other=0)
    tl.store(joined + (row * length + s) * channels + c, total.to(joined.dtype.element_ty), within)
