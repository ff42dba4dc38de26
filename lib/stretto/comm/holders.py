"""Summing over those ranks of a group that hold the same values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from stretto.ops.moves import SUM, move


class Holders(NamedTuple):
    """The `ranks` of a group that hold the same values as this one. The group falls into `sets` such runs.

    All ranks hold a norm's weight, in one set. A shared KV head has a set of its own.
    """

    ranks: range
    sets: int = 1


def sum_over(holders: Holders, x: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of `x [n]` over the holders, with the same bits on each. All ranks of `group` call it."""
    return move(x, SUM, group) if holders.sets == 1 else _WithinSets.apply(x, holders.ranks, group, True)


class _WithinSets(torch.autograd.Function):
    """The moves SUM and SHARE within each set of holders. Each is the other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: range, group: ProcessGroup, sums: bool) -> Tensor:
        ctx.ranks, ctx.group, ctx.sums = ranks, group, sums
        if not sums:
            return x.view_as(x)
        # Each rank sends its term to its fellow holders alone, which takes no further process groups.
        rows = [int(rank in ranks) for rank in range(group.size())]
        c10d = torch.ops._c10d_functional
        terms = c10d.all_to_all_single(x.expand(len(ranks), -1).contiguous(), rows, rows, group.group_name)
        return c10d.wait_tensor(terms).sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _WithinSets.apply(grad, ctx.ranks, ctx.group, not ctx.sums), None, None, None
