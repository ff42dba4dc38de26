"""Weight gradients that wait until their step's exchanges are under way.

Nothing in the backward pass depends on a weight's gradient. Computed after the input gradients of
all slices, it hides their exchanges, and the slices' products add up in one tensor.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from stretto.ops.linear import linear, weight_gradient
from stretto.ops.matmul import add_weight_gradient_

# By backward pass, the output gradient and the input of each product that it has reached.
Factors = dict[int, list[tuple[Tensor, Tensor]]]


def can_defer() -> bool:
    """Not in a checkpoint, whose recomputation would save a plain product's tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


class DeferredWeight:
    """Make it before a step: autograd then comes to the weight's gradient after all of that step.

    With a `total`, the gradient is added to that, and autograd gets none.
    """

    def __init__(self, weight: Tensor, total: Tensor | None) -> None:
        self.factors: Factors = {}
        self.weight = _WeightGradient.apply(weight, self.factors, total)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x, self.weight, bias, partial(_note, self.factors))


def _note(factors: Factors, grad: Tensor, x: Tensor) -> None:
    factors.setdefault(torch._C._current_graph_task_id(), []).append((grad, x))


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, factors: Factors, total: Tensor | None) -> Tensor:
        ctx.factors, ctx.total = factors, total
        ctx.set_materialize_grads(False)
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, direct: Tensor | None) -> tuple[Tensor | None, None, None]:
        """`direct` is from autocast, or from a higher derivative, where dx used the weight."""
        total = ctx.total
        if total is None and direct is not None:
            total = direct.clone()
        for grad, x in ctx.factors.pop(torch._C._current_graph_task_id(), ()):
            if total is None:
                total = weight_gradient(grad, x)
            else:
                add_weight_gradient_(total, grad, x)
        return total if ctx.total is None else direct, None, None
