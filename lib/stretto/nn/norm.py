"""Norms that an exchange can apply to its shard of the tokens."""

from typing import Any

from torch import Tensor, nn

from stretto.comm.exchange import FusedNorm
from stretto.nn.builtin import builtin
from stretto.ops.norm import norm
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
    """`torch.nn.RMSNorm` over the last dimension, with a fused backward on CPUs too."""

    eps: float

    def __init__(self, size: int, eps: float = 1e-5, **factory: Any) -> None:
        super().__init__(size, eps, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return norm(x, self.weight, None, self.eps, False)


def fused(module: Any) -> FusedNorm | None:
    """The module as an exchange's norm, unless it is of another kind or someone watches its calls."""
    if type(module) not in (LayerNorm, RMSNorm, nn.LayerNorm, nn.RMSNorm):
        return None
    if count_hooks(module) or module.weight is None or module.eps is None or len(module.normalized_shape) > 1:
        return None
    return FusedNorm(
        module.weight, getattr(module, "bias", None), module.eps, isinstance(module, nn.LayerNorm)
    )
