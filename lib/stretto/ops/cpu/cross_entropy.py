"""The loss in smaller chunks, with its gradients scaled in place."""

import torch
from torch import Tensor

from stretto.runtime.private import is_graph_retained

CHUNK_ROWS = 512


def scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    # Fresh memory is slow, so overwrite the gradient unless a retained or traced graph needs it.
    if type(gradient) is Tensor and not is_graph_retained():
        return gradient.mul_(scale).to(dtype)
    return torch.mul(gradient, scale[None], out=torch.empty_like(gradient, dtype=dtype))
