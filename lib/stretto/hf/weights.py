"""A model's stored weights, mapped into memory and checked against its config."""

import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from stretto.errors import StrettoError
from stretto.hf import files, tensor_files
from stretto.hf.carried import Carried
from stretto.hf.layout import layout
from stretto.hf.quantization import Dequantized
from stretto.hf.wrappers import ModelClass

# Causal masks and RoPE tables that older versions of transformers saved beside the weights.
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.rotary_emb\.inv_freq$")


class Weights:
    """The files are fetched and checked when a tensor is first needed."""

    def __init__(self, path: str, folder: Path, model: ModelClass) -> None:
        self.path, self.folder, self.model = path, folder, model
        self.family, self.config = model.family, model.config

    def view(self, name: str) -> Tensor | Dequantized:
        """Nothing is read until it is indexed. A tied head's weight is the embedding's."""
        if self.config.tied and name == f"{self.family.head}.weight":
            name = f"{self.family.embedding}.weight"
        return self._text[name]

    def carried(self) -> Carried:
        return Carried(self.folder, self.model, self._stored)

    def checked_files(self) -> list[Path]:
        self._text  # noqa: B018 (a missing or unfit file is refused by name)
        return [self.folder / name for name in tensor_files.file_names(self.folder)]

    @cached_property
    def _text(self) -> dict[str, Tensor | Dequantized]:
        """The text model's tensors by their usual names, once all have been checked against the config."""
        stored = self._stored
        try:
            values = self.model.dequantized(stored)  # the carried ones too, or only the export would fail
        except StrettoError as error:
            raise StrettoError(f"In {self.path}, {error}") from error
        keys = {self.model.usual_name(key): key for key in values if not self.model.is_carried(key)}
        found = {name: values[key] for name, key in keys.items() if not _BUFFER.search(name)}
        if self.config.tied:
            self._drop_tied_head(found)
        expected = {
            stored.name: stored.shape
            for parts in layout(self.family, self.config).values()
            for stored in parts
        }
        for name in found.keys() & expected.keys():
            if isinstance(tensor := found[name], Tensor) and not tensor.is_floating_point():
                kind = str(tensor.dtype).removeprefix("torch.").upper()
                raise StrettoError(f"{name} in {self.path} is {kind}. Use unquantised weights, or fp8.")
        self._refuse("lacks weights that its config needs", expected.keys() - found.keys())
        self._refuse("has weights that its config has no place for", found.keys() - expected.keys())
        for name, tensor in found.items():
            if (shape := tuple(tensor.shape)) != expected[name]:
                self._refuse("has a weight of the wrong shape", [f"{name} is {shape}, not {expected[name]}"])
        return found

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        """All tensors in the files, which are fetched if need be."""
        names = tensor_files.file_names(self.folder)
        if not all((self.folder / name).exists() for name in names):
            # A cached folder is named after its commit, so the weights are those of the config already read.
            files.fetch(self.path, names, revision=self.folder.name)
        if names == [files.WEIGHTS] and not (self.folder / files.WEIGHTS).exists():
            raise StrettoError(
                f"{self.path} has no {files.WEIGHTS}. Stretto never unpickles weights (.bin, .pt): "
                "if you trust them, load them in transformers and call save_pretrained."
            )
        return tensor_files.map_tensors(self.folder)

    def _drop_tied_head(self, found: dict[str, Tensor | Dequantized]) -> None:
        """Files may hold a tied matrix under either of its names, or under both."""
        head, embedding = f"{self.family.head}.weight", f"{self.family.embedding}.weight"
        if (values := found.pop(head, None)) is None:
            return
        if found.setdefault(embedding, values) is not values and not torch.equal(
            values[:], found[embedding][:]
        ):
            raise StrettoError(
                f"{self.path} has tie_word_embeddings=true, but {head} differs from {embedding}. "
                f"Set it to false in {self.folder / files.CONFIG}."
            )

    def _refuse(self, fault: str, names: Collection[str]) -> None:
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise StrettoError(
                f"{self.path} {fault}: {', '.join(sorted(names)[:5])}{more}. "
                f"Config and weights must be those of one {self.family.architecture}."
            )
