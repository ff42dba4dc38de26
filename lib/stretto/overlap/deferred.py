"""Weight gradients that wait until their step's exchanges are under way.

Nothing in the backward pass depends on a weight's gradient. Computed after the input gradients of
all slices, it hides their exchanges, and the slices' products add up in one tensor.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# By backward pass, the output gradient and the input of each product that it has reached.
Factors = dict[int, list[tuple[Tensor, Tensor]]]


def can_defer(x: Tensor) -> bool:
    """Not under autocast, nor in a checkpoint, whose recomputation would save a plain product's tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is None and not torch.is_autocast_enabled(x.device.type)


class DeferredWeight:
    """Make it before a step: autograd then comes to the weight's gradient after all of that step."""

    def __init__(self, weight: Tensor) -> None:
        self.factors: Factors = {}
        self.weight = _WeightGradient.apply(weight, self.factors)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = _InputGradient.apply(x if x.dim() == 2 else x.flatten(0, -2), self.weight, bias, self.factors)
        return y if x.dim() == 2 else y.unflatten(0, x.shape[:-1])


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, factors: Factors) -> Tensor:
        ctx.factors = factors
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        (before, _), (later, _), *_ = ctx.next_functions
        if _is_wanted(later):
            ctx.factors.setdefault(torch._C._current_graph_task_id(), []).append((grad, x))
        dx = grad @ weight if _is_wanted(before) else None
        return dx, None, grad.sum(0) if ctx.needs_input_grad[2] else None, None


def _is_wanted(node: Any) -> bool:
    """Whether this backward pass goes on to `node`. The engine will not say so of a leaf."""
    return node is not None and (hasattr(node, "variable") or torch._C._will_engine_execute_node(node))


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, factors: Factors) -> Tensor:
        ctx.factors = factors
        ctx.set_materialize_grads(False)
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, direct: Tensor | None) -> tuple[Tensor | None, None]:
        """`direct` is from a higher derivative, where the input gradient used the weight."""
        total = None if direct is None else direct.clone()
        for grad, x in ctx.factors.pop(torch._C._current_graph_task_id(), ()):
            total = grad.T @ x if total is None else total.addmm_(grad.T, x)
        return total, None
