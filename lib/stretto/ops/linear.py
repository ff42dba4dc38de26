"""A linear layer, on the device's fastest kernel."""

import torch.nn.functional as F
from torch import Tensor

from stretto.ops.cpu import linear as cpu
from stretto.ops.dispatch import on_cpu


@on_cpu(cpu.linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x [..., in] @ weight [out, in].T + bias [out]`, differentiable to any order."""
    return F.linear(x, weight, bias)
