"""A model's safetensors files, mapped into memory and checked against its config."""

import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stretto.errors import StrettoError
from stretto.hf import files
from stretto.hf.families import Family
from stretto.hf.layout import layout
from stretto.models.config import GPTConfig

# Causal masks and RoPE tables that older versions of transformers saved beside the weights.
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.rotary_emb\.inv_freq$")
_FLOATS = ("F16", "BF16", "F32", "F64")


class Weights:
    """The files are fetched and checked when a tensor is first needed."""

    def __init__(self, path: str, folder: Path, family: Family, config: GPTConfig) -> None:
        self.path, self.folder, self.family, self.config = path, folder, family, config

    def view(self, name: str) -> Tensor:
        """A view of the mapping, so nothing is read yet. A tied head's weight is the embedding's."""
        if self.config.tied and name == f"{self.family.head}.weight":
            name = f"{self.family.embedding}.weight"
        file, key = self._tensors[name]
        return file.get_tensor(key)

    def checked_files(self) -> list[Path]:
        self._tensors  # noqa: B018 (a missing or unfit file is refused by name)
        return [self.folder / name for name in self._files]

    @cached_property
    def _tensors(self) -> dict[str, tuple[safe_open, str]]:
        """The file and key of each stored tensor, once all have been checked against the config."""
        opened = map(self._open_file, self._files)
        found = {self.family.usual_name(key): (file, key) for file in opened for key in file.keys()}  # noqa: SIM118
        found = {name: place for name, place in found.items() if not _BUFFER.search(name)}
        if self.config.tied:
            self._drop_tied_head(found)
        expected = {
            stored.name: stored.shape
            for parts in layout(self.family, self.config).values()
            for stored in parts
        }
        self._refuse("lacks weights that its config needs", expected.keys() - found.keys())
        self._refuse("has weights that its config has no place for", found.keys() - expected.keys())
        for name, (file, key) in found.items():
            header = file.get_slice(key)
            if header.get_dtype() not in _FLOATS:
                raise StrettoError(f"{key} in {self.path} is {header.get_dtype()}. Use unquantised weights.")
            if (shape := tuple(header.get_shape())) != expected[name]:
                self._refuse("has a weight of the wrong shape", [f"{key} is {shape}, not {expected[name]}"])
        return found

    @cached_property
    def _files(self) -> list[str]:
        """The names of the weight files, fetched if need be."""
        index = self.folder / files.WEIGHTS_INDEX
        names = [files.WEIGHTS]
        if index.exists() and not (self.folder / files.WEIGHTS).exists():
            names = sorted(set(files.read_json(index).get("weight_map", {}).values()))
        if not all((self.folder / name).exists() for name in names):
            # A cached folder is named after its commit, so the weights are those of the config already read.
            files.fetch(self.path, names, revision=self.folder.name)
        return names

    def _open_file(self, name: str) -> safe_open:
        if name == files.WEIGHTS and not (self.folder / name).exists():
            raise StrettoError(
                f"{self.path} has no {name}. Stretto never unpickles weights (.bin, .pt): "
                "if you trust them, load them in transformers and call save_pretrained."
            )
        try:
            return safe_open(self.folder / name, "pt")
        except (OSError, SafetensorError) as error:
            raise StrettoError(f"Cannot read {self.folder / name}: {error}. Fetch the file again.") from error

    def _drop_tied_head(self, found: dict[str, tuple[safe_open, str]]) -> None:
        """Files may hold a tied matrix under either of its names, or under both."""
        if head := found.pop(f"{self.family.head}.weight", None):
            embedding = found.setdefault(f"{self.family.embedding}.weight", head)
            if not torch.equal(*(file.get_tensor(key) for file, key in (head, embedding))):
                raise StrettoError(
                    f"{self.path} has tie_word_embeddings=true, but {head[1]} differs from {embedding[1]}. "
                    f"Set it to false in {self.folder / files.CONFIG}."
                )

    def _refuse(self, fault: str, names: Collection[str]) -> None:
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise StrettoError(
                f"{self.path} {fault}: {', '.join(sorted(names)[:5])}{more}. "
                f"Config and weights must be those of one {self.family.architecture}."
            )
