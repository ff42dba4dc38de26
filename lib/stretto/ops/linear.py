"""A linear layer whose weight gradient can be added, within its product, to a sum that the caller keeps."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.ops.products import add_weight_gradient_, product, suits_onednn

# Where a weight's gradient goes instead of to autograd: into a tensor, or to a function of its two factors.
Sink = Tensor | Callable[[Tensor, Tensor], None] | None

_add_op = torch.library.custom_op(
    "stretto::add_weight_gradient_", add_weight_gradient_, mutates_args=("total",)
)


@torch.library.custom_op("stretto::product", mutates_args=())
def _product_op(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(x, weight, bias)


_product_op.register_fake(F.linear)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The compiler must see torch's own product, to fuse around it, and cannot lower oneDNN's."""
    hidden = torch.compiler.is_compiling() and suits_onednn(x, weight.shape[0])
    return (_product_op if hidden else product)(x, weight, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, sink: Sink = None) -> Tensor:
    """`x @ weight.T + bias`, differentiable to any order. Under autocast, autograd gets every gradient."""
    diverted = sink is not None and torch.is_grad_enabled()
    if not (diverted or suits_onednn(x, weight.shape[0])) or not _is_plain(x, weight):
        return F.linear(x, weight, bias)
    if not torch.is_grad_enabled():
        return _product(x, weight, bias)
    if x.dim() == 2:
        return _Linear.apply(x, weight, bias, sink)
    tokens = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return _Linear.apply(tokens, weight, bias, sink).view(*x.shape[:-1], weight.shape[0])


def _is_plain(x: Tensor, weight: Tensor) -> bool:
    """Whether torch would neither cast the factors nor refuse them."""
    alike = (x.device, x.dtype, x.shape[-1]) == (weight.device, weight.dtype, weight.shape[1])
    return alike and (x.is_meta or not torch.is_autocast_enabled(x.device.type))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """`grad.T @ x`"""
    if torch.is_grad_enabled() or not suits_onednn(x, grad.shape[1]):
        return grad.T @ x
    total = x.new_empty(grad.shape[1], x.shape[1])
    _add_op(total, grad, x, True)
    return total


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sink: Sink) -> Tensor:
        ctx.sink = sink
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), sink = ctx.saved_tensors, ctx.sink
        for_x, for_weight = _is_wanted(ctx, 0), _is_wanted(ctx, 1)
        dx = linear(grad, weight.T) if for_x else None
        dw = weight_gradient(grad, x) if for_weight and sink is None else None
        if for_weight and isinstance(sink, Tensor):
            _add_op(sink, grad, x)
        elif for_weight and sink is not None:
            sink(grad, x)
        return dx, dw, grad.sum(0) if ctx.needs_input_grad[2] else None, None


def _is_wanted(ctx: Any, index: int) -> bool:
    """Whether this backward pass goes on to an input. `needs_input_grad` speaks of all passes."""
    if torch.compiler.is_compiling() or not ctx.needs_input_grad[index]:
        return ctx.needs_input_grad[index]
    try:
        return torch._C._will_engine_execute_node(ctx.next_functions[index][0])
    except RuntimeError:  # it refuses to answer for a leaf whose gradient `autograd.grad` is to return
        return True
