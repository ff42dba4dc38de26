"""A linear layer on the fastest kernel, whose weight gradient can go straight into the caller's sum."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from stretto.ops.products import add_weight_gradient_, product, suits_onednn

# Where a weight's gradient goes instead of to autograd: into a tensor, or to a function of its two factors.
Sink = Tensor | Callable[[Tensor, Tensor], None] | None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, sink: Sink = None) -> Tensor:
    """`x @ weight.T + bias`, differentiable to any order. Under autocast, autograd gets every gradient."""
    sink = sink if torch.is_grad_enabled() else None
    if (sink is None and not _takes_onednn(x, weight.shape[0])) or not _is_plain(x, weight):
        return F.linear(x, weight, bias)
    tokens = x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    y = _product_op(tokens, weight, bias) if sink is None else _Diverted.apply(tokens, weight, bias, sink)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], weight.shape[0])


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """`grad.T @ x`"""
    fast = not torch.is_grad_enabled() and _takes_onednn(x, grad.shape[1])
    return _weight_gradient_op(grad, x) if fast else grad.T @ x


def _is_plain(x: Tensor, weight: Tensor) -> bool:
    """Whether torch would neither cast the factors nor refuse them."""
    alike = (x.device, x.dtype, x.shape[-1]) == (weight.device, weight.dtype, weight.shape[1])
    return alike and (x.is_meta or not torch.is_autocast_enabled(x.device.type))


def _takes_onednn(x: Tensor, outputs: int) -> bool:
    """Not under those of torch's transforms and counters that know only torch's own product."""
    if not suits_onednn(x, outputs):
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    if torch.compiler.is_compiling():
        return not torch.compiler.is_exporting()
    modes = [type(mode).__module__ for mode in _get_current_dispatch_mode_stack()]
    return not torch.jit.is_tracing() and "torch.utils.flop_counter" not in modes


@torch.library.custom_op("stretto::product", mutates_args=())
def _product_op(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(x, weight, bias)


@torch.library.custom_op("stretto::weight_gradient", mutates_args=())
def _weight_gradient_op(grad: Tensor, x: Tensor) -> Tensor:
    total = x.new_empty(grad.shape[1], x.shape[1])
    add_weight_gradient_(total, grad, x, overwrite=True)
    return total


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    x, weight, *_ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _gradients(ctx: Any, grad: Tensor, sink: Sink = None) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    dx, dw = linear(grad, weight.T) if _is_wanted(ctx, 0) else None, None
    if _is_wanted(ctx, 1):
        if sink is None:
            dw = weight_gradient(grad, x)
        elif isinstance(sink, Tensor):
            _add_op(sink, grad, x)
        else:
            sink(grad, x)
    return dx, dw, grad.sum(0) if ctx.needs_input_grad[2] else None


def _is_wanted(ctx: Any, index: int) -> bool:
    """Whether this backward pass goes on to an input. `needs_input_grad` speaks of all passes."""
    if torch.compiler.is_compiling() or not ctx.needs_input_grad[index]:
        return ctx.needs_input_grad[index]
    try:
        return torch._C._will_engine_execute_node(ctx.next_functions[index][0])
    except RuntimeError:  # it refuses to answer for a leaf whose gradient `autograd.grad` is to return
        return True


class _Diverted(torch.autograd.Function):
    """No op, so that the compiler still sees torch's own product and fuses around it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sink: Sink) -> Tensor:
        ctx.sink = sink
        _save(ctx, (x, weight))
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad, ctx.sink), None


_add_op = torch.library.custom_op(
    "stretto::add_weight_gradient_", add_weight_gradient_, mutates_args=("total",)
)
_product_op.register_fake(F.linear)
_product_op.register_autograd(_gradients, setup_context=_save)
_weight_gradient_op.register_fake(lambda grad, x: grad.T @ x)
