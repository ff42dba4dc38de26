"""Causal attention over packed documents, one tile of queries at a time.

This is the plain reference. It serves any device without a variable-length kernel, and higher
derivatives. Shapes are those of `stretto.ops.attention`.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stretto.ops.softmax import cap_slope, capped

TILE = 256  # the most queries in a tile that has a mask


class Tile(NamedTuple):
    """Some queries of each of `runs` equal documents, aligned with the end of the keys that they see."""

    runs: int
    queries: tuple[slice, slice]  # the documents' tokens, and the tile's within each
    keys: tuple[slice, slice]
    square: bool  # the ordinary causal mask

    def take(self, x: Tensor, part: tuple[slice, slice]) -> Tensor:
        """`[tokens, heads, ...]` -> `[runs, heads, run, ...]`"""
        return x[part[0]].unflatten(0, (self.runs, -1))[:, part[1]].transpose(1, 2)

    def operands(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.take(q, self.queries), self.take(k, self.keys), self.take(v, self.keys)


def tiles(offsets: Tensor, window: int, whole_above: float = math.inf) -> Iterator[Tile]:
    """A document longer than `whole_above` is one tile, if it has the ordinary causal mask."""
    queries, keys = offsets.tolist()
    sizes = [(queries[i + 1] - queries[i], keys[i + 1] - keys[i]) for i in range(len(queries) - 1)]
    q, k = queries[0], keys[0]
    for (n, m), equal in itertools.groupby(sizes):
        runs, unlimited = len(list(equal)), not 0 < window < m
        # An explicit mask has a bounded number of rows, so memory is linear in length.
        height = 64 if (m if unlimited else window) <= 512 else TILE
        if unlimited and n == m > whole_above:
            height = n
        for first in range(0, n, height):
            last = min(first + height, n)
            oldest = 0 if unlimited else max(0, m - n + first - window + 1)
            yield Tile(
                runs,
                (slice(q, q + runs * n), slice(first, last)),
                (slice(k, k + runs * m), slice(oldest, m - n + last)),
                square=unlimited and n == m and first == 0,
            )
        q, k = q + runs * n, k + runs * m


def causal_mask(q: Tensor, k: Tensor, window: int) -> Tensor:
    n, m = q.shape[-2], k.shape[-2]
    mask = q.new_full((n, m), -torch.inf).triu(m - n + 1)
    return mask + q.new_full((n, m), -torch.inf).tril(m - n - window) if window else mask


class _Dense:
    """One tile in ordinary differentiable operations."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seed: int,
        window: int,
        dropout: float,
        scale: float | None,
        soft_cap: float | None,
    ) -> None:
        wide = torch.promote_types(q.dtype, torch.float32)
        self.scale, self.soft_cap = q.shape[-1] ** -0.5 if scale is None else scale, soft_cap
        self.q = q.to(wide).unflatten(1, (k.shape[1], -1))  # [runs, kv heads, group, run, size]
        self.k, self.v = k.to(wide).unsqueeze(2), v.to(wide).unsqueeze(2)
        self.scores = capped((self.q * self.scale) @ self.k.mT, soft_cap)
        self.weights = self.dropped = (self.scores + causal_mask(self.q, self.k, window)).softmax(-1)
        if dropout:
            generator = torch.Generator(q.device).manual_seed(seed)
            kept = torch.rand(self.weights.shape, generator=generator, device=q.device) >= dropout
            self.dropped = self.weights * kept / (1 - dropout)

    def forward(self) -> Tensor:
        return (self.dropped @ self.v).flatten(1, 2)

    def backward(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grad = grad.to(self.q.dtype).unflatten(1, self.q.shape[1:3])
        pull = grad @ self.v.mT * self.dropped
        scores = pull - self.weights * pull.sum(-1, keepdim=True)
        if self.soft_cap:
            scores = scores * cap_slope(self.scores, self.soft_cap)
        dq, dk = scores @ self.k * self.scale, (scores.mT @ self.q).sum(2) * self.scale
        return dq.flatten(1, 2), dk, (self.dropped.mT @ grad).sum(2)


def new_results(q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Room for the output, each query's log-sum-exp `[heads, n]`, and dropout's random state."""
    lse = q.new_zeros((q.shape[1], q.shape[0]), dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(q.shape), lse, q.new_zeros(2, dtype=torch.int64)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    bounds: Tensor,
    window: int,
    dropout: float,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, state = new_results(q)
    if dropout:
        state = torch.randint(2**62, (2,), device=q.device)
    for i, tile in enumerate(tiles(offsets, window) if q.numel() else ()):
        dense = _Dense(
            *tile.operands(q, k, v), int(state[0]) + i if dropout else 0, window, dropout, scale, soft_cap
        )
        tile.take(out, tile.queries).copy_(dense.forward())
    return out, lse, state


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    state: Tensor,
    offsets: Tensor,
    bounds: Tensor,
    window: int,
    dropout: float,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if not q.numel():  # a rank without heads stays connected to the graph
        return (grad + q).contiguous(), (k * 0).contiguous(), (v * 0).contiguous()

    def gradients(i: int, tile: Tile) -> Sequence[Tensor]:
        dense = _Dense(
            *tile.operands(q, k, v), int(state[0]) + i if dropout else 0, window, dropout, scale, soft_cap
        )
        return dense.backward(tile.take(grad, tile.queries))

    return sum_gradients(q, k, v, list(tiles(offsets, window)), gradients)


def sum_gradients(
    q: Tensor, k: Tensor, v: Tensor, parts: Sequence[Tile], gradients: Callable[[int, Tile], Sequence[Tensor]]
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, from those that `gradients` gives for each tile and its number."""
    share_keys = not all(tile.square for tile in parts)
    sums = torch.promote_types(k.dtype, torch.float32) if share_keys else k.dtype
    dq, dk, dv = q.new_empty(q.shape), k.new_zeros(k.shape, dtype=sums), v.new_zeros(v.shape, dtype=sums)
    for i, tile in enumerate(parts):
        tile_dq, tile_dk, tile_dv = gradients(i, tile)
        tile.take(dq, tile.queries).copy_(tile_dq)
        tile.take(dk, tile.keys).add_(tile_dk)
        tile.take(dv, tile.keys).add_(tile_dv)
    return dq, dk.to(k.dtype), dv.to(v.dtype)
