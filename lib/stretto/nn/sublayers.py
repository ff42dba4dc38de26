"""Attention and the feed-forward network, on one slice `[tokens, hidden]`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto.comm import Group, GroupLike
from stretto.nn.builtin import builtin
from stretto.nn.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from stretto.nn.norm import RMSNorm
from stretto.nn.rotary import Rotary
from stretto.overlap import Context


@builtin
class Attention(nn.Module):
    """Causal grouped-query attention, with the heads dealt over the ranks."""

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        kv_heads: int | None = None,
        head_size: int | None = None,
        *,
        group: GroupLike = None,
        rotary: Rotary | None = None,
        window: int | None = None,
        qk_norm_eps: float | None = None,
        qkv_bias: bool = True,
        out_bias: bool = True,
        dropout: float = 0.0,
        std: float = 0.02,
        out_std: float = 0.02,
        **factory: Any,
    ) -> None:
        super().__init__()
        size = head_size or hidden_size // heads
        self.qkv = QKVParallelLinear(
            hidden_size, heads, kv_heads or heads, size, qkv_bias, group=group, std=std, **factory
        )
        self.query_norm = RMSNorm(size, qk_norm_eps, **factory) if qk_norm_eps else None
        self.key_norm = RMSNorm(size, qk_norm_eps, **factory) if qk_norm_eps else None
        self.rotary, self.window, self.dropout = rotary, window, nn.Dropout(dropout)
        self.out = RowParallelLinear(
            heads * size,
            hidden_size,
            out_bias,
            group=group,
            features=self.qkv.query_features,
            std=out_std,
            **factory,
        )

    def forward(self, x: Tensor, context: Context) -> Any:
        q, k, v = self.qkv(x)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.rotary is not None:
            q, k = self.rotary(q, context), self.rotary(k, context)
            if v.requires_grad and self.key_norm is None:
                v = v.contiguous()  # as a view, it would keep the unturned q and k until backward
        return self.out(context.attend(q, k, v, self.window, rate(self.dropout)).flatten(1))


@builtin
class FeedForward(nn.Module):
    """down(activation(up(x))). If `gated`, `up` is two matrices fused: activation(gate(x)) * up(x)."""

    def __init__(
        self,
        hidden_size: int,
        inner_size: int,
        activation: str = "gelu_tanh",
        *,
        gated: bool = False,
        group: GroupLike = None,
        bias: bool = True,
        std: float = 0.02,
        out_std: float = 0.02,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.activation, self.gated, parts = activation, gated, 2 if gated else 1
        unit = 64 if inner_size >= 512 * Group(group).size else 1  # round shares suit matrix kernels
        self.up = ColumnParallelLinear(
            hidden_size, parts * inner_size, bias, group=group, unit=unit, parts=parts, std=std, **factory
        )
        self.down = RowParallelLinear(
            inner_size, hidden_size, bias, group=group, unit=unit, std=out_std, **factory
        )

    def forward(self, x: Tensor) -> Any:
        if not self.gated:
            return self.down(activate(self.activation, self.up(x)))
        gate, up = self.up(x).chunk(2, -1)
        gate = activate(self.activation, gate)
        return self.down(gate * up if torch.is_grad_enabled() else gate.mul_(up))


def activate(name: str, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)(x)


def rate(dropout: nn.Dropout) -> float:
    """The share that `dropout` drops in its present mode."""
    return dropout.p if dropout.training else 0.0
