"""Saves in the background, and restores."""

import contextlib
import copy
import dataclasses
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stretto.comm.mesh import Mesh, gather
from stretto.errors import StrettoError
from stretto.hf import GPT
from stretto.models.language_model import LanguageModel
from stretto.nn import shards
from stretto.training.checkpoint import folders, retention, snapshot, storage
from stretto.training.checkpoint.boxes import Box, buffer_boxes, view_boxes
from stretto.training.checkpoint.notes import Notes
from stretto.training.checkpoint.saved import FORMAT, Saved, chosen, newest
from stretto.training.checkpoint.snapshot import Snapshot
from stretto.training.engines import Engine


@dataclasses.dataclass
class Written:
    """Tensors on disk, with their files named from inside a checkpoint's folder."""

    index: storage.Index = dataclasses.field(default_factory=dict)
    sums: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def frozen_of(cls, saved: Saved) -> "Written":
        index = {
            key: entry for key, entry in saved.index.items() if entry["chunks"][0]["file"].startswith("../")
        }
        sums = folders.read_sums(saved.folder)
        return cls(index, {name: sums[name] for name in storage.files_of(index)})

    def seen_from_beside(self, folder: str) -> "Written":
        """The same tensors, which lie in `folder`, for a checkpoint next to that folder."""
        index = copy.deepcopy(self.index)
        for chunk in (chunk for entry in index.values() for chunk in entry["chunks"]):
            chunk["file"] = f"../{folder}/{chunk['file']}"
        return Written(index, {f"../{folder}/{name}": digest for name, digest in self.sums.items()})


