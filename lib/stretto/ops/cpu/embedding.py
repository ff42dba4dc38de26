"""An embedding whose gradient is summed in fp32.

torch's CPU kernel adds a repeated id's gradients in the weight's type, where bf16 stalls at 256.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.runtime.private import is_tracing


def embedding(ids: Tensor, weight: Tensor, sparse: bool = False) -> Tensor:
    trains_narrow = weight.requires_grad and torch.is_grad_enabled() and weight.element_size() < 4
    if not (trains_narrow and weight.is_cpu) or is_tracing():
        return F.embedding(ids, weight, sparse=sparse)
    distinct, places = ids.unique(return_inverse=True)
    return F.embedding(places, F.embedding(distinct, weight, sparse=sparse).float()).to(weight.dtype)
