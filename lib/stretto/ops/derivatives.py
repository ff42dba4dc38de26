"""Higher derivatives for fused kernels, taken through their plain references."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def differentiate(
    function: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    grads: Tensor | Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """The gradient of `function(*inputs)` for each input that `needs` one, else None.

    With gradient mode on, as in a backward pass under `create_graph=True`, the results can be
    differentiated again.
    """
    again = torch.is_grad_enabled()

    def variable(x: Tensor) -> Tensor:
        # One input may depend on another, as activations do on a tied weight. A fresh alias
        # makes the derivative a partial one.
        return x.view_as(x) if again and x.requires_grad else x.detach().requires_grad_()

    with torch.enable_grad():
        arguments = [
            variable(x) if need and x is not None else x for x, need in zip(inputs, needs, strict=True)
        ]
        wanted = [x for x, need in zip(arguments, needs, strict=True) if need and x is not None]
        if not wanted:
            return [None] * len(inputs)
        found = iter(
            torch.autograd.grad(
                function(*arguments), wanted, grads, create_graph=again, materialize_grads=True
            )
        )
    return [next(found) if need and x is not None else None for x, need in zip(inputs, needs, strict=True)]
