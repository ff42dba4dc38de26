"""Finds a run's newest whole checkpoint, and reads from it."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stretto.comm.mesh import gather
from stretto.errors import StrettoError
from stretto.nn import Shard
from stretto.training.checkpoint import folders, storage
from stretto.training.checkpoint.boxes import Box, buffer_boxes, shard_boxes

FORMAT = 1

log = logging.getLogger(__name__)


class Saved:
    """One checkpoint, readable at any layout."""

    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / folders.MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise StrettoError(
                f"{folder} has checkpoint format {manifest['format']}, and this version of Stretto reads "
                f"format {FORMAT}. Upgrade Stretto."
            )
        self.folder = folder
        self.step: int = manifest["step"]
        self.updates: int = manifest["updates"]
        self.info: dict[str, Any] = manifest["info"]
        self.index: storage.Index = manifest["tensors"]

    def read(self, name: str) -> Tensor:
        """The whole logical weight `name` on the CPU: fp32 if it was trained, as it was used if frozen."""
        entry = self._entry(key := f"weights/{name}")
        values = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]), device="cpu")
        self.load([Box(key, tuple(values.shape), (0,) * values.ndim, values)])
        return values

    def fill(self, shard: Shard, values: Tensor) -> None:
        """A `Fill`: write the shard's saved weights into `values`."""
        self.load(list(shard_boxes("weights", shard, (0,) * values.ndim, values)))

    def load_buffers(self, model: nn.Module) -> None:
        self.load(list(buffer_boxes(model)))

    def load(self, boxes: list[Box]) -> None:
        self.check({box.key: box.shape for box in boxes})
        storage.read(self.folder, self.index, boxes)

    def check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        for key, shape in shapes.items():
            if (saved := tuple(self._entry(key)["shape"])) != shape:
                raise self.mismatch(f"{key} has shape {saved} there and {shape} here")

    def mismatch(self, cause: str) -> StrettoError:
        return StrettoError(
            f"The checkpoint {self.folder} is of another model: {cause}. "
            "Use the model settings that it was saved with, or another run_dir."
        )

    def _entry(self, key: str) -> dict[str, Any]:
        if key not in self.index:
            raise self.mismatch(f"it has no {key}")
        return self.index[key]


def read_weights(run_dir: str | Path) -> Saved:
    """The newest whole checkpoint of a run. It changes nothing, and needs no other rank."""
    saved, _ = newest(Path(run_dir) / "checkpoints", None)
    if saved is None:
        raise StrettoError(
            f"{run_dir} has no checkpoint. Set run_dir to the folder of a run that has saved one."
        )
    return saved


def newest(root: Path, group: ProcessGroup | None) -> tuple[Saved | None, dict[Path, str]]:
    """The newest whole checkpoint, and what is wrong with each newer one. The ranks share the checking."""
    damaged: dict[Path, str] = {}
    for name in gather([path.name for path in folders.listed(root)], group)[0]:
        folder = root / name
        fault = _fault(folder, group)
        if fault is None:
            return Saved(folder), damaged
        damaged[folder] = fault
        if group is None or group.rank() == 0:
            log.warning(f"The checkpoint {folder} is damaged: {fault}. It is skipped and left in place.")
    if damaged:
        faults = "; ".join(f"{folder.name}: {fault}" for folder, fault in damaged.items())
        raise StrettoError(
            f"Every checkpoint in {root} is damaged ({faults}). "
            "Put back a copy of one, or start afresh in another run_dir."
        )
    return None, damaged


def _fault(folder: Path, group: ProcessGroup | None) -> str | None:
    rank, size = (0, 1) if group is None else (group.rank(), group.size())
    try:
        sums = folders.read_sums(folder)
        fault = _changed(folder, [folders.MANIFEST], sums)
        if fault is None:
            files = {chunk["file"] for entry in Saved(folder).index.values() for chunk in entry["chunks"]}
            fault = _changed(folder, sorted(files)[rank::size], sums)
    except OSError as error:
        fault = f"{Path(error.filename or 'a file').name} cannot be read ({error.strerror})"
    return next(filter(None, gather(fault, group)), None)


def _changed(folder: Path, names: list[str], sums: dict[str, str]) -> str | None:
    changed = (name for name in names if folders.checksum(folder / name) != sums.get(name))
    return next((f"{name} does not match its checksum" for name in changed), None)
