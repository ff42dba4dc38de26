"""The rows of an embedding."""

import torch.nn.functional as F
from torch import Tensor

from stretto.ops.cpu import embedding as cpu
from stretto.ops.dispatch import on_cpu


@on_cpu(cpu.embedding)
def embedding(ids: Tensor, weight: Tensor, sparse: bool = False) -> Tensor:
    """`ids [...]`, `weight [rows, width]` -> `[..., width]`. A repeated id's gradients add up in fp32.

    With `sparse`, the weight's gradient holds only the rows that were looked up.
    """
    return F.embedding(ids, weight, sparse=sparse)
