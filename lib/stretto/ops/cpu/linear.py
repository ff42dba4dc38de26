"""A linear layer on oneDNN, as an op that is differentiable to any order."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.ops.cpu.matmul import add_weight_gradient_, matmul, suits_onednn
from stretto.runtime.private import is_counting_flops, is_gradient_wanted, is_transforming


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (_takes_onednn(x, weight.shape[0]) and _is_plain(x, weight)):
        return F.linear(x, weight, bias)
    if x.dim() == 2:
        return _matmul_op(x, weight, bias)
    tokens = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return _matmul_op(tokens, weight, bias).view(*x.shape[:-1], weight.shape[0])


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    fast = not torch.is_grad_enabled() and _takes_onednn(x, grad.shape[1])
    return _weight_gradient_op(grad, x) if fast else grad.T @ x


def _is_plain(x: Tensor, weight: Tensor) -> bool:
    """Whether torch would neither cast the factors nor refuse them."""
    alike = (x.device, x.dtype, x.shape[-1]) == (weight.device, weight.dtype, weight.shape[1])
    return alike and not torch.is_autocast_enabled("cpu")


def _takes_onednn(x: Tensor, outputs: int) -> bool:
    """oneDNN stands back under those of torch's transforms and counters that know only torch's own matmul."""
    if not suits_onednn(x, outputs) or is_transforming():
        return False
    if torch.compiler.is_compiling():
        return not torch.compiler.is_exporting()
    return not torch.jit.is_tracing() and not is_counting_flops()


@torch.library.custom_op("stretto::matmul", mutates_args=())
def _matmul_op(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return matmul(x, weight, bias)


@torch.library.custom_op("stretto::weight_gradient", mutates_args=())
def _weight_gradient_op(grad: Tensor, x: Tensor) -> Tensor:
    total = x.new_empty(grad.shape[1], x.shape[1])
    add_weight_gradient_(total, grad, x, overwrite=True)
    return total


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    return (
        linear(grad, weight.T) if is_gradient_wanted(ctx, 0) else None,
        weight_gradient(grad, x) if is_gradient_wanted(ctx, 1) else None,
        grad.sum(0) if ctx.needs_input_grad[2] else None,
    )


_matmul_op.register_fake(F.linear)
_matmul_op.register_autograd(_backward, setup_context=_save)
_weight_gradient_op.register_fake(lambda grad, x: grad.T @ x)
