"""The language model with what connects it to Hugging Face: its folders and its Trainer."""

import os
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

from stretto.comm import GroupLike
from stretto.data import Tokenizer
from stretto.errors import StrettoError
from stretto.hf.batches import labels_and_offsets
from stretto.hf.carried import Carried
from stretto.hf.config import CONTEXT_KEYS, DROPOUT_KEYS, overridden
from stretto.hf.gather import gather_on_first_rank
from stretto.hf.pretrained import Pretrained
from stretto.hf.tensors import Read
from stretto.hf.writer import export
from stretto.models.inputs import Inputs, next_tokens
from stretto.models.language_model import LanguageModel
from stretto.nn import Fill, materialize
from stretto.nn.builtin import builtin
from stretto.nn.lora import Lora, adapted_layers
from stretto.nn.vocabulary import IGNORED, check_ids
from stretto.overlap import Packing
from stretto.overlap.slices import Offsets


@builtin
class GPT(LanguageModel):
    # What `from_pretrained` found: the name of the base, and the folders with its configs and tokenizer.
    _base: str | None = None
    _metadata: Sequence[Path] = ()
    _carried: str | None = None  # on the first rank, the digest of the weights that it left in those files
    _adapter: Lora | None = None  # one that it loaded to train on
    _merged = False  # whether it merged one, so that the weights are no longer the base's

    # These have the Trainer pass `num_items_in_batch`, and count in it all labels but each row's first.
    accepts_loss_kwargs = True
    loss_type = "ForCausalLM"

    def forward(
        self,
        ids: Tensor | Inputs | None = None,
        labels: Tensor | None = None,
        *,
        offsets: Offsets = None,
        reduction: str = "mean",
        losses: list[Tensor] | None = None,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """`ids [batch, seq]` -> logits `[batch, seq, vocab]`, or with `labels` the loss, on every rank.

        The last four arguments are transformers'. Given `input_ids` in place of `ids`, the result is a dict
        with `loss`, `logits` or both. `num_items_in_batch` is what the summed loss is divided by.
        """
        tokens = ids if input_ids is None else input_ids
        if tokens is None or (ids is not None and input_ids is not None):
            raise StrettoError("Pass the tokens once, as ids or as input_ids.")
        if attention_mask is not None or position_ids is not None:
            if offsets is not None or not isinstance(tokens, Tensor):
                raise StrettoError(
                    "Mark documents by offsets, or by attention_mask and position_ids: not both."
                )
            labels, offsets = labels_and_offsets(tokens, labels, attention_mask, position_ids)
        if num_items_in_batch is not None:
            self._require_fit_for_trainer(labels)
            reduction = "sum"
        if input_ids is not None and labels is not None and not (self.training or torch.is_grad_enabled()):
            outputs = self._loss_and_logits(input_ids, labels, offsets, reduction)  # metrics need both
        else:
            result = super().forward(tokens, labels, offsets=offsets, reduction=reduction, losses=losses)
            outputs = {"logits" if labels is None else "loss": result}
        if num_items_in_batch is not None:
            outputs["loss"] = outputs["loss"] / torch.as_tensor(num_items_in_batch).clamp(min=1)
        return outputs if input_ids is not None else next(iter(outputs.values()))

    def _require_fit_for_trainer(self, labels: Tensor | None) -> None:
        if self.group.size > 1:
            raise StrettoError(
                "transformers' Trainer would treat tensor-parallel ranks as replicas, and average different "
                "shards. Build the model without a group, or train it with stretto.train."
            )
        if labels is None:
            # The Trainer keeps the labels for its own loss, and would smooth them without shifting them.
            raise StrettoError(
                "num_items_in_batch came without labels. Under transformers' Trainer, turn off "
                "label_smoothing_factor and compute_loss_func, and compute such a loss in your own module."
            )

    def _loss_and_logits(
        self, ids: Tensor, labels: Tensor, offsets: Offsets, reduction: str
    ) -> dict[str, Tensor]:
        auxiliary: list[Tensor] = []
        logits = super().forward(ids, offsets=offsets, reduction=reduction, losses=auxiliary)
        if labels.shape != ids.shape:
            raise StrettoError(f"labels must be {list(ids.shape)}, like input_ids, not {list(labels.shape)}.")
        check_ids(labels, self.config.vocab_size, "label", IGNORED)
        targets = next_tokens(labels, Packing.of(ids.shape[0], ids.shape[1], offsets)).to(logits.device)
        wide = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
        total = F.cross_entropy(wide, targets, ignore_index=IGNORED, reduction="sum") + sum(auxiliary)
        count = (targets != IGNORED).sum().clamp(min=1)
        return {"loss": total / count if reduction == "mean" else total, "logits": logits}

    def state_dict(self, *args: Any, prefix: str = "", keep_vars: bool = False, **options: Any) -> Any:
        """As in torch, but a tied head's weight is a copy: safetensors refuses tensors that share memory."""
        state = super().state_dict(*args, prefix=prefix, keep_vars=keep_vars, **options)
        if self.config.tied and not keep_vars:
            for key in state.keys() & {f"{prefix}head.weight", f"{prefix}head.lora_rows"}:
                state[key] = state[key].clone()
        return state

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        # The head is loaded last, so a stale copy would silently undo an edit of the embedding.
        head, embedding = (state.get(f"{prefix}{name}.weight") for name in ("head", "embedding"))
        if self.config.tied and _differ(head, embedding):
            raise StrettoError(
                f"The model is tied, but {prefix}head.weight and {prefix}embedding.weight differ in this "
                "state dict. Make them equal, or build the model with tied=False."
            )
        super()._load_from_state_dict(state, prefix, *args)

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        *,
        group: GroupLike = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        merge_adapter: bool = True,
        **options: Any,
    ) -> Self:
        """Load this rank's share of a hub id or folder, in eval mode. `options` go to the constructor.

        Those named `rope_base`, `rope_scaling`, `max_positions` or after a dropout rate change the config.

        A peft adapter is merged into its base. With `merge_adapter=False` the base is frozen instead, and the
        adapter's factors are ready to train on.
        """
        source = Pretrained(path)
        keys = {key: options.pop(key) for key in (*CONTEXT_KEYS, *DROPOUT_KEYS) if key in options}
        config = overridden(source.family, source.config, keys)
        model = cls(config, group=group, device="meta", dtype=dtype, **options)
        fill: Fill = source.fill
        if source.adapter and not merge_adapter:
            model._adapter = source.lora()
            model._adapter.apply(model)
            fill = partial(source.fill_unmerged, adapted=adapted_layers(model))
        materialize(model, fill, torch.device(device or torch.get_default_device()))
        model._base, model._metadata = source.base, source.metadata
        model._carried = source.weights.carried().digest() if model.group.rank == 0 else None
        model._merged = bool(source.adapter and merge_adapter)
        return model.eval()

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        tokenizer: Tokenizer | None = None,
        adapter: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Write a folder that transformers loads. Call it on every rank; all return once it is whole.

        Args:
            tokenizer: by default the pretrained model's, if any.
            adapter: write the LoRA factors for peft instead of merging them.
            dtype: by default the model's.
        """
        for gone in (source for source in self._metadata if not source.exists()):
            warnings.warn(f"{gone} is gone, and with it the tokenizer and configs to copy.", stacklevel=2)
        if adapter and self._merged:
            raise StrettoError(
                "This model was loaded with an adapter merged into it, which a new adapter would lack. Save "
                "the whole model, or load it with merge_adapter=False and train that adapter on."
            )
        lora = Lora.of(self)
        if lora and self._adapter:
            lora = replace(lora, also_save=self._adapter.also_save)

        def write(read: Read) -> None:
            with self._turn_at(Path(folder)):
                export(
                    self.config,
                    read,
                    folder,
                    metadata=self._metadata,
                    carried=self._carried_weights(),
                    tokenizer=tokenizer,
                    lora=lora,
                    adapter=adapter,
                    base=self._base,
                    dtype=dtype or next(self.parameters()).dtype,
                )

        gather_on_first_rank(self, write)

    def _carried_weights(self) -> Carried | None:
        if self._carried is None:
            return None
        if carried := Carried.found_in(self._metadata[0], self._carried):
            return carried
        raise StrettoError(
            f"{self._metadata[0]} is gone or has changed, and the export needs its config and its weights "
            "outside the text model, such as a vision tower's. Put it back, and save again. Until then, "
            "stretto.nn.full_state_dict gives the trained weights."
        )

    def _turn_at(self, folder: Path) -> AbstractContextManager[object]:
        """Replicas cannot see each other from here, so those that name the same folder take turns."""
        if dist.is_initialized() and dist.get_world_size() > self.group.size:
            return FileLock(folder.resolve().with_name(f".{folder.resolve().name}.lock"))
        return nullcontext()


def _differ(a: Any, b: Any) -> bool:
    """Whether two ordinary tensors of one shape hold different values."""
    if not all(type(x) is Tensor and not x.is_meta for x in (a, b)) or a.shape != b.shape:
        return False
    return not (torch.equal(a, b.to(a)) or torch.allclose(a, b.to(a), rtol=0, atol=0, equal_nan=True))
