"""Saves in the background, and restores."""

import contextlib
import dataclasses
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from stretto.comm.mesh import Mesh, gather
from stretto.errors import StrettoError
from stretto.training.checkpoint import folders, storage
from stretto.training.checkpoint.boxes import Box, buffer_boxes, part_boxes
from stretto.training.checkpoint.saved import FORMAT, Saved, newest
from stretto.training.engines import Engine

T = TypeVar("T")


class Snapshot:
    """Host memory for the state that this rank writes. It is set up once, so that a save only copies."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.live = [box for part in engine.parts() if part.writes for box in part_boxes(part)]
        # Zeros, because the first touch of a page costs more than the copy.
        self.host = [
            torch.zeros(box.values.shape, dtype=box.values.dtype, pin_memory=box.values.is_cuda)
            for box in self.live
        ]
        self.boxes = [dataclasses.replace(box, values=x) for box, x in zip(self.live, self.host, strict=True)]

    def take(self) -> list[Box]:
        mesh = self.engine.mesh
        for box, host in zip(self.live, self.host, strict=True):
            host.copy_(box.values, non_blocking=True)
        buffers = buffer_boxes(self.engine.model) if mesh.rank == 0 else ()
        copies = [dataclasses.replace(box, values=box.values.to("cpu", copy=True)) for box in buffers]
        if mesh.device.type == "cuda":
            torch.cuda.current_stream(mesh.device).synchronize()
        return self.boxes + copies


class Checkpoints:
    """A run's checkpoints, of which the newest `keep` stay. Every rank makes the same calls."""

    def __init__(self, run_dir: str | Path, mesh: Mesh, keep: int = 2) -> None:
        if keep < 1:
            raise StrettoError(f"checkpoint.keep={keep} would leave no checkpoint. Set it to 1 or more.")
        self.root, self.mesh, self.keep = Path(run_dir) / "checkpoints", mesh, keep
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

    def restore(self, engine: Engine) -> tuple[int, dict[str, Any]] | None:
        """Load the newest whole checkpoint, if there is one. Also reserves the host memory for saving."""
        self._snapshot_of(engine)
        saved = self.latest()
        if saved is None:
            return None
        # Compared in full and by logical shape, so that every rank refuses, and before anything is loaded.
        shapes = {box.key: box.shape for box in buffer_boxes(engine.model)}
        for shard in engine.shards:
            kinds = ("weights", "exp_avg", "exp_avg_sq") if shard.parameter.requires_grad else ("weights",)
            shapes |= {f"{kind}/{shard.name}": tuple(shard.shape) for kind in kinds if all(shard.shape)}
        saved.check(shapes)
        if extra := saved.index.keys() - shapes.keys():
            raise saved.mismatch(f"it also has {min(extra)}")
        saved.load([box for part in engine.parts() for box in part_boxes(part)])
        saved.load_buffers(engine.model)
        engine.updates = saved.updates
        engine.publish()
        return saved.step, saved.info

    def save(self, step: int, engine: Engine, info: dict[str, Any]) -> None:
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
        # A daemon, so that a rank that fails can exit without waiting for the others.
        self._writer = threading.Thread(
            target=self._write, args=(header, boxes), name="checkpoint", daemon=True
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

    def _write(self, header: dict[str, Any], boxes: list[Box]) -> None:
        try:
            self._publish(header, boxes)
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

    def _publish(self, header: dict[str, Any], boxes: list[Box]) -> None:
        draft, ranks = folders.draft(self.root, header["step"]), self.mesh.world
        self._on(1, lambda: folders.clear_drafts(self.root))  # of a job that was killed
        index = storage.write(draft, boxes, self.mesh.background)
        files = sorted({chunk["file"] for entry in index.values() for chunk in entry["chunks"]})
        # Each rank sums a neighbour's share, which fails if the nodes do not see one folder.
        share = files[(self.mesh.rank + 1) % ranks :: ranks]
        shares = self._on(ranks, lambda: {name: folders.checksum(draft / name) for name in share})
        sums = dict(sorted(item for share in shares for item in share.items()))
        self._on(1, lambda: folders.publish(draft, json.dumps({**header, "tensors": index}), sums))
        self._on(1, lambda: folders.prune(self.root, self.keep, self._damaged))

    def _on(self, ranks: int, action: Callable[[], T]) -> list[T]:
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
