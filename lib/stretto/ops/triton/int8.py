"""The int8 wire format in Triton. A program takes a tile of blocks and rotates it on the tensor cores."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stretto.ops import int8

_BLOCK, _LEVELS, _SMALLEST_SCALE = map(tl.constexpr, (int8.BLOCK, int8.LEVELS, int8.SMALLEST_SCALE))
_TILE = tl.constexpr(128)  # blocks in a program


def encode(x: Tensor) -> Tensor:
    packet = int8.new_packet(x)
    precision = "tf32" if x.itemsize == 2 else "ieee"  # tf32 holds 16-bit values exactly
    _encode[_grid(x)](x.contiguous(), packet, x.shape[-1], packet.shape[-1], precision, num_warps=8)
    return packet


def decode(packet: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    out = int8.new_values(packet, n, dtype)
    _decode[_grid(out)](packet.contiguous(), out, n, packet.shape[-1], TERMS=1, num_warps=8)
    return out


def decode_sum(packets: Tensor, n: int) -> Tensor:
    out = int8.new_sum(packets, n)
    _decode[_grid(out)](packets.contiguous(), out, n, packets.shape[-1], TERMS=len(packets), num_warps=8)
    return out


def _grid(values: Tensor) -> tuple[int]:
    *rows, n = values.shape
    return (math.prod(rows) * triton.cdiv(int8.block_count(n), _TILE.value),)


@triton.jit
def _tile(n):
    """This program's row, its blocks [tile], their places in the row [tile, 64], and the blocks in a row."""
    blocks = tl.cdiv(tl.cast(n, tl.int64), _BLOCK)
    program, per_row = tl.program_id(0).to(tl.int64), tl.cdiv(blocks, _TILE)
    block = program % per_row * _TILE + tl.arange(0, _TILE)
    return program // per_row, block, block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :], blocks


@triton.jit
def _hadamard():
    """Entry (i, j) is -1 where i & j has an odd number of bits. Bit k of 0x96 is the parity of k."""
    bits = tl.arange(0, _BLOCK)[:, None] & tl.arange(0, _BLOCK)[None, :]
    return tl.where((0x96 >> ((bits ^ (bits >> 3)) & 7)) & 1 == 1, -1.0, 1.0)


@triton.jit
def _encode(x, packet, n, size, PRECISION: tl.constexpr):
    row, block, i, blocks = _tile(n)
    values = tl.load(x + row * n + i, i < n, other=0.0).to(tl.float32)
    rotated = tl.dot(values, _hadamard() / _BLOCK, input_precision=PRECISION)
    # tl.max skips NaN, but a NaN has by now spread to all of its block.
    scale = tl.max(tl.abs(rotated), 1) / _LEVELS
    scale = tl.maximum(scale, _SMALLEST_SCALE, propagate_nan=tl.PropagateNan.ALL).to(tl.bfloat16)
    # Adding 1.5 * 2**23 rounds to the nearest integer, and leaves that in the lowest bits.
    codes = (rotated * (1 / scale.to(tl.float32))[:, None] + 12582912.0).to(tl.int32, bitcast=True)
    packet += row * size
    tl.store(packet + i, codes.to(tl.uint8), block[:, None] < blocks)
    scales = (packet + blocks * _BLOCK).to(tl.pointer_type(tl.int16))
    scale_bits = tl.where(block < blocks, scale.to(tl.int16, bitcast=True), 0)
    tl.store(scales + block, scale_bits, blocks * _BLOCK + 2 * block < size)  # and the filler


@triton.jit
def _decode(packets, out, n, size, TERMS: tl.constexpr):
    """Row r of `out` is the sum of TERMS packets, from packet r * TERMS."""
    row, block, i, blocks = _tile(n)
    hadamard = _hadamard().to(tl.float16)
    total = tl.zeros((_TILE, _BLOCK), tl.float32)
    for term in range(TERMS):
        packet = packets + (row * TERMS + term) * size
        codes = tl.load(packet + i, block[:, None] < blocks, other=0).to(tl.int8, bitcast=True)
        scales = packet + blocks * _BLOCK + 2 * block  # read by the byte, as a packet may lie at any address
        low = tl.load(scales, block < blocks, other=0).to(tl.uint32)
        high = tl.load(scales + 1, block < blocks, other=0).to(tl.uint32)
        scale = (high << 24 | low << 16).to(tl.float32, bitcast=True)
        total += tl.dot(codes.to(tl.float16), hadamard) * scale[:, None]
    tl.store(out + row * n + i, total.to(out.dtype.element_ty), i < n)
