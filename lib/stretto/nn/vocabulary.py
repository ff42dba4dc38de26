"""The two ends of a language model, split over the vocabulary."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stretto.comm import Group, GroupLike, Partial
from stretto.comm.group import partition
from stretto.errors import StrettoError
from stretto.nn.builtin import builtin
from stretto.nn.linear import ColumnParallelLinear
from stretto.nn.sharding import Placement, ShardedModule
from stretto.nn.token_rows import TokenRows
from stretto.ops.cross_entropy import GradientSum, linear_cross_entropy
from stretto.ops.embedding import embedding
from stretto.ops.moves import SHARE, SUM
from stretto.ops.softmax import capped
from stretto.runtime.private import is_tracing

IGNORED = -100


def _unit(vocab_size: int, group: Group) -> int:
    """Large shares are whole multiples of 64 rows, which matrix kernels prefer."""
    return 64 if vocab_size >= 1024 * group.size else 1


def check_ids(ids: Tensor, size: int, what: str, ignored: int | None = None) -> None:
    """No rank holds an id outside the vocabulary, so unchecked it would silently count as nothing."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise StrettoError(f"Each {what} must be an int32 or int64, not {ids.dtype}.")
    if ids.is_meta or is_tracing():
        return
    outside = (ids < 0) | (ids >= size)
    if ignored is not None:
        outside &= ids != ignored
    if outside.any():
        raise StrettoError(
            f"The {what} {int(ids[outside][0])} is outside the vocabulary of {size}: "
            "check that the tokenizer belongs to this model."
        )


@builtin
class VocabParallelEmbedding(ShardedModule):
    """Each rank holds some rows: ids `[...]` -> `[..., embedding_dim]`.

    With `sparse`, the weight's gradient holds only the rows that were looked up. Rows are multiplied by
    `scale`, which is first rounded to the weight's type, as pretrained models were trained with it.
    """

    weight: Tensor
    lora_rows: Tensor
    token_rows: TokenRows | None = None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        group: GroupLike = None,
        sparse: bool = False,
        scale: float = 1.0,
        std: float = 0.02,
        **factory: Any,
    ) -> None:
        super().__init__(group)
        self.num_embeddings, self.embedding_dim, self.sparse = num_embeddings, embedding_dim, sparse
        self.scale = scale
        self.span = partition(num_embeddings, self.group.size, _unit(num_embeddings, self.group))[
            self.group.rank
        ]
        self.place(
            "weight",
            Placement("weight", (num_embeddings, embedding_dim), 0, (self.span,), std=std),
            **factory,
        )

    def forward(self, ids: Tensor, *, partial: bool = False) -> Any:
        """With `partial`, returns this rank's term for a decoder to sum, and trusts the ids."""
        if partial:
            return Partial(self._term(ids))
        check_ids(ids, self.num_embeddings, "token id")
        return self.group.move(self._term(ids), SUM)

    def train_tokens(self, tokens: Sequence[int]) -> None:
        """Add a trainable update to the rows of these ids."""
        self.token_rows = TokenRows.placed_in(self, tokens)

    def _term(self, ids: Tensor) -> Tensor:
        x = self._look_up(ids)
        if self.token_rows is not None:
            x = x + self.token_rows.look_up(ids, self.lora_rows)
        return x if self.scale == 1 else x * x.new_full((), self.scale)

    def _look_up(self, ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return embedding(ids, self.weight, self.sparse)
        if not self.span:
            return self.weight.sum(0).expand(*ids.shape, -1)
        local = (ids - self.span.start).clamp(0, len(self.span) - 1)
        elsewhere = local + self.span.start != ids
        return embedding(local, self.weight, self.sparse).masked_fill(elsewhere[..., None], 0)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, tp={self.group.size}"


@builtin
class VocabParallelHead(ColumnParallelLinear):
    """Logits, or their cross-entropy without ever holding them all.

    It is split as `VocabParallelEmbedding` is, so `head.weight = embedding.weight` ties the two.
    The logits are multiplied by `scale`. With a soft `cap`, each logit z then becomes cap * tanh(z / cap).
    """

    lora_rows: Tensor
    token_rows: TokenRows | None = None

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        bias: bool = False,
        *,
        group: GroupLike = None,
        scale: float = 1.0,
        cap: float | None = None,
        **options: Any,
    ) -> None:
        if cap is not None and not 0 < cap < math.inf:
            raise StrettoError(f"cap={cap} is not valid. Give a positive number, or None for no cap.")
        unit = _unit(vocab_size, Group(group))
        super().__init__(hidden_size, vocab_size, bias, group=group, gather_output=True, unit=unit, **options)
        self.scale, self.cap = scale, cap

    def train_tokens(self, tokens: Sequence[int]) -> None:
        """Add a trainable update to the rows of these ids."""
        self.token_rows = TokenRows.placed_in(self, tokens)

    def forward(
        self,
        x: Tensor,
        targets: Tensor | None = None,
        *,
        replicated: bool = False,
        into: GradientSum | None = None,
    ) -> Tensor:
        """`x [..., hidden]` -> logits `[..., vocab]`, or the loss summed over `targets [...]`.

        A target of -100 is ignored. `replicated` is for a decoder's `head=` function: the decoder
        sums x's gradient, and the targets are trusted. `into` is the trainer's, for the weight's gradient.
        """
        if not replicated:
            x = self.group.move(x, SHARE)
            if targets is not None:
                if targets.shape not in (x.shape[:-1], (x.shape[:-1].numel(),)):
                    raise StrettoError(f"targets must be {list(x.shape[:-1])}, not {list(targets.shape)}.")
                check_ids(targets, self.out_features, "target", IGNORED)
        bias = self.bias
        if self.scale != 1:  # the inputs are far fewer than the logits
            x, bias = x * self.scale, None if bias is None else bias * self.scale
        if targets is None:
            logits = self._affine(x, bias)
            if self.token_rows:
                self.token_rows.logits(x, self.lora_rows).add_to_(logits)
            return self._gather(capped(logits, self.cap))
        first, group = (
            self.spans[self.group.rank][0].start,
            self.group.process_group if self.group.size > 1 else None,
        )
        x = x.flatten(0, -2)
        extra = self.token_rows.logits(x, self.lora_rows) if self.token_rows else None
        return linear_cross_entropy(
            x, self.weight, bias, targets.flatten().long(), first, group, into, extra, self.cap
        )
