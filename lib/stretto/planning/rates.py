"""How fast this device computes."""

import torch

from stretto.ops.matmul import matmul
from stretto.runtime.meter import Moment


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of one large matmul here: the yardstick of utilisation."""
    size = 4096 if device.type == "cuda" else 384
    # Random values, because a GPU multiplies constants with less power and so at a higher clock.
    x = torch.randn(size, size, device=device, dtype=dtype, generator=torch.Generator(device))
    seconds = []
    for _ in range(8):
        start = Moment(device)
        for _ in range(4):
            matmul(x, x)
        seconds.append(Moment(device).seconds_since(start) / 4)
    return 2 * size**3 / min(seconds)
