"""The weights that pass from a pretrained model to its export untouched, such as a vision tower's."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from stretto.errors import StrettoError
from stretto.hf import files, tensor_files
from stretto.hf.quantization import Dequantized, is_fp8
from stretto.hf.wrappers import ModelClass

KEPT = "carried"  # the folder with a run's own copy, beside its copy of config.json


class Carried:
    """Views of those of the `stored` tensors that are carried. `folder` has the config that they go with."""

    def __init__(self, folder: Path, model: ModelClass, stored: Mapping[str, Tensor]) -> None:
        self.folder, self.model = folder, model
        self.tensors = {key: stored[key] for key in sorted(stored) if model.is_carried(key)}

    @classmethod
    def found_in(cls, folder: Path, digest: str) -> Self | None:
        """From a model's folder or a run's copy, if that still holds the tensors with this digest."""
        with suppress(StrettoError):
            model = ModelClass.read(files.read_json(folder / files.CONFIG))
            stored = tensor_files.map_tensors(folder / KEPT if (folder / KEPT).is_dir() else folder)
            if (carried := cls(folder, model, stored)).digest() == digest:
                return carried
        return None

    def digest(self) -> str | None:
        """Changes with any of them, however they are spread over files. None if there are none."""
        digest = hashlib.sha256()
        for key, tensor in self.tensors.items():
            digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest() if self.tensors else None

    def keep(self, folder: Path) -> None:
        """Copy them to where `found_in(folder)` looks."""
        if self.tensors:
            (folder / KEPT).mkdir(parents=True)
            tensor_files.write_tensors(folder / KEPT, self.tensors.items())

    def exported(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Each as it is stored. An export is not quantised, so those in fp8 are turned into `dtype`."""
        for key, tensor in self.model.dequantized(self.tensors).items():
            yield key, tensor[:].to(dtype) if isinstance(tensor, Dequantized) or is_fp8(tensor) else tensor
