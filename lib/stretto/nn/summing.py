"""A sum over the ranks in the middle of a sublayer, such as a norm across all heads needs.

Such a sublayer has `sums_over_ranks`, and a method `before_sum` that its `forward` calls through `summed`.
The schedule runs that method on every slice first, and the rest of `forward` once the sums have arrived.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stretto.comm import Group, GroupLike, Partial
from stretto.nn.builtin import builtin
from stretto.ops.moves import SHARE, SUM
from stretto.ops.norm import norm
from stretto.overlap import Context
from stretto.overlap.carried import Tensors


def summed(
    before_sum: Callable[[Tensor, Context], Tensors], x: Tensor, context: Context, group: Group
) -> Tensors:
    """What `before_sum` returns, with the first tensor, `[tokens, n]`, summed over the ranks.

    A hook or a wrapper may change `x`. A step that has one is not run in halves, and waits for the sum here.
    """
    if context.summed:
        return context.summed
    terms, *others = before_sum(x, context)
    return group.move(group.move(terms, SUM), SHARE), *others


def first_half(sublayer: Any, x: Tensor, context: Context) -> Partial:
    """A sublayer's `before_sum` as the update of a step."""
    terms, *others = sublayer.before_sum(x, context)
    context.hand_on(*others)
    return Partial(terms)


def sum_of_squares(x: Tensor) -> Tensor:
    """`[tokens, features]` -> `[tokens]`, in fp32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).square().sum(1)


def normalized(x: Tensor, mean_square: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm's result for some features `x [tokens, features]`, given `mean_square [tokens]` of all."""
    return (x * (mean_square[:, None] + eps).rsqrt() * weight).to(x.dtype)


@builtin
class WholeRMSNorm(nn.RMSNorm):
    """RMSNorm across `size` features, of which this rank has `features`. The weight is replicated.

    Where several ranks have the same features, only one of them `counts` them.
    """

    eps: float

    def __init__(
        self, size: int, eps: float, features: range, counts: bool = True, *, group: GroupLike, **factory: Any
    ) -> None:
        super().__init__(size, eps, **factory)
        self.size, self.start, self.stop, self.counts = size, features.start, features.stop, counts
        self.alone = Group(group).size == 1  # then the fused kernel finds the squares itself

    def squares(self, x: Tensor) -> Tensor:
        """This rank's term of each token's sum of squares: `[tokens, local heads, size]` -> `[tokens]`."""
        if self.alone:
            return x.new_zeros(x.shape[0])
        # A rank that does not count keeps x in its graph, so that all ranks make the same collectives.
        return sum_of_squares(x.flatten(1)) * self.counts

    def forward(self, x: Tensor, squares: Tensor) -> Tensor:  # type: ignore[override]
        """`squares` are summed over the ranks."""
        if self.alone:
            return norm(x.flatten(1), self.weight, None, self.eps, False).view(x.shape)
        weight = self.weight[self.start : self.stop]
        return normalized(x.flatten(1), squares / self.size, weight, self.eps).view(x.shape)
