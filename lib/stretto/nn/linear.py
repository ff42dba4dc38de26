"""Linear layers whose weights are split over a group.

On their own they take and return ordinary tensors and wait for their collectives. While a block's
step calls them, the exchanges around that step do the collectives in their place, overlapped.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto.comm import Group, GroupLike, Partial
from stretto.comm.group import partition
from stretto.comm.holders import Holders
from stretto.errors import StrettoError
from stretto.nn.builtin import builtin
from stretto.nn.replicated import summed_gradients
from stretto.nn.sharding import Placement, ShardedModule
from stretto.ops import fp8
from stretto.ops.linear import linear
from stretto.ops.moves import JOIN, SHARE, SUM
from stretto.overlap.gradients import QueuedWeight
from stretto.overlap.scope import in_step


class Matrix(NamedTuple):
    name: str
    parts: list[Tensor]  # this rank's share, stacked by rows
    size: int  # values over all ranks


class Factors(NamedTuple):
    """LoRA's update `alpha / rank * b @ a` of a layer's weight, or of one of the matrices fused in it."""

    rank: int
    alpha: float
    part: int | None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def a(self) -> str:
        """The name of the parameter `[rank, in]`."""
        return "lora_a" if self.part is None else f"lora_a_{self.part}"

    @property
    def b(self) -> str:
        """The name of the parameter `[out, rank]`."""
        return "lora_b" if self.part is None else f"lora_b_{self.part}"


class ParallelLinear(ShardedModule):
    """What the column- and row-parallel layers have in common: the local matmul."""

    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor
    lora_b: Tensor

    def __init__(self, in_features: int, out_features: int, group: GroupLike) -> None:
        super().__init__(group)
        self.in_features, self.out_features = in_features, out_features
        self.fp8 = False
        self.part_rows = [range(out_features)]  # the output features of each fused matrix, over all ranks
        self.lora: tuple[Factors, ...] = ()
        self.lora_dropout: nn.Dropout | None = None
        self.register_parameter("bias", None)

    def add_lora(self, rank: int, alpha: float, part: int | None = None, dropout: float = 0.0) -> None:
        """Add `alpha / rank * b @ a` to the weight, or a part. One factor is sharded as the weight is."""
        factors = Factors(rank, alpha, part)
        self.lora += (factors,)
        self._place_lora(
            factors, (3 * self.in_features) ** -0.5, device=self.weight.device, dtype=self.weight.dtype
        )
        if dropout:
            self.lora_dropout = nn.Dropout(dropout).train(self.training)

    def trained_matrices(self) -> list[Matrix]:
        """Those whose gradient is one matmul. In fp8 the weight's is part of that kernel instead."""
        names = [*([] if self.fp8 else ["weight"]), *(name for f in self.lora for name in (f.a, f.b))]
        return [
            Matrix(name, self._parts(name), math.prod(self.placements[name].shape))
            for name in names
            if getattr(self, name).requires_grad
        ]

    def _place_lora(self, factors: Factors, std: float, **factory: Any) -> None:
        raise NotImplementedError

    def _parts(self, name: str) -> list[Tensor]:
        """The parameters that, stacked by rows, make up this rank's share of `name`."""
        return [getattr(self, key) for key in (name, f"shared_{name}") if key in self.placements]

    def _local(self, name: str) -> Any:
        own = getattr(self, name)
        return torch.cat(self._parts(name)) if f"shared_{name}" in self.placements else own

    def _matmul(self, x: Tensor, name: str, bias: Tensor | None = None) -> Tensor:
        if isinstance(queued := getattr(self, name), QueuedWeight):
            return queued.linear(x, bias)
        return linear(x, self._local(name), bias)

    def _affine(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = fp8.linear(x, self._local("weight"), bias) if self.fp8 else self._matmul(x, "weight", bias)
        if not self.lora:
            return y
        x = x if self.lora_dropout is None else self.lora_dropout(x)
        return self._updated(
            y, {f.part: self._matmul(self._matmul(x, f.a) * f.scale, f.b) for f in self.lora}
        )

    def _updated(self, y: Tensor, updates: dict[int | None, Tensor]) -> Tensor:
        """`y` plus LoRA's results, which are given by part."""
        return y + updates[None]

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, tp={self.group.size}"


def parallel_linears(modules: Iterable[nn.Module]) -> list[ParallelLinear]:
    return [layer for module in modules for layer in module.modules() if isinstance(layer, ParallelLinear)]


@builtin
class ColumnParallelLinear(ParallelLinear):
    """Each rank computes some output features: `[..., in]` -> `[..., local out]`.

    Features are dealt in whole `unit`s, such as heads. With `parts`, the output is that many equal
    matrices fused, and each is split alike. `gather_output` returns `[..., out]` on every rank.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: GroupLike = None,
        gather_output: bool = False,
        unit: int = 1,
        parts: int = 1,
        std: float = 0.02,
        **factory: Any,
    ) -> None:
        super().__init__(in_features, out_features, group)
        if out_features % parts:
            raise StrettoError(f"parts={parts} must divide out_features={out_features}.")
        self.gather_output, self.unit = gather_output, unit
        self.spans = self._deal(unit, parts)
        self.part_rows = [
            range(first.start, last.stop) for first, last in zip(self.spans[0], self.spans[-1], strict=True)
        ]
        self._place_rows("weight", (in_features,), std, **factory)
        if bias:
            self._place_rows("bias", (), 0.0, **factory)

    def _deal(self, unit: int, parts: int) -> list[tuple[range, ...]]:
        """The output features of every rank."""
        width = self.out_features // parts
        return [
            tuple(range(part * width + span.start, part * width + span.stop) for part in range(parts))
            for span in partition(width, self.group.size, unit)
        ]

    def _place_rows(self, name: str, row: tuple[int, ...], std: float, **factory: Any) -> None:
        self.place(
            name,
            Placement(name, (self.out_features, *row), 0, self.spans[self.group.rank], std=std),
            **factory,
        )

    def _place_lora(self, factors: Factors, std: float, **factory: Any) -> None:
        self.place(factors.a, self.replicated(factors.a, (factors.rank, self.in_features), std), **factory)
        if factors.part is None:
            self._place_rows(factors.b, (factors.rank,), 0.0, **factory)
            return
        rows, span = self.part_rows[factors.part], self.spans[self.group.rank][factors.part]
        # The rows are held by the same ranks as the weight's are. Only keys and values can be shared.
        like = self.placements[
            "shared_weight" if factors.part and "shared_weight" in self.placements else "weight"
        ]
        own = range(span.start - rows.start, span.stop - rows.start)
        self.place(
            factors.b,
            replace(like, name=factors.b, shape=(len(rows), factors.rank), spans=(own,), std=0.0),
            **factory,
        )

    def _updated(self, y: Tensor, updates: dict[int | None, Tensor]) -> Tensor:
        if None in updates:
            return y + updates[None]
        parts = y.split([len(span) for span in self.spans[self.group.rank]], -1)
        return torch.cat([part + updates[i] if i in updates else part for i, part in enumerate(parts)], -1)

    def forward(self, x: Tensor) -> Tensor:
        if not self.gather_output and in_step(self):
            return self._affine(x, self._local("bias"))
        with summed_gradients([self] if self.lora or "shared_weight" in self.placements else [], self.group):
            y = self._affine(self.group.move(x, SHARE), self._local("bias"))
        return self._gather(y) if self.gather_output else y

    def _gather(self, y: Tensor) -> Tensor:
        if self.group.size == 1:
            return y
        widths = [[len(span) for span in spans] for spans in self.spans]
        widest = max(map(sum, widths))
        everyone = self.group.move(F.pad(y, (0, widest - y.shape[-1]))[None], JOIN)
        pieces = [
            x.split([*sizes, widest - sum(sizes)], -1)[:-1] for x, sizes in zip(everyone, widths, strict=True)
        ]
        return torch.cat([piece for part in zip(*pieces, strict=True) for piece in part], -1)


@builtin
class RowParallelLinear(ParallelLinear):
    """Each rank multiplies some input features: `[..., local in]` -> `[..., out]`, summed over ranks.

    `unit` is that of the column-parallel layer before it; or give every rank's input `features`.
    Inside a block it returns a `Partial`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: GroupLike = None,
        unit: int = 1,
        features: Sequence[range] | None = None,
        std: float = 0.02,
        **factory: Any,
    ) -> None:
        super().__init__(in_features, out_features, group)
        span = (features or partition(in_features, self.group.size, unit))[self.group.rank]
        self.place("weight", Placement("weight", (out_features, in_features), 1, (span,), std=std), **factory)
        if bias:
            self.place("bias", self.replicated("bias", (out_features,)), **factory)

    def _place_lora(self, factors: Factors, std: float, **factory: Any) -> None:
        a, b, rank = factors.a, factors.b, factors.rank
        self.place(
            a, replace(self.placements["weight"], name=a, shape=(rank, self.in_features), std=std), **factory
        )
        self.place(b, self.replicated(b, (self.out_features, rank)), **factory)

    def forward(self, x: Tensor) -> Any:
        if in_step(self):
            return Partial(self._term(x))
        with summed_gradients([self], self.group):
            return self.group.move(self._term(x), SUM)

    def _term(self, x: Tensor) -> Tensor:
        # Only the first rank's term has the bias; the others keep it in their graph, as zeros.
        return self._affine(x, self.bias * 0 if self.bias is not None and self.group.rank else self.bias)


