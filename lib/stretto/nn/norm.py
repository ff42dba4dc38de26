"""Norms that an exchange can apply to its shard of the tokens."""

from typing import Any

from torch import Tensor, nn

from stretto.comm.exchange import FusedNorm
from stretto.nn.builtin import builtin
from stretto.ops.norm import gain, norm
from stretto.runtime.private import count_hooks


@builtin
class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` over the last dimension, with right derivatives at every order."""

    def __init__(self, size: int, eps: float = 1e-5, bias: bool = True, **factory: Any) -> None:
        super().__init__(size, eps, bias=bias, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return norm(x, self.weight, self.bias, self.eps, True)


@builtin
class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` over the last dimension, with a fused backward on CPUs too.

    If `zero_centered`, it multiplies by 1 + its weight, which starts at zero.
    """

    eps: float

    def __init__(self, size: int, eps: float = 1e-5, zero_centered: bool = False, **factory: Any) -> None:
        self.zero_centered = zero_centered  # torch resets the parameters in its constructor
        super().__init__(size, eps, **factory)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 0.0 if self.zero_centered else 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return norm(x, self.weight, None, self.eps, False, self.zero_centered)


def fused(module: Any) -> FusedNorm | None:
    """The module as an exchange's norm, unless it is of another kind or someone watches its calls."""
    if type(module) not in (LayerNorm, RMSNorm, nn.LayerNorm, nn.RMSNorm):
        return None
    if count_hooks(module) or module.weight is None or module.eps is None or len(module.normalized_shape) > 1:
        return None
    weight = gain(module.weight, getattr(module, "zero_centered", False))
    return FusedNorm(weight, getattr(module, "bias", None), module.eps, isinstance(module, nn.LayerNorm))
