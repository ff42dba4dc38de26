"""Attention and the feed-forward network, on one slice `[tokens, hidden]`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto.comm import Group, GroupLike
from stretto.nn.builtin import builtin
from stretto.nn.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from stretto.nn.norm import RMSNorm
from stretto.nn.rotary import GrowingQueries, Rotary
from stretto.overlap import Context
from stretto.overlap.carried import Carried


@builtin
class Attention(nn.Module):
    """Causal grouped-query attention, with the heads dealt over the ranks.

    `scale` multiplies the scores in place of `head_size ** -0.5`, and `soft_cap` then bounds them.
    `qk_norm_eps` and `value_norm_eps` add an RMSNorm on each head; the values' has no weight. Under the
    name `shares_as`, later `SharedKeysAttention` layers can read this one's keys and values.
    """

    # What a subclass has the first matmul make.
    query_parts, makes_keys = 1, True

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
        scale: float | None = None,
        soft_cap: float | None = None,
        query_growth: GrowingQueries | None = None,
        qk_norm_eps: float | None = None,
        zero_centered: bool = False,
        value_norm_eps: float | None = None,
        keys_as_values: bool = False,
        shares_as: str | None = None,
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
            hidden_size,
            heads,
            kv_heads or heads,
            size,
            qkv_bias,
            query_parts=self.query_parts,
            kv_parts=0 if not self.makes_keys else 1 if keys_as_values else 2,
            group=group,
            std=std,
            **factory,
        )
        self.query_norm: nn.Module | None = None
        self.key_norm: nn.Module | None = None
        self.value_norm: nn.Module | None = None
        if qk_norm_eps:
            self.query_norm = RMSNorm(size, qk_norm_eps, zero_centered, **factory)
        if qk_norm_eps and self.makes_keys:
            self.key_norm = RMSNorm(size, qk_norm_eps, zero_centered, **factory)
        if value_norm_eps and self.makes_keys:
            self.value_norm = RMSNorm(size, value_norm_eps, elementwise_affine=False)
        self.rotary, self.query_growth, self.dropout = rotary, query_growth, nn.Dropout(dropout)
        self.window, self.scale, self.soft_cap = window, scale, soft_cap
        self.writes = (self.keys_and_values(shares_as),) if shares_as else ()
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
        q, k = apply(self.query_norm, q), apply(self.key_norm, k)
        return self.out(self.mix(q, k, v, context).flatten(1))

    def mix(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """From normed queries and keys, and values, each `[tokens, local heads, head_size]`."""
        k, v = apply(self.rotary, k, context), apply(self.value_norm, v)
        if self.rotary is not None and v.requires_grad and self.key_norm is None:
            v = v.contiguous()  # as a view, it would keep the unturned q and k until backward
        if self.writes:
            context.hand_on(k, v)
        return self.attend(q, k, v, context)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """The keys have their positions, and the queries not yet."""
        q = apply(self.query_growth, apply(self.rotary, q, context), context)
        return context.attend(
            q, k, v, self.window, rate(self.dropout), scale=self.scale, soft_cap=self.soft_cap
        )

    def keys_and_values(self, name: str) -> Carried:
        """How this rank's keys and values travel from one layer to a later one."""
        qkv = self.qkv
        return Carried(name, (qkv.local_heads[1], qkv.head_size), 2, qkv.kv_heads, attended=True)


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


def apply(module: nn.Module | None, x: Tensor, *args: Any) -> Tensor:
    """An absent module changes nothing."""
    return x if module is None else module(x, *args)
