"""The precision that a job gets on its hardware."""

import torch

from stretto.config import PrecisionConfig
from stretto.errors import StrettoError
from stretto.planning.hardware import Hardware

# The least compute capability that multiplies in each precision, and the first cards to have it.
_NEEDS = {"bf16": ((8, 0), "A100, A10, RTX 3090"), "fp8": ((8, 9), "L4, L40, RTX 4090, H100")}


def precision_on(hardware: Hardware, config: PrecisionConfig) -> str:
    """Older cards get fp32. Their fp16 would need loss scaling, and so train another model."""
    capability, asked = hardware.capability, config.precision
    best = "bf16" if capability and capability >= (8, 0) else "fp32"
    if asked == "auto":
        return best
    if asked == "fp32" or (asked == "bf16" and capability is None):
        return asked
    (major, minor), cards = _NEEDS[asked]
    if capability is None:
        found = "the device is a CPU"
    elif asked == "fp8" and not hardware.nvidia:
        found = "this GPU is not NVIDIA's"
    elif capability < (major, minor):
        found = f"this GPU has {capability[0]}.{capability[1]}"
    else:
        return asked
    raise StrettoError(
        f"train.precision={asked} needs an NVIDIA card of compute capability {major}.{minor} or later "
        f"({cards} and newer), but {found}. Set train.precision={best}."
    )


def weight_dtype(precision: str) -> torch.dtype:
    """In fp8 only the blocks' matmuls are narrower than bf16."""
    return torch.float32 if precision == "fp32" else torch.bfloat16
