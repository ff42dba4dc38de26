"""Blocking collectives that can be differentiated any number of times.

Across the ranks of a group, a tensor is one of four kinds, and its kind fixes its gradient's:

    kind        each rank holds         and its gradient is
    ordinary    the whole value         ordinary
    replicated  the whole value         partial
    partial     one term of a sum       replicated
    sharded     some rows               sharded

Users see ordinary tensors. Sharded weights multiply replicated ones. A move turns one kind into
another, and its backward is its transpose, which is a move as well.
"""

from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup


class Move(Enum):
    SUM = "partial to ordinary"
    SHARE = "ordinary to replicated"
    FIRST = "ordinary to partial"
    TRUST = "replicated to ordinary"
    SPLIT = "ordinary to sharded"
    JOIN = "sharded to ordinary"


SUM, SHARE, FIRST, TRUST, SPLIT, JOIN = Move
_TRANSPOSE = {SUM: SHARE, SHARE: SUM, FIRST: TRUST, TRUST: FIRST, SPLIT: JOIN, JOIN: SPLIT}


def move(x: Tensor, how: Move, group: ProcessGroup | None) -> Tensor:
    """Change the kind of `x`. SPLIT and JOIN act on dimension 0, in equal shards."""
    if group is None or group.size() == 1:
        return x
    return _Move.apply(x, how, group)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, how: Move, group: ProcessGroup) -> Tensor:
        ctx.how, ctx.group = how, group
        # Functional collectives, because a captured graph keeps their waits.
        c10d = torch.ops._c10d_functional
        if how is SUM:
            return c10d.wait_tensor(c10d.all_reduce(x.contiguous(), "sum", group.group_name))
        if how is JOIN:
            return c10d.wait_tensor(
                c10d.all_gather_into_tensor(x.contiguous(), group.size(), group.group_name)
            )
        if how is SPLIT:
            # Sums inherit the shard's layout, and collectives take only contiguous tensors.
            return x.tensor_split(group.size())[group.rank()].clone(memory_format=torch.contiguous_format)
        if how is FIRST and group.rank() > 0:
            return torch.zeros_like(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(grad, _TRANSPOSE[ctx.how], ctx.group), None, None
