"""Attention by FlexAttention, for what flash attention cannot serve: wide heads and soft caps.

Each query sees one run of keys, so documents and windows are two numbers a query. They are worked out on the
device, and are data to the compiled kernel. Shapes are those of `stretto.ops.attention`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from stretto.errors import StrettoError
from stretto.ops.softmax import capped
from stretto.runtime.private import as_outside_an_op, compiler_settings, expect_other_sizes

BLOCK = 128  # queries and keys in a block of the mask
HEAD_SIZES = range(16, 513)
# By the widest head that they serve: queries, keys, warps and stages.
_FORWARD_TILES = {128: (64, 64, 4, 2), 256: (64, 32, 4, 2), 512: (32, 32, 4, 1)}
_ROOMY_FORWARD_TILE = (64, 32, 8, 2)
# Likewise: the tokens in a step of the loop, those whose gradients it sums, warps and stages.
_BACKWARD_TILES = {128: (32, 64, 4, 2), 256: (32, 32, 4, 1), 512: (16, 16, 4, 1)}


def visible_keys(offsets: Tensor, n: int, m: int, window: int) -> tuple[Tensor, Tensor]:
    """The first and the last of `m` keys that each of `n` queries sees. Both rise from query to query."""
    queries = torch.arange(n, dtype=offsets.dtype, device=offsets.device)
    first = offsets[1].index_select(0, torch.searchsorted(offsets[0], queries, right=True) - 1)
    last = queries + (m - n)
    return first.maximum(last - (window - 1)) if 0 < window < m else first, last


def block_tables(first: Tensor, last: Tensor, m: int) -> list[Tensor]:
    """The eight tensors of a `BlockMask`, in its order, from the corners of each block.

    torch's `create_block_mask` would visit every pair of a query and a key.
    """
    # Queries that fill up the last block see nothing, so that none of its blocks is full.
    padding = (0, -len(first) % BLOCK)
    firsts = F.pad(first, padding, value=m).view(-1, BLOCK)
    lasts = F.pad(last, padding, value=m - 1).view(-1, BLOCK)
    starts = torch.arange(0, m, BLOCK, dtype=first.dtype, device=first.device)
    ends = starts + (BLOCK - 1)
    full = (starts >= firsts[:, -1:]) & (ends <= lasts[:, :1])
    partial = (ends >= firsts[:, :1]) & (starts <= lasts[:, -1:]) & ~full
    tables = []
    for blocks in (partial, full, partial.T, full.T):
        blocks = blocks[None, None].to(torch.int8, memory_format=torch.contiguous_format)
        order = blocks.argsort(dim=-1, descending=True, stable=True)
        tables += [blocks.sum(-1, dtype=torch.int32), order.to(torch.int32)]
    return tables


def kernel_options(head_size: int, capability: tuple[int, int]) -> dict[str, Any]:
    """Tiles that fit in the card's shared memory. For wide heads, torch's defaults do not on every card."""
    options: dict[str, Any] = {"BACKEND": "TRITON"}  # and never the kernel for decoding
    is_roomy = capability[0] in (9, 10)  # 227 KiB; no card from Ampere on has less than 99
    if is_roomy and head_size in (64, 128, 256):  # torch has tuned these
        return options
    width = next(width for width in _FORWARD_TILES if head_size <= width)
    forward = _ROOMY_FORWARD_TILE if is_roomy and width == 512 else _FORWARD_TILES[width]
    inner, outer, warps, stages = _BACKWARD_TILES[width]
    return options | {
        **{
            f"fwd_{name}": n
            for name, n in zip(("BLOCK_M", "BLOCK_N", "num_warps", "num_stages"), forward, strict=True)
        },
        **dict.fromkeys(("bwd_BLOCK_M1", "bwd_BLOCK_N2"), inner),
        **dict.fromkeys(("bwd_BLOCK_N1", "bwd_BLOCK_M2"), outer),
        "bwd_num_warps": warps,
        "bwd_num_stages": stages,
    }


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor,
    last: Tensor,
    tables: list[Tensor],
    scale: float | None,
    soft_cap: float | None,
    options: Any,
) -> Tensor:
    if not torch.compiler.is_compiling():  # FlexAttention would then hold all scores at once
        raise StrettoError(
            "These heads need FlexAttention, which needs torch.compile, and that is turned off. "
            "Turn it on, or set train.fused_attention=false."
        )

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[query]) & (key <= last[query])

    def cap(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return capped(score, soft_cap)

    mask = BlockMask((q.shape[0], k.shape[0]), *tables, (BLOCK, BLOCK), sees)  # type: ignore[arg-type, call-arg]
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out: Any = flex_attention(q, k, v, cap if soft_cap else None, mask, scale, True, kernel_options=options)
    return out[0].transpose(0, 1)


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    """The numbers of tokens may vary. All else, such as the scale, is a constant of the kernel."""
    return torch.compile(_attend, fullgraph=True, dynamic=False)


def forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, window: int, scale: float | None, soft_cap: float | None
) -> Tensor:
    with as_outside_an_op(), torch.no_grad():
        return _run(_operands(q, k, v), offsets, window, scale, soft_cap).contiguous()


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The `options` are those of `forward`, which runs again: only autograd reaches the backward kernel."""
    with as_outside_an_op():
        operands = [x.requires_grad_() for x in _operands(q, k, v)]
        dq, dk, dv = torch.autograd.grad(_run(operands, *options), operands, grad.contiguous())
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


def _operands(*tensors: Tensor) -> list[Tensor]:
    """With one layout, since each other would compile again."""
    return [x.detach().contiguous() for x in tensors]


def _run(
    operands: list[Tensor], offsets: Tensor, window: int, scale: float | None, soft_cap: float | None
) -> Tensor:
    q, k, v = operands
    first, last = visible_keys(offsets, len(q), len(k), window)
    tables = block_tables(first, last, len(k))
    for x in (q, k, v, first, last):
        expect_other_sizes(x, 0)
    for table in tables:
        for dim in range(2, table.dim()):
            expect_other_sizes(table, dim)
    options = kernel_options(q.shape[-1], torch.cuda.get_device_capability(q.device))
    # The audit of a user's sublayer turns the compiler off, but here it only builds the kernel.
    with compiler_settings(), torch.compiler.set_stance("default"):
        return _compiled()(q, k, v, first, last, tables, scale, soft_cap, options)
