"""A linear layer, on the device's fastest kernel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.ops.cpu import linear as cpu
from stretto.ops.dispatch import on_cpu
from stretto.ops.matmul import add_weight_gradient_
from stretto.runtime.private import is_gradient_wanted


@on_cpu(cpu.linear)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x [..., in] @ weight [out, in].T + bias [out]`, differentiable to any order."""
    return F.linear(x, weight, bias)


# Where a weight's gradient goes instead of to autograd: into a tensor, or to a function of its two factors.
Sink = Tensor | Callable[[Tensor, Tensor], None] | None
weight_gradient = cpu.weight_gradient
_add_op = torch.library.custom_op(
    "stretto::add_weight_gradient_", add_weight_gradient_, mutates_args=("total",)
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, sink: Sink = None) -> Tensor:
    """`_linear` with a sink. Under autocast, autograd gets every gradient."""
    if (
        sink is None
        or not torch.is_grad_enabled()
        or (not x.is_meta and torch.is_autocast_enabled(x.device.type))
    ):
        return _linear(x, weight, bias)
    y = _Diverted.apply(
        x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1]), weight, bias, sink
    )
    return y if x.dim() == 2 else y.view(*x.shape[:-1], weight.shape[0])


class _Diverted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sink: Sink) -> Tensor:
        ctx.sink = sink
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = _linear(grad, weight.T) if is_gradient_wanted(ctx, 0) else None
        if is_gradient_wanted(ctx, 1):
            _add_op(ctx.sink, grad, x) if isinstance(ctx.sink, Tensor) else ctx.sink(grad, x)
        return dx, None, grad.sum(0) if ctx.needs_input_grad[2] else None, None
