"""Refuses a loss that is made, outside a block, from a value that was made inside it.

Every rank would add that loss's whole gradient, where the block's exchanges expect a part from each.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stretto.errors import StrettoError
from stretto.overlap.scope import is_step_running
from stretto.runtime.modes import as_plain_tensors, tensors_in
from stretto.runtime.private import node_number, running_node


class Collecting(TorchFunctionMode):
    """Notes the tensors that are made within."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.made += tensors_in(result)
        return result


def confine(tensors: list[Tensor], first_node: int) -> None:
    """Of those with an autograd node from `first_node` on, let no gradient in from outside the steps."""
    for x in tensors:
        if type(x) is Tensor and x.grad_fn is not None and node_number(x.grad_fn) >= first_node:
            x.__class__ = _Confined


class _Confined(Tensor):
    """It can be read, logged and stored as any tensor. Only a backward pass through such a use raises."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            result = func(*args, **(kwargs or {}))
            if not is_step_running() and running_node() is None and func is not torch.autograd.grad:
                for x in tensors_in(result):
                    if type(x) is Tensor and x.grad_fn is not None:
                        x.register_hook(_refuse)
        return result


def _refuse(grad: Tensor) -> NoReturn:
    raise StrettoError(
        "The loss uses a value from inside a block, such as a router's auxiliary loss, and on several ranks "
        "its gradient would be wrong. Call context.add_loss(value) in the sublayer instead, and do not "
        "divide by the number of ranks."
    )
