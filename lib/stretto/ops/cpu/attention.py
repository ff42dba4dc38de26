"""Attention by torch's flash kernel for CPUs, one tile of queries at a time. That kernel has no dropout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stretto.ops import attention_tiles
from stretto.ops.attention_tiles import Tile, causal_mask, new_results, sum_gradients, tiles

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

# The kernel skips masked keys only in blocks of 512, so up to this length tiles are quicker.
_LONG = 1024


def _dense_heads(x: Tensor) -> Tensor:
    """The kernel takes any strides but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


def forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, bounds: Tensor, window: int, dropout: float
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = map(_dense_heads, (q, k, v))
    if dropout or not q.numel():
        return attention_tiles.forward(q, k, v, offsets, bounds, window, dropout)
    out, lse, state = new_results(q)
    for tile in tiles(offsets, window, _LONG):
        operands = tile.operands(q, k, v)
        mask = None if tile.square else causal_mask(*operands[:2], window)
        y, sums = _flash(*operands, 0.0, tile.square, attn_mask=mask)
        tile.take(lse.T, tile.queries).copy_(sums)
        tile.take(out, tile.queries).copy_(y)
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
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = map(_dense_heads, (q, k, v))
    if dropout or not q.numel():
        return attention_tiles.backward(grad, q, k, v, out, lse, state, offsets, bounds, window, dropout)

    def gradients(_: int, tile: Tile) -> Sequence[Tensor]:
        operands = tile.operands(q, k, v)
        dy, y, sums = (tile.take(x, tile.queries) for x in (grad, out, lse.T))
        mask = None if tile.square else causal_mask(*operands[:2], window)
        return _flash_backward(dy, *operands, y, sums, 0.0, tile.square, attn_mask=mask)

    return sum_gradients(q, k, v, list(tiles(offsets, window, _LONG)), gradients)
