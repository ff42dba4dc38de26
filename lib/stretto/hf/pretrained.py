"""Reading a Hugging Face model, one rank's share at a time."""

import os
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stretto.data import DataConfig, cache
from stretto.errors import StrettoError
from stretto.hf import files
from stretto.hf.config import read_config
from stretto.hf.layout import Stored, layout
from stretto.nn import Shard

# Causal masks and RoPE tables that older versions of transformers saved beside the weights.
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.rotary_emb\.inv_freq$")
_FLOATS = ("F16", "BF16", "F32", "F64")


class Pretrained:
    """A model in a folder or on the hub. Its weights are fetched and checked when `fill` first needs them.

    `folder` holds the config and the tokenizer.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        local = Path(path).expanduser()
        self.path = str(local.resolve() if local.is_dir() else path)
        small = (files.CONFIG, files.GENERATION_CONFIG, files.WEIGHTS_INDEX, *files.TOKENIZER)
        self.folder = files.fetch(self.path, small, progress=False)
        if not (self.folder / files.CONFIG).exists():
            raise StrettoError(
                f"{self.path} has no {files.CONFIG}, so it is not a whole Hugging Face model. "
                "If it is a training run or a LoRA adapter, export the merged model and name that."
            )
        json = files.read_json(self.folder / files.CONFIG)
        try:
            self.family, self.config = read_config(json)
        except StrettoError as error:
            raise StrettoError(f"{files.CONFIG} of {self.path}: {error}") from error

    def save_metadata(self, folder: str | os.PathLike[str]) -> None:
        """Copy config.json and generation_config.json to where a later `export` will look for them."""
        files.copy_files(self.folder, (files.CONFIG, files.GENERATION_CONFIG), Path(folder))

    def fingerprint(self, data: DataConfig) -> str:
        """Changes with any weight. The hashes of large files are remembered in the cache of `data`."""
        self._tensors  # noqa: B018 (a missing or unfit file is refused by name)
        return cache.key([cache.file_digest(self.folder / name, data) for name in self._files])

    @torch.no_grad()
    def fill(self, shard: Shard, out: Tensor) -> None:
        """Write the shard's values into `out`, straight from the mapped files, touching no other values."""
        for span, piece in shard.pieces(out):
            rows = span if shard.dim == 0 else range(shard.shape[0])
            columns = () if shard.dim == 0 else (slice(span.start, span.stop),)
            for stored in self._layout[shard.name]:
                file, key = self._tensors[stored.name]
                whole = file.get_tensor(key)  # a view of the mapping: nothing is read yet
                whole = whole.T if stored.transposed else whole
                for here, there in stored.overlaps(rows):
                    piece[here].copy_(whole[there, *columns])

    @cached_property
    def _layout(self) -> dict[str, list[Stored]]:
        return layout(self.family, self.config)

    @cached_property
    def _tensors(self) -> dict[str, tuple[safe_open, str]]:
        """The file and key of each stored tensor, once all have been checked against the config."""
        opened = map(self._open_file, self._files)
        found = {self._usual_name(key): (file, key) for file in opened for key in file.keys()}  # noqa: SIM118
        found = {name: place for name, place in found.items() if not _BUFFER.search(name)}
        if self.config.tied:
            self._drop_tied_head(found)
        expected = {stored.name: stored.shape for parts in self._layout.values() for stored in parts}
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

    def _usual_name(self, key: str) -> str:
        module, _, kind = key.partition(".")
        if module in ("lm_head", self.family.head):
            return f"{self.family.head}.{kind}"
        return key if module == self.family.body else f"{self.family.body}.{key}"

    def _drop_tied_head(self, found: dict[str, tuple[safe_open, str]]) -> None:
        """Files may hold a tied matrix under either of its names, or under both."""
        if head := found.pop(f"{self.family.head}.weight", None):
            embedding = found.setdefault(self._layout["embedding.weight"][0].name, head)
            if not torch.equal(*(file.get_tensor(key) for file, key in (head, embedding))):
                raise StrettoError(
                    f"{self.path} has tie_word_embeddings=true, but {head[1]} differs from {embedding[1]}. "
                    f"Set it to false in {files.CONFIG}."
                )

    def _refuse(self, fault: str, names: Collection[str]) -> None:
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise StrettoError(
                f"{self.path} {fault}: {', '.join(sorted(names)[:5])}{more}. "
                f"Config and weights must be those of one {self.family.architecture}."
            )
