"""A GPT-style language model made of the layers in this package."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stretto.comm import Group, GroupLike, Partial
from stretto.errors import StrettoError, require_choice
from stretto.models import decoding
from stretto.models.building import build_block, build_norm
from stretto.models.config import GPTConfig
from stretto.models.inputs import Inputs, StaticShapes, Targets, next_tokens
from stretto.models.own_loss import slice_loss_of
from stretto.nn.builtin import builtin
from stretto.nn.decoder import ParallelContextDecoder
from stretto.nn.linear import ParallelLinear
from stretto.nn.vocabulary import IGNORED, VocabParallelEmbedding, VocabParallelHead, check_ids
from stretto.ops.cross_entropy import GradientSum
from stretto.overlap import Packing, Slice
from stretto.overlap.gradients import WeightGradients
from stretto.overlap.slices import Offsets, upload
from stretto.runtime.private import is_tracing, never_compiled


@builtin
class LanguageModel(nn.Module):
    """Embedding, decoder and head. `slices`, `wire`, `recompute` and `compiled` are the decoder's."""

    def __init__(
        self,
        config: GPTConfig,
        *,
        group: GroupLike = None,
        slices: int | None = None,
        wire: str = "exact",
        recompute: str = "none",
        compiled: bool | str = False,
        fp8: bool = False,
        sparse_embedding: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if sparse_embedding and config.tied:
            raise StrettoError(
                "A tied embedding's gradient touches every row: sparse gradients need tied=false."
            )
        self.config, self.group = config, Group(group)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        ends: dict[str, Any] = {"group": group, "std": config.init_std, **factory}
        self.embedding = VocabParallelEmbedding(
            config.vocab_size,
            config.hidden_size,
            sparse=sparse_embedding,
            scale=config.embedding_scale,
            **ends,
        )
        learned = config.positions == "learned"
        self.positions = (
            VocabParallelEmbedding(config.max_positions, config.hidden_size, **ends) if learned else None
        )
        self.decoder = ParallelContextDecoder(
            [build_block(config, group, layer, **factory) for layer in range(config.layers)],
            build_norm(config, **factory),
            group=group,
            slices=slices,
            wire=wire,
            recompute=recompute,
            compiled=compiled,
            dropout=config.embedding_dropout,
        )
        self.head = VocabParallelHead(
            config.hidden_size,
            config.vocab_size,
            config.head_bias,
            scale=config.logit_scale,
            cap=config.logit_cap,
            **ends,
        )
        self._tie()
        self.register_load_state_dict_post_hook(LanguageModel._tie)
        for module in self.decoder.modules():
            if isinstance(module, ParallelLinear):
                module.fp8 = fp8

    def _tie(self, *_: Any) -> None:
        """Moves to or from the meta device, and loads that assign, make one new parameter per module."""
        if self.config.tied:
            for key in self.embedding.placements:  # the weight, and LoRA's update of some rows
                setattr(self.head, key, getattr(self.embedding, key))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._tie()
        return self

    @property
    def device(self) -> torch.device:
        """In a pipeline, other ranks' parameters are on the meta device."""
        return next((p.device for p in self.parameters() if not p.is_meta), torch.device("meta"))

    def forward(
        self,
        ids: Tensor | Inputs,
        labels: Tensor | None = None,
        *,
        offsets: Offsets = None,
        reduction: str = "mean",
        losses: list[Tensor] | None = None,
    ) -> Tensor:
        """`ids [batch, seq]` -> logits `[batch, seq, vocab]`, or with `labels` the loss, on every rank.

        `offsets` are where documents start in the flattened batch, from 0 to the number of tokens.
        Inputs may stay on the host, which spares a GPU a synchronisation. Sublayers' auxiliary losses
        are added to the summed loss; where logits are returned, they are appended to `losses`.
        """
        require_choice("reduction", reduction, ("mean", "sum"))
        inputs = ids if isinstance(ids, Inputs) else self.prepare(ids, labels, offsets)
        if inputs.count is None:
            x = self.decoder(
                self.embed(inputs.ids.flatten(), inputs.slices),
                ids=inputs.ids,
                slices=inputs.slices,
                losses=losses,
            )
            return self.head(x.unflatten(0, inputs.ids.shape))
        total = self._summed_loss(inputs, None)
        return total / inputs.count if reduction == "mean" else total

    def loss(
        self, ids: Tensor, labels: Tensor, *, offsets: Offsets = None, reduction: str = "mean"
    ) -> Tensor:
        """Cross-entropy of each next token. `labels` are unshifted, -100 is ignored; no targets give 0."""
        return self(ids, labels, offsets=offsets, reduction=reduction)

    def add_gradient(self, inputs: Inputs, gradients: WeightGradients) -> Tensor:
        """A forward and a backward pass for `gradients.scale` times the summed loss, which is returned."""
        loss = self._summed_loss(inputs, gradients) * gradients.scale
        loss.backward()
        return loss.detach()

    def _summed_loss(self, inputs: Inputs, gradients: WeightGradients | None) -> Tensor:
        def loss(i: int, x: Tensor) -> Tensor:
            return slice_loss_of(self, x, inputs.targets[i], gradients)

        x = self.embed(inputs.ids.flatten(), inputs.slices)
        auxiliary: list[Tensor] = []
        by_slice = self.decoder(
            x, ids=inputs.ids, slices=inputs.slices, head=loss, losses=auxiliary, gradients=gradients
        )
        return torch.stack([*by_slice, *auxiliary]).sum()

    def slice_loss(self, x: Tensor, targets: Targets, gradients: WeightGradients | None) -> Tensor:
        """The summed loss of one slice, from its normed and replicated `x [tokens, hidden]`."""
        promise = {}  # a user's head takes none
        if gradients and gradients.defers and self.head.weight.requires_grad:
            promise["into"] = GradientSum(gradients.sums[self.head.weight], gradients.scale)
        x = x if targets.rows is None else x.index_select(0, targets.rows)
        return self.head(x, targets.ids, replicated=True, **promise)

    def static_shapes(self, labels: Tensor, offsets: Offsets) -> StaticShapes:
        """The smallest that hold this batch."""
        packing = Packing.of(labels.shape[0], labels.shape[1], offsets)
        return StaticShapes.of(packing, self.decoder.cuts(packing.rows), labels)

    @never_compiled
    def prepare(
        self, ids: Tensor, labels: Tensor | None, offsets: Offsets = None, static: StaticShapes | None = None
    ) -> Inputs:
        """The host's part of `forward`."""
        if ids.dim() != 2 or (labels is not None and labels.shape != ids.shape):
            shapes = " and ".join(str(list(x.shape)) for x in (ids, labels) if x is not None)
            raise StrettoError(f"ids and labels must both be [batch, seq], not {shapes}.")
        check_ids(ids, self.config.vocab_size, "token id")
        packing, device = Packing.of(ids.shape[0], ids.shape[1], offsets), self.device
        self.check_length(packing.longest)
        slices = self.decoder.cut(packing, device, static.room if static else None)
        if labels is None:
            return Inputs(upload(ids, device), slices, [], None)
        labels = labels if labels.is_meta or is_tracing() else labels.cpu()
        check_ids(labels, self.config.vocab_size, "label", IGNORED)
        following = next_tokens(labels, packing)
        targets = [Targets.of(part, device, static) for part in following.split([len(s) for s in slices])]
        return Inputs(
            upload(ids, device), slices, targets, upload((following != IGNORED).sum().clamp(min=1), device)
        )

    def check_length(self, tokens: int) -> None:
        if self.positions is not None and tokens > self.config.max_positions:
            raise StrettoError(
                f"A sequence of {tokens} tokens is longer than the model's {self.config.max_positions} "
                "learned positions: shorten it."
            )

    def embed(self, ids: Tensor, slices: Sequence[Slice]) -> Partial:
        """This rank's term of the embeddings of `ids [tokens]`."""
        x = self.embedding(ids, partial=True)
        if self.positions is None:
            return x
        return Partial(x.term + self.positions(torch.cat([s.positions for s in slices]), partial=True).term)

    def generate(self, prompts: Sequence[Sequence[int]], **options: Any) -> Iterator[list[int | None]]:
        """Continue `prompts`, a token at a time. See `stretto.models.decoding.generate`."""
        return decoding.generate(self, prompts, **options)
