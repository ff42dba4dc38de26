"""Finds a run's newest whole checkpoint or a chosen one, and reads from it."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stretto.comm.mesh import gather
from stretto.errors import StrettoError
from stretto.nn import Shard
from stretto.training.checkpoint import folders, retention, storage
from stretto.training.checkpoint.boxes import Box, buffer_boxes, shard_boxes

FORMAT = 2

log = logging.getLogger(__name__)


class Saved:
    """One checkpoint, readable at any layout."""

    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / folders.MANIFEST).read_bytes())
        if manifest["format"] not in range(1, FORMAT + 1):
            raise StrettoError(
                f"{folder} has checkpoint format {manifest['format']}, and this version of Stretto reads "
                f"formats up to {FORMAT}. Upgrade Stretto."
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


def read_weights(run_dir: str | Path, step: int | str = "latest", group: ProcessGroup | None = None) -> Saved:
    """A run's checkpoint: "latest", "best" or that of a step. It changes nothing.

    The optimizer state is left unchecked. If all ranks of a `group` call this, they share the checking.
    """
    root = Path(run_dir) / folders.CHECKPOINTS
    saved = newest(root, group, False)[0] if step == "latest" else chosen(root, "step", step, group, False)
    if saved is None and (folder := Path(run_dir)) in folders.listed(folder.parent):
        raise StrettoError(
            f"{run_dir} is one checkpoint of a run. "
            f"Set run_dir={folder.absolute().parents[1]} step={folders.step_of(folder)}."
        )
    if saved is None:
        raise StrettoError(
            f"{run_dir} has no checkpoint. Set run_dir to the folder of a run that has saved one."
        )
    return saved


def read_newest_manifest(run_dir: str | Path) -> Saved | None:
    """The newest checkpoint whose manifest is whole, for its `step` and `info`. No tensor is checked."""
    for folder in folders.listed(Path(run_dir) / folders.CHECKPOINTS):
        with suppress(OSError):
            if not folders.changed(folder, [folders.MANIFEST], folders.read_sums(folder)):
                return Saved(folder)
    return None


def newest(
    root: Path, group: ProcessGroup | None, optimizer: bool = True
) -> tuple[Saved | None, dict[Path, str]]:
    """The newest whole checkpoint, and what is wrong with each newer one. The ranks share the checking."""
    damaged: dict[Path, str] = {}
    for name in gather([path.name for path in folders.listed(root)], group)[0]:
        folder = root / name
        fault = _fault(folder, group, optimizer)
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


def chosen(
    root: Path, key: str, step: int | str, group: ProcessGroup | None, optimizer: bool = True
) -> Saved | None:
    """The checkpoint that the user asked for with `key=step`, or None if the run has none at all."""
    listed, best = gather((folders.listed(root), retention.best(root)), group)[0]
    if not listed:
        return None
    numbered = (path for path in listed if str(folders.step_of(path)) == str(step))
    folder = best if step == "best" else next(numbered, None)
    if folder is None and step == "best":
        cause = "none of them was validated (data.valid or data.valid_fraction gives a run a best one)"
    elif folder is None:
        cause = "that is not one of them"
    elif fault := _fault(root / folder.name, group, optimizer):
        cause = f"{folder.name} is damaged: {fault}"
    else:
        return Saved(root / folder.name)
    steps = {folders.step_of(path): " (best)" * (path == best) for path in reversed(listed)}
    kept = ", ".join(f"{number}{label}" for number, label in steps.items())
    raise StrettoError(
        f"{key}={step} cannot be used. {root.parent} keeps steps {kept}, and {cause}. "
        f"Set {key} to a kept step."
    )


def _fault(folder: Path, group: ProcessGroup | None, optimizer: bool) -> str | None:
    rank, size = (0, 1) if group is None else (group.rank(), group.size())
    try:
        sums = folders.read_sums(folder)
        fault = folders.changed(folder, [folders.MANIFEST], sums)
        if fault is None:
            index = Saved(folder).index
            used = {key: index[key] for key in index if optimizer or not storage.is_optimizer_state(key)}
            fault = folders.changed(folder, storage.files_of(used)[rank::size], sums)
    except OSError as error:
        fault = f"{os.path.relpath(error.filename or folder, folder)} cannot be read ({error.strerror})"
    return next(filter(None, gather(fault, group)), None)
