"""Attention by torch's flash kernel for CPUs, one tile of queries at a time.

That kernel has no dropout and no soft cap.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stretto.ops import attention_tiles
from stretto.ops.attention_tiles import Tile, causal_mask, new_results, sum_gradients, tiles

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

# The kernel skips masked keys only in blocks of 512, so up to this length tiles are quicker.
_LONG = 1024
# A mask makes the kernel a fifth slower, and a second call pays from so many queries and earlier keys on.
_MANY = 64


def _dense_heads(x: Tensor) -> Tensor:
    """The kernel takes any strides but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


def _split_off_past(offsets: Tensor, window: int) -> tuple[Tensor, Tile | None]:
    """The earlier keys of a document that a slice continues need no mask, as each query sees them all.

    Returns the offsets without those keys, and their tile.
    """
    (first_query, end_query), (first_key, end_key) = offsets[:, :2].tolist()
    queries, keys = end_query - first_query, end_key - first_key
    if min(queries, keys - queries) < _MANY or 0 < window < keys:
        return offsets, None
    own, whole = offsets.clone(), slice(None)
    own[1, 0] = end_key - queries
    return own, Tile(
        1, (slice(first_query, end_query), whole), (slice(first_key, end_key - queries), whole), False
    )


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
    q, k, v = map(_dense_heads, (q, k, v))
    if dropout or soft_cap or not q.numel():
        return attention_tiles.forward(q, k, v, offsets, bounds, window, dropout, scale, soft_cap)
    out, lse, state = new_results(q)
    offsets, past = _split_off_past(offsets, window)
    for tile in tiles(offsets, window, _LONG):
        operands = tile.operands(q, k, v)
        mask = None if tile.square else causal_mask(*operands[:2], window)
        y, sums = _flash(*operands, 0.0, tile.square, attn_mask=mask, scale=scale)
        tile.take(lse.T, tile.queries).copy_(sums)
        tile.take(out, tile.queries).copy_(y)
    if past:  # each set of keys counts by its share of the softmax's sum
        y, sums = _flash(*past.operands(q, k, v), scale=scale)
        own_y, own_sums = past.take(out, past.queries), past.take(lse.T, past.queries)
        own_y.copy_(own_y.to(sums.dtype).lerp(y.to(sums.dtype), (sums - own_sums).sigmoid()[..., None]))
        own_sums.copy_(own_sums.logaddexp(sums))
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
    q, k, v = map(_dense_heads, (q, k, v))
    if dropout or soft_cap or not q.numel():
        return attention_tiles.backward(
            grad, q, k, v, out, lse, state, offsets, bounds, window, dropout, scale, soft_cap
        )

    offsets, past = _split_off_past(offsets, window)

    def gradients(_: int, tile: Tile) -> Sequence[Tensor]:
        operands = tile.operands(q, k, v)
        dy, y, sums = (tile.take(x, tile.queries) for x in (grad, out, lse.T))
        mask = None if tile.square or tile is past else causal_mask(*operands[:2], window)
        return _flash_backward(dy, *operands, y, sums, 0.0, tile.square, attn_mask=mask, scale=scale)

    dq, dk, dv = sum_gradients(q, k, v, list(tiles(offsets, window, _LONG)), gradients)
    if past:
        past_dq, past_dk, past_dv = gradients(0, past)
        past.take(dq, past.queries).add_(past_dq)
        past.take(dk, past.keys).copy_(past_dk)
        past.take(dv, past.keys).copy_(past_dv)
    return dq, dk, dv
