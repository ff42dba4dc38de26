"""An 8-bit wire format: blocks of 64 values, rotated by a Hadamard matrix, with one scale each.

The rotation spreads an outlier over its block, where it would otherwise set the step for 63 small
values. A packet is the int8 codes, then the bf16 scales, then zeros up to a multiple of 16 bytes.
A NaN or an infinity makes its block's scale, and so the whole decoded block, non-finite.

Decoding rotates the integer codes, which is exact in any order of summation, and scales them
afterwards. Every rank therefore gets the same bits from a packet.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.errors import StrettoError
from stretto.ops.cpu import int8 as cpu
from stretto.ops.dispatch import on_cpu, on_cuda

BLOCK = 64
LEVELS = 127  # a bf16 scale is at most 1/256 too small, so a code still rounds to no more than this
SMALLEST_SCALE = torch.finfo(torch.bfloat16).tiny

_HADAMARD = torch.tensor(
    [[(-1) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)],
    dtype=torch.int8,
    device="cpu",
)


def block_count(n: int) -> int:
    return (n + BLOCK - 1) // BLOCK


def encoded_size(n: int) -> int:
    """The bytes in a packet of `n` values."""
    return (block_count(n) * (BLOCK + 2) + 15) // 16 * 16


def new_packet(x: Tensor) -> Tensor:
    """Room for the encoding of `x`."""
    return x.new_empty(*x.shape[:-1], encoded_size(x.shape[-1]), dtype=torch.uint8)


def new_values(packet: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    """Room for the decoding of `packet`."""
    _check(packet, n)
    return packet.new_empty(*packet.shape[:-1], n, dtype=dtype)


def new_sum(packets: Tensor, n: int) -> Tensor:
    """Room for the sum of `packets`."""
    return new_values(packets[0], n, torch.float32)


@torch.library.custom_op("stretto::int8_encode", mutates_args=())
def encode(x: Tensor) -> Tensor:
    """Floating [..., n] to uint8 [..., encoded_size(n)]."""
    packet, n = new_packet(x), x.shape[-1]
    blocks = block_count(n)
    x = x.contiguous()
    x = (F.pad(x, (0, -n % BLOCK)) if n % BLOCK else x).unflatten(-1, (blocks, BLOCK))
    rotated = _rotate(x, _hadamard(x.device))
    work = rotated.to(torch.float32, copy=True)
    scales = work.abs_().amax(-1).div_(LEVELS).clamp_(min=SMALLEST_SCALE).bfloat16()
    work.copy_(rotated).div_(scales.float()[..., None]).round_()
    codes, scale_bytes, filler = _fields(packet, blocks)
    codes.copy_(work)
    scale_bytes.copy_(scales.view(torch.uint8))
    filler.zero_()
    return packet


@torch.library.custom_op("stretto::int8_decode", mutates_args=())
def decode(packet: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    """uint8 [..., encoded_size(n)] to [..., n]."""
    rotated, scales = _unpack(packet, n)
    return _trim(rotated.mul_(scales), n, dtype)


@torch.library.custom_op("stretto::int8_decode_sum", mutates_args=())
def decode_sum(packets: Tensor, n: int) -> Tensor:
    """uint8 [p, encoded_size(n)] to the fp32 sum [n] of their values, added in order."""
    rotated, scales = _unpack(packets[0], n)
    total = rotated.mul_(scales)
    for packet in packets[1:]:
        total.addcmul_(*_unpack(packet, n))
    return _trim(total, n, torch.float32)


@functools.cache
def _hadamard(device: torch.device) -> Tensor:
    """Copied once, because a CUDA graph cannot capture a copy from the host."""
    return _HADAMARD.to(device)


def _check(packet: Tensor, n: int) -> None:
    if packet.dtype != torch.uint8 or packet.shape[-1] != encoded_size(n):
        raise StrettoError(
            f"A packet of {n} values has {encoded_size(n)} bytes, but this is {packet.dtype} "
            f"{list(packet.shape)}. Decode with the length that was encoded."
        )


def _fields(packet: Tensor, blocks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the codes [..., blocks, 64], the scales' bytes and the filler."""
    codes, scales, filler = packet.tensor_split([blocks * BLOCK, blocks * (BLOCK + 2)], -1)
    return codes.view(torch.int8).unflatten(-1, (blocks, BLOCK)), scales, filler


def _unpack(packet: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The codes rotated back [..., blocks, 64] and their scales [..., blocks, 1], in fp32."""
    _check(packet, n)
    blocks = block_count(n)
    codes, scale_bytes, _ = _fields(packet, blocks)
    scales = packet.new_empty(*packet.shape[:-1], blocks, 1, dtype=torch.bfloat16)
    scales.view(torch.uint8).copy_(scale_bytes.unflatten(-1, (blocks, 2)))
    return _rotate_back(codes, _hadamard(codes.device)), scales.float()


@on_cpu(cpu.rotate)
def _rotate(blocks: Tensor, hadamard: Tensor) -> Tensor:
    """Takes means rather than sums, which could overflow."""
    return _matmul(blocks.float(), hadamard.float() / BLOCK)


@on_cpu(cpu.rotate_back)
def _rotate_back(codes: Tensor, hadamard: Tensor) -> Tensor:
    return _matmul(codes.float(), hadamard.float())


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b, out=a.new_empty(a.shape))  # autocast leaves `out=` calls alone


def _trim(blocks: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    return blocks.flatten(-2)[..., :n].to(dtype).contiguous()


encode.register_fake(new_packet)
decode.register_fake(new_values)
decode_sum.register_fake(new_sum)
on_cuda(encode, "int8", "encode")
on_cuda(decode, "int8", "decode")
on_cuda(decode_sum, "int8", "decode_sum")