def deal_heads(heads: int, kv_heads: int, ranks: int) -> list[tuple[range, range]]:
    """Every rank's query heads and KV heads. With more ranks than KV heads, those are shared."""
    per_kv = heads // kv_heads
    if ranks <= kv_heads:
        return [(range(kv.start * per_kv, kv.stop * per_kv), kv) for kv in partition(kv_heads, ranks)]
    return [
        (range(kv * per_kv + queries.start, kv * per_kv + queries.stop), range(kv, kv + 1))
        for kv, holders in enumerate(partition(ranks, kv_heads))
        for queries in partition(per_kv, len(holders))
    ]


@builtin
class QKVParallelLinear(ColumnParallelLinear):
    """Queries, keys and values in one matmul: `[..., in]` -> three `[..., local heads, head_size]`.

    With `query_parts`, each query head is that many times as wide. With `kv_parts=1` one matrix makes both
    keys and values, and with 0 there are only queries.

    A KV head that several ranks hold is a parameter of its own (`shared_weight`, `shared_bias`),
    because its gradient is summed and must count once in a norm.
    """

    def __init__(
        self,
        in_features: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        bias: bool = True,
        *,
        query_parts: int = 1,
        kv_parts: int = 2,
        **options: Any,
    ) -> None:
        if heads % kv_heads:
            raise StrettoError(f"kv_heads={kv_heads} must divide heads={heads}.")
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.query_parts, self.kv_parts = query_parts, kv_parts
        options["unit"] = head_size
        self.dealt = deal_heads(heads, kv_heads, Group(options.get("group")).size)
        super().__init__(
            in_features, (query_parts * heads + kv_parts * kv_heads) * head_size, bias, **options
        )
        queries, keys = self.dealt[self.group.rank]
        self.local_heads = [len(queries), len(keys), len(keys)]

    @property
    def query_features(self) -> list[range]:
        """Every rank's share of the attention's output, for the row-parallel layer that follows."""
        return [range(q.start * self.head_size, q.stop * self.head_size) for q, _ in self.dealt]

    def _deal(self, unit: int, parts: int) -> list[tuple[range, ...]]:
        def rows(first: int, heads: range, parts: int = 1) -> range:
            return range((first + parts * heads.start) * unit, (first + parts * heads.stop) * unit)

        firsts = [self.query_parts * self.heads + part * self.kv_heads for part in range(self.kv_parts)]
        return [
            (rows(0, q, self.query_parts), *(rows(first, kv) for first in firsts)) for q, kv in self.dealt
        ]

    def _place_rows(self, name: str, row: tuple[int, ...], std: float, **factory: Any) -> None:
        if self.group.size <= self.kv_heads or not self.kv_parts:
            return super()._place_rows(name, row, std, **factory)
        rank = self.group.rank
        spans, kv = self.spans[rank], self.dealt[rank][1]
        queries = Placement(name, (self.out_features, *row), 0, spans[:1], std=std)
        ranks = partition(self.group.size, self.kv_heads)[kv.start]
        self.place(name, queries, **factory)
        shared = replace(
            queries, spans=spans[1:], owner=rank == ranks.start, holders=Holders(ranks, self.kv_heads)
        )
        self.place(f"shared_{name}", shared, **factory)

    def forward(self, x: Tensor) -> Any:
        queries, keys, _ = self.local_heads
        sizes = [self.query_parts * queries, *[keys] * self.kv_parts]
        q, *kv = super().forward(x).unflatten(-1, (sum(sizes), self.head_size)).split(sizes, -2)
        if self.query_parts > 1:
            q = q.view(*q.shape[:-2], queries, self.query_parts * self.head_size)
        return (q, *kv, *kv) if self.kv_parts == 1 else (q, *kv)
