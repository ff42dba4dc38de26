"""The language model with the two methods that connect it to Hugging Face folders."""

import os
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from filelock import FileLock

from stretto.comm import GroupLike
from stretto.data import Tokenizer
from stretto.errors import StrettoError
from stretto.hf.gather import gather_on_first_rank
from stretto.hf.pretrained import Pretrained
from stretto.hf.writer import Read, export
from stretto.models.language_model import LanguageModel
from stretto.nn import materialize
from stretto.nn.builtin import builtin
from stretto.nn.linear import ParallelLinear


@builtin
class GPT(LanguageModel):
    # Where `from_pretrained` found the model: the name that it was given, and the folder with its tokenizer.
    _base: str | None = None
    _metadata: Path | None = None

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        *,
        group: GroupLike = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> Self:
        """Load this rank's share of a hub id or folder, in eval mode. `options` go to the constructor."""
        source = Pretrained(path)
        model = cls(source.config, group=group, device="meta", dtype=dtype, **options)
        materialize(model, source.fill, torch.device(device or torch.get_default_device()))
        model._base, model._metadata = source.path, source.folder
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
        if self._metadata and not self._metadata.exists():
            warnings.warn(
                f"{self._metadata} is gone, and with it the tokenizer and configs to copy.", stacklevel=2
            )

        def write(read: Read) -> None:
            with self._turn_at(Path(folder)):
                export(
                    self.config,
                    read,
                    folder,
                    metadata=self._metadata,
                    tokenizer=tokenizer,
                    lora=self._lora(),
                    adapter=adapter,
                    base=self._base,
                    dtype=dtype or next(self.parameters()).dtype,
                )

        gather_on_first_rank(self, write)

    def _turn_at(self, folder: Path) -> AbstractContextManager[object]:
        """Replicas cannot see each other from here, so those that name the same folder take turns."""
        if dist.is_initialized() and dist.get_world_size() > self.group.size:
            return FileLock(folder.resolve().with_name(f".{folder.resolve().name}.lock"))
        return nullcontext()

    def _lora(self) -> tuple[int, float] | None:
        """Rank and alpha, if `add_lora` has been applied."""
        adapted = [m for m in self.modules() if isinstance(m, ParallelLinear) and m.lora_scale]
        settings = {(len(linear.lora_a), linear.lora_scale * len(linear.lora_a)) for linear in adapted}
        if len(settings) > 1:
            raise StrettoError("The layers' LoRA ranks or scales differ. Set them with one call of add_lora.")
        return next(iter(settings), None)