class Checkpoints:
    """A run's checkpoints, of which `retention` says which stay. Every rank makes the same calls."""

    def __init__(self, run_dir: str | Path, mesh: Mesh, keep: int = 2) -> None:
        if keep < 1:
            raise StrettoError(f"checkpoint.keep={keep} would leave no checkpoint. Set it to 1 or more.")
        self.root, self.mesh = Path(run_dir) / folders.CHECKPOINTS, mesh
        self.retention = retention.Retention(keep)
        self._frozen = Written()
        self._frozen_checksum: int | None = None
        self._latest: Saved | None = None
        self._damaged: dict[Path, str] = {}
        self._snapshot: Snapshot | None = None
        self._writer: threading.Thread | None = None
        self._failure: Exception | None = None

    def latest(self) -> Saved | None:
        """The newest whole checkpoint, with its `step` and `info`. Damaged ones are reported and kept."""
        self.wait()
        if self._latest is None:
            self._latest, self._damaged = newest(self.root, self.mesh.control)
            for folder, fault in self._damaged.items() if self.mesh.rank == 0 else ():
                with contextlib.suppress(OSError):  # a full disk must not stop a resume
                    (folder / folders.DAMAGED).write_text(f"{fault}\n")
        return self._latest

    def choose(self, key: str, step: int | str) -> Saved | None:
        """Check the checkpoint that the user asked for with `key=step`, and take it for the latest."""
        self._latest = chosen(self.root, key, step, self.mesh.control)
        return self._latest

    def restore(self, engine: Engine) -> tuple[int, dict[str, Any]] | None:
        """Load the newest whole checkpoint, if there is one. Also reserves the host memory for saving."""
        self._snapshot_of(engine)
        saved = self.latest()
        if saved is None:
            return None
        # Compared in full and by logical shape, so that every rank refuses, and before anything is loaded.
        shapes = {box.key: box.shape for box in buffer_boxes(engine.model)}
        for shard in shards(engine.model):
            kinds = ("weights", "exp_avg", "exp_avg_sq") if shard.parameter.requires_grad else ("weights",)
            shapes |= {f"{kind}/{shard.name}": tuple(shard.shape) for kind in kinds if all(shard.shape)}
        saved.check(shapes)
        if extra := saved.index.keys() - shapes.keys():
            raise saved.mismatch(f"it also has {min(extra)}")
        saved.load([box for view in engine.views() for box in view_boxes(view)])
        saved.load_buffers(engine.model)
        engine.updates = saved.updates
        engine.publish()
        self._frozen = Written.frozen_of(saved)
        self._frozen_changed(engine)
        return saved.step, saved.info

    def save(self, step: int, engine: Engine, info: dict[str, Any], notes: Notes | None = None) -> None:
        """Copy the state to the host and return; a thread writes it. `info` must be fit for JSON."""
        self.wait()
        self._latest = None
        header = {
            "format": FORMAT,
            "step": step,
            "updates": engine.updates,
            "info": json.loads(json.dumps(info)),
        }
        boxes = self._snapshot_of(engine).take()
        must_write = _has_frozen(engine) and (self._frozen_changed(engine) or not self._frozen.index)
        frozen = snapshot.frozen_boxes(engine) if must_write else None
        # A daemon, so that a rank that fails can exit without waiting for the others.
        self._writer = threading.Thread(
            target=self._write, args=(header, notes or Notes(), boxes, frozen), name="checkpoint", daemon=True
        )
        self._writer.start()

    def wait(self) -> None:
        """Return once the last save is on disk, or raise what stopped it."""
        if self._writer is not None:
            self._writer.join()
        failure, self._failure, self._writer = self._failure, None, None
        if failure is not None:
            raise failure

    def _snapshot_of(self, engine: Engine) -> Snapshot:
        if self._snapshot is None or self._snapshot.engine is not engine:
            self._snapshot = Snapshot(engine)
        return self._snapshot

    def _frozen_changed(self, engine: Engine) -> bool:
        """Whether they changed since the last call. A user's class may update its frozen weights itself."""
        if not _has_frozen(engine) or type(engine.model) in (GPT, LanguageModel):
            return False
        before, self._frozen_checksum = self._frozen_checksum, snapshot.frozen_checksum(engine)
        return any(gather(before != self._frozen_checksum, self.mesh.control))

    def _write(
        self, header: dict[str, Any], notes: Notes, boxes: list[Box], frozen: list[Box] | None
    ) -> None:
        try:
            self._on(1, lambda: folders.clear_drafts(self.root))  # of a job that was killed
            if frozen is not None:
                self._frozen = Written()  # so that the next save tries again if this one fails
                self._frozen = self._publish_frozen(header["step"], frozen)
            self._publish(header, notes, boxes)
            self._on(1, lambda: self.retention.prune(self.root, self._damaged))
            self._on(1, lambda: retention.clear_unused_frozen(self.root))
        except OSError as error:
            with contextlib.suppress(OSError):
                if self.mesh.rank == 0:
                    folders.clear_drafts(self.root)
            self._failure = StrettoError(
                f"Saving step {header['step']} in {self.root} failed: {error}. The last good checkpoint is "
                "unharmed. Make sure that the folder has room and that every node can write to it, "
                "then run the same command again."
            )
        except Exception as error:
            self._failure = error

    def _publish(self, header: dict[str, Any], notes: Notes, boxes: list[Box]) -> None:
        draft = folders.draft(self.root, header["step"])
        own = self._write_tensors(draft, boxes)
        manifest = {**header, "tensors": self._frozen.index | own.index}
        self._on(1, lambda: notes.write(draft))
        self._on(1, lambda: folders.publish(draft, json.dumps(manifest), self._frozen.sums | own.sums))

    def _publish_frozen(self, step: int, boxes: list[Box]) -> Written:
        draft = folders.draft(self.root, step, "frozen")
        written = self._write_tensors(draft, boxes)
        manifest = {"format": FORMAT, "tensors": written.index}
        (folder,) = self._on(1, lambda: folders.publish_frozen(draft, json.dumps(manifest), written.sums))
        return written.seen_from_beside(folder.name)

    def _write_tensors(self, draft: Path, boxes: list[Box]) -> Written:
        index, ranks = storage.write(draft, boxes, self.mesh.background), self.mesh.world
        # Each rank sums a neighbour's share, which fails if the nodes do not see one folder.
        share = storage.files_of(index)[(self.mesh.rank + 1) % ranks :: ranks]
        shares = self._on(ranks, lambda: {name: folders.checksum(draft / name) for name in share})
        return Written(index, dict(sorted(item for share in shares for item in share.items())))

    def _on[T](self, ranks: int, action: Callable[[], T]) -> list[T]:
        """Run `action` on the first `ranks` ranks. All ranks get the results, or raise the same OSError."""
        result: Any = None
        try:
            result = action() if self.mesh.rank < ranks else None
        except OSError as error:
            result = error
        results = gather(result, self.mesh.background)[:ranks]
        for result in results:
            if isinstance(result, OSError):
                raise result
        return results


def _has_frozen(engine: Engine) -> bool:
    """On any rank of a pipeline. They all take part in saving those weights."""
    return not all(parameter.requires_grad for parameter in engine.model.parameters())
