"""The int8 format's rotations, in narrow types. Results are given as `out=`, which autocast leaves alone."""

import torch
from torch import Tensor

HAS_VNNI = bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def rotate(blocks: Tensor, hadamard: Tensor) -> Tensor:
    # bf16 values are rotated in bf16, which is far quicker and rounds far less than the codes do.
    blocks = blocks if blocks.dtype == torch.bfloat16 else blocks.float()
    return torch.matmul(blocks, hadamard.to(blocks) / len(hadamard), out=blocks.new_empty(blocks.shape))


def rotate_back(codes: Tensor, hadamard: Tensor) -> Tensor:
    # Both ways are exact. The integer matmul is by far the quicker with VNNI, and the slower without.
    if not HAS_VNNI:
        return torch.matmul(
            codes.float(), hadamard.float(), out=codes.new_empty(codes.shape, dtype=torch.float32)
        )
    sums = torch._int_mm(codes.reshape(-1, len(hadamard)).contiguous(), hadamard).view(codes.shape)
    return sums.view(torch.float32).copy_(sums)
