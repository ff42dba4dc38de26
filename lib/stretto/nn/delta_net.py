"""Gated DeltaNet, a recurrent sublayer, on one slice `[tokens, hidden]`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto.comm import Group, GroupLike
from stretto.comm.group import partition
from stretto.comm.holders import Holders
from stretto.errors import StrettoError
from stretto.nn.builtin import builtin
from stretto.nn.linear import ColumnParallelLinear, Factors, RowParallelLinear, deal_heads
from stretto.nn.norm import RMSNorm
from stretto.nn.sharding import Placement, ShardedModule
from stretto.ops.convolution import causal_convolution
from stretto.ops.delta_rule import delta_rule
from stretto.ops.norm import norm
from stretto.overlap import Context

_UNIT_EPS = 1e-6  # added to the squared length of a query or key


@builtin
class GatedDeltaNet(nn.Module):
    """Linear attention whose state decays and is corrected by each token, with heads dealt over the ranks.

    Each key head serves `value_heads / key_heads` value heads, each with a state `[key_size, value_size]`.
    """

    def __init__(
        self,
        hidden_size: int,
        key_heads: int,
        value_heads: int,
        key_size: int,
        value_size: int,
        conv_size: int = 4,
        *,
        eps: float = 1e-6,
        group: GroupLike = None,
        std: float = 0.02,
        out_std: float = 0.02,
        **factory: Any,
    ) -> None:
        super().__init__()
        if min(key_heads, value_heads, key_size, value_size, conv_size) < 1 or value_heads % key_heads:
            raise StrettoError(
                "The heads and sizes of a GatedDeltaNet must be positive, "
                f"and key_heads={key_heads} must divide value_heads={value_heads}."
            )
        self.key_heads, self.value_heads = key_heads, value_heads
        self.key_size, self.value_size, self.conv_size = key_size, value_size, conv_size
        heads = _Heads(key_heads, value_heads, key_size, value_size, Group(group))
        self.inputs = DeltaNetInputs(hidden_size, heads, std=std, **factory)
        self.conv = CausalConvolution(heads, conv_size, **factory)
        self.decay = Decay(heads, **factory)
        self.norm = RMSNorm(value_size, eps, **factory)
        self.out = RowParallelLinear(
            value_heads * value_size,
            hidden_size,
            False,
            group=group,
            features=[_features(values, value_size) for values, _ in heads.dealt],
            std=out_std,
            **factory,
        )

    def forward(self, x: Tensor, context: Context) -> Any:
        qkv, gate, b, a = self.inputs(x).split(self.inputs.part_widths, -1)
        q, k, v = self.conv(qkv, context).split(self.conv.widths, -1)
        q, k, v, gate = *_by_head(self.key_size, q, k), *_by_head(self.value_size, v, gate)
        q, k, log_decay = _with_length(q, self.key_size**-0.5), _with_length(k, 1.0), self.decay(a)
        empty = log_decay.new_zeros(v.shape[1], self.key_size, self.value_size)
        found = context.scan(delta_rule, empty, q, k, v, log_decay, b.to(empty.dtype).sigmoid())
        return self.out((self.norm(found) * F.silu(gate)).flatten(1))


def _by_head(size: int, *tensors: Tensor) -> list[Tensor]:
    return [x.unflatten(1, (x.shape[1] // size, size)) for x in tensors]


def _with_length(x: Tensor, length: float) -> Tensor:
    size = x.shape[-1]
    weight = x.new_full((size,), length * size**-0.5, dtype=torch.promote_types(x.dtype, torch.float32))
    return norm(x, weight, None, _UNIT_EPS / size, False).to(x.dtype)


def _features(heads: range, size: int, first: int = 0) -> range:
    return range(first + heads.start * size, first + heads.stop * size)


class _Heads:
    """Which rank has which heads, and so which rows of q, k, v, the gate, b and a, stacked in that order."""

    def __init__(
        self, key_heads: int, value_heads: int, key_size: int, value_size: int, group: Group
    ) -> None:
        self.key_heads, self.value_heads, self.group = key_heads, value_heads, group
        self.dealt = deal_heads(value_heads, key_heads, group.size)
        keys, values = key_heads * key_size, value_heads * value_size
        self.edges = [0, *itertools.accumulate([keys, keys, values, values, value_heads, value_heads])]
        sizes = key_size, key_size, value_size, value_size, 1, 1
        self.spans = [tuple(map(_features, (k, k, v, v, v, v), sizes, self.edges)) for v, k in self.dealt]

    def place(self, module: ShardedModule, rows: Placement, **factory: Any) -> None:
        """Add a parameter whose first two spans are those of q and k.

        With more ranks than key heads, those are a parameter of their own, because their gradient is summed
        over the ranks that share the head and must count once in a norm.
        """
        rank, size = self.group.rank, self.group.size
        if size <= self.key_heads:
            module.place(rows.name, rows, **factory)
            return
        ranks = partition(size, self.key_heads)[self.dealt[rank][1].start]
        holders = Holders(ranks, self.key_heads)
        module.place(rows.name, replace(rows, spans=rows.spans[2:]), **factory)
        shared = replace(rows, spans=rows.spans[:2], owner=rank == ranks.start, holders=holders)
        module.place(f"shared_{rows.name}", shared, **factory)


@builtin
class DeltaNetInputs(ColumnParallelLinear):
    """All projections in one matmul. Its parts are q, k and v together, the gate, b and a."""

    def __init__(self, in_features: int, heads: _Heads, **options: Any) -> None:
        self.heads, width = heads, heads.edges[-1]
        # No one unit suits all parts. As a single unit, its features are taken to belong together.
        super().__init__(in_features, width, False, group=heads.group, unit=width, **options)
        self.part_rows = [range(a, b) for a, b in itertools.pairwise([0, *heads.edges[3:]])]
        self.part_widths = [sum(map(len, spans)) for spans in self._spans_by_part()]

    def _spans_by_part(self) -> list[Sequence[range]]:
        spans = self.spans[self.group.rank]
        return [spans[:3], *([span] for span in spans[3:])]

    def _deal(self, unit: int, parts: int) -> list[tuple[range, ...]]:
        return self.heads.spans

    def _place_rows(self, name: str, row: tuple[int, ...], std: float, **factory: Any) -> None:
        rows = Placement(name, (self.out_features, *row), 0, self.spans[self.group.rank], std=std)
        self.heads.place(self, rows, **factory)

    def _place_lora(self, factors: Factors, std: float, **factory: Any) -> None:
        if factors.part is None:
            return super()._place_lora(factors, std, **factory)
        self.place(factors.a, self.replicated(factors.a, (factors.rank, self.in_features), std), **factory)
        part = self.part_rows[factors.part]
        spans = tuple(_features(span, 1, -part.start) for span in self._spans_by_part()[factors.part])
        rows = Placement(factors.b, (len(part), factors.rank), 0, spans)
        if factors.part:
            self.place(factors.b, rows, **factory)
        else:
            self.heads.place(self, rows, **factory)

    def _parts(self, name: str) -> list[Tensor]:
        return super()._parts(name)[::-1]  # the shared rows come first here

    def _updated(self, y: Tensor, updates: dict[int | None, Tensor]) -> Tensor:
        if None in updates:
            return y + updates[None]
        parts = y.split(self.part_widths, -1)
        return torch.cat([part + updates[i] if i in updates else part for i, part in enumerate(parts)], -1)


@builtin
class CausalConvolution(ShardedModule):
    """Mixes each channel of q, k and v with its last few values in the document, and applies SiLU."""

    weight: Tensor
    shared_weight: Tensor

    def __init__(self, heads: _Heads, size: int, **factory: Any) -> None:
        super().__init__(heads.group)
        spans = heads.spans[self.group.rank][:3]
        self.size, self.widths = size, [len(span) for span in spans]
        # The deviation of torch's own Conv1d.
        rows = Placement("weight", (heads.edges[3], 1, size), 0, spans, std=(3 * size) ** -0.5)
        heads.place(self, rows, **factory)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`x [tokens, local channels]`"""
        return context.scan(self._convolve, x.new_zeros(self.size - 1, x.shape[1]), x)

    def _convolve(self, tail: Tensor, positions: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        is_shared = "shared_weight" in self.placements
        weight = torch.cat([self.shared_weight, self.weight]) if is_shared else self.weight
        return causal_convolution(tail, positions, x, weight.flatten(1))


@builtin
class Decay(ShardedModule):
    """The logarithm of the share of its state that each head keeps, in fp32 at least.

    The heads start with memories from about one token to a thousand, as Mamba-2's do.
    """

    A_log: Tensor
    dt_bias: Tensor

    def __init__(self, heads: _Heads, **factory: Any) -> None:
        super().__init__(heads.group)
        own, _ = heads.dealt[self.group.rank]
        for name, initial in (("A_log", _initial_log_rate), ("dt_bias", _initial_step_bias)):
            self.place(
                name, Placement(name, (heads.value_heads,), 0, (own,), std=1, initial=initial), **factory
            )

    def forward(self, a: Tensor) -> Tensor:
        """`a [tokens, local heads]`"""
        wide = torch.promote_types(a.dtype, torch.float32)
        return -self.A_log.to(wide).exp() * F.softplus(a.to(wide) + self.dt_bias.to(wide))


def _initial_log_rate(normal: Tensor) -> Tensor:
    """Of a rate that is uniform from 1 to 16."""
    return (1 + 15 * torch.special.ndtr(normal)).log()


def _initial_step_bias(normal: Tensor) -> Tensor:
    """Its softplus is from 0.001 to 0.1, with a uniform logarithm."""
    return (0.001 * (math.log(100) * torch.special.ndtr(normal)).exp()).expm1().log()
