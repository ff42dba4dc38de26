"""The matmuls of a linear layer, outside autograd.

x [n, in]    weight [out, in]    bias [out]    grad [n, out]
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.ops.cpu import matmul as cpu
from stretto.ops.dispatch import on_cpu


@on_cpu(cpu.matmul)
def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, written to `out [n, out]` if that is given."""
    if out is None:
        return F.linear(x, weight, bias)
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


@on_cpu(cpu.add_weight_gradient_)
def add_weight_gradient_(total: Tensor, grad: Tensor, x: Tensor, overwrite: bool = False) -> None:
    """`total += grad.T @ x`, where `total [out, in]` may have a wider type than the factors."""
    beta = 0 if overwrite else 1
    if x.dtype == total.dtype:
        total.addmm_(grad.T, x, beta=beta)
    elif x.is_cuda:
        torch.addmm(total, grad.T, x, out_dtype=total.dtype, beta=beta, out=total)
    else:
        total.addmm_(grad.T.to(total.dtype), x.to(total.dtype), beta=beta)
