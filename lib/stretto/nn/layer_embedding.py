"""A sublayer that feeds each layer an embedding of the tokens of its own."""

from typing import Any

import torch
from torch import Tensor, nn

from stretto.comm import Group, GroupLike
from stretto.comm.group import partition
from stretto.nn.builtin import builtin
from stretto.nn.linear import ColumnParallelLinear, RowParallelLinear
from stretto.nn.sharding import Placement, ShardedModule
from stretto.nn.sublayers import activate
from stretto.nn.summing import normalized, sum_of_squares, summed
from stretto.ops.embedding import embedding
from stretto.overlap import Context
from stretto.overlap.carried import TOKEN_IDS, Carried, Tensors


@builtin
class FeatureParallelEmbedding(ShardedModule):
    """Each rank holds some columns of every row, so none needs another: `[tokens]` -> `[tokens, local]`."""

    weight: Tensor

    def __init__(
        self, vocab_size: int, size: int, *, group: GroupLike = None, std: float = 0.02, **factory: Any
    ) -> None:
        super().__init__(group)
        self.span = partition(size, self.group.size)[self.group.rank]
        self.rows: Tensor | None = None  # the weight-gradient queue lends it those of a slice's ids
        self.place("weight", Placement("weight", (vocab_size, size), 1, (self.span,), std=std), **factory)

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight) if self.rows is None else self.rows


@builtin
class LayerEmbedding(nn.Module):
    """out(activation(gate(x)) * p), where e is the model's embedding of the ids and

        p = (norm(projection(e) / sqrt(hidden_size)) + table(ids) * sqrt(size)) / sqrt(2)

    Every layer has its own table and projection, so they lie in the layer's stage of a pipeline. The norm's
    weight is the same for all: the `first` layer holds it and hands it on, as its block does with e.
    """

    sums_over_ranks = True

    def __init__(
        self,
        hidden_size: int,
        size: int,
        vocab_size: int,
        activation: str = "gelu_tanh",
        *,
        first: bool,
        eps: float = 1e-6,
        group: GroupLike = None,
        std: float = 0.02,
        out_std: float = 0.02,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.hidden_size, self.size, self.activation, self.eps = hidden_size, size, activation, eps
        self.group, self.first = Group(group), first
        options: dict[str, Any] = {"group": group, **factory}
        self.table = FeatureParallelEmbedding(vocab_size, size, std=std, **options)
        self.projection = ColumnParallelLinear(hidden_size, size, False, std=std, **options)
        self.gate = ColumnParallelLinear(hidden_size, size, False, std=std, **options)
        self.out = RowParallelLinear(size, hidden_size, False, std=out_std, **options)
        self.start, self.stop = self.table.span.start, self.table.span.stop
        self.embedded = Carried("embedding of the tokens", (hidden_size,))
        weight = Carried("weight of the layer embeddings' norm", (self.stop - self.start,), dealt=size)
        self.reads = (TOKEN_IDS, self.embedded) if first else (TOKEN_IDS, self.embedded, weight)
        self.writes = (weight,) if first else ()
        if first:
            self.norm_weight = nn.Parameter(torch.ones(size, **factory))

    def reset_parameters(self) -> None:
        if self.first:
            nn.init.ones_(self.norm_weight)

    def before_sum(self, x: Tensor, context: Context) -> Tensors:
        projected = self.projection(context.received[1]) * self.hidden_size**-0.5
        return sum_of_squares(projected)[:, None], projected

    def forward(self, x: Tensor, context: Context) -> Any:
        squares, projected = summed(self.before_sum, x, context, self.group)
        if self.first:  # a copy for each token, as all that passes between steps and stages is by token
            weight = self.norm_weight[self.start : self.stop].repeat(x.shape[0], 1)
            context.hand_on(weight)
        else:
            weight = context.received[2]
        p = normalized(projected, squares[:, 0] / self.size, weight, self.eps)
        p = (p + self.table(context.received[0]) * self.size**0.5) * 2**-0.5
        return self.out(activate(self.activation, self.gate(x)) * p)
