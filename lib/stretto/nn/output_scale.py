"""A stored factor on the residual stream."""

from typing import Any

import torch
from torch import Tensor, nn

from stretto.nn.builtin import builtin, is_builtin


@builtin
class OutputScale(nn.Module):
    """x * weight. The weight is a frozen parameter, so it is loaded, saved and exported with the others."""

    def __init__(self, **factory: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, **factory), requires_grad=False)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def constant_factor(module: Any) -> Tensor | None:
    """What an exchange can multiply by in place of the module, unless that is trained, watched or another."""
    is_constant = isinstance(module, OutputScale) and is_builtin(module) and not module.weight.requires_grad
    return module.weight if is_constant else None
