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
    if x.dtype == total.dtype:
        total.addmm_(grad.T, x, beta=0 if overwrite else 1)
    else:
        add_wide_product_(total, grad, x, overwrite)


def accumulates_in_matmul(dtype: torch.dtype, capability: tuple[int, int]) -> bool:
    """Whether cuBLAS adds a product of that type to an fp32 sum, on a GPU of that compute capability."""
    return dtype == torch.float16 or (dtype == torch.bfloat16 and capability >= (8, 0))


def _add_rounded_product_(total: Tensor, grad: Tensor, x: Tensor, overwrite: bool) -> None:
    """As autograd would: the product is rounded to the type of its factors, and then added."""
    (total.copy_ if overwrite else total.add_)(grad.T @ x)


add_wide_product_ = torch.library.custom_op(
    "stretto::add_wide_product_", _add_rounded_product_, mutates_args=("total",)
)
add_wide_product_.register_fake(lambda *arguments: None)


@add_wide_product_.register_kernel("cuda")
def _add_in_matmul_(total: Tensor, grad: Tensor, x: Tensor, overwrite: bool) -> None:
    capability = torch.cuda.get_device_capability(x.device)
    if total.dtype == torch.float32 and accumulates_in_matmul(x.dtype, capability):
        torch.addmm(total, grad.T, x, out_dtype=total.dtype, beta=0 if overwrite else 1, out=total)
    else:
        _add_rounded_product_(total, grad, x, overwrite)
