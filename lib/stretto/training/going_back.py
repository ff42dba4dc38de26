"""Takes a run back to an earlier step: on request, or because it diverged. Nothing is deleted."""

import itertools
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from stretto.comm.mesh import on_first_rank
from stretto.config import SETTINGS, TrainConfig
from stretto.errors import StrettoError
from stretto.runtime.progress import announce
from stretto.training.checkpoint import Checkpoints, Notes, folders, retention
from stretto.training.checkpoint.notes import METRICS
from stretto.training.run_folder import BASE, TOKENIZER

KEY = "checkpoint.resume_from"
REMEDY = "Lower optim.lr or lengthen optim.warmup"


def request_of(config: TrainConfig) -> dict[str, Any] | None:
    """Checkpoints carry the request that they followed, so a restarted job does not go back again."""
    if config.checkpoint.resume_from is None:
        return None
    length = {key: getattr(config.train, key) for key in ("steps", "epochs", "global_batch")}
    return {"step": str(config.checkpoint.resume_from), "optim": asdict(config.optim), **length}


def go_back(config: TrainConfig, checkpoints: Checkpoints, stored: dict[str, Any] | None) -> bool:
    """Leave the checkpoint to resume from as the latest. Returns whether later ones were set aside."""
    root, mesh, request = checkpoints.root, checkpoints.mesh, request_of(config)
    if request and request["step"].isdecimal():
        checkpoints.retention.pinned = int(request["step"])
    step: int | None
    if request and request != (stored or {}).get("went_back"):
        step = _requested_step(request["step"], checkpoints)
    else:
        if request:
            announce(
                f"The run has already followed {KEY}={request['step']} with these settings, and goes on."
            )
        step = on_first_rank(mesh, lambda: _step_before_divergence(root))
    folder = None if step is None else on_first_rank(mesh, lambda: _set_aside(root, step))
    if folder:
        announce(f"Going back to step {step}. The later checkpoints and their metrics are now in {folder}.")
    return folder is not None


def _requested_step(step: str, checkpoints: Checkpoints) -> int:
    if step == "0":
        return 0
    saved = checkpoints.choose(KEY, step)
    if saved is None:
        raise StrettoError(
            f"{KEY}={step} cannot be used, because {checkpoints.root.parent} has no checkpoint. "
            f"Set run_dir to the run's folder, or remove {KEY} to start a new run."
        )
    return saved.step


def _step_before_divergence(root: Path) -> int | None:
    kept = retention.whole(root)
    if not kept or not Notes.of(kept[0]).diverged:
        return None
    return next((folders.step_of(path) for path in kept if not Notes.of(path).diverged), 0)


def _set_aside(root: Path, step: int) -> Path | None:
    """Move the checkpoints after `step` to a new folder, which other commands take as a `run_dir`."""
    run, listed = root.parent, folders.listed(root)
    for path in listed:
        if folders.step_of(path) <= step and (notes := Notes.of(path)).diverged:
            replace(notes, diverged=False).write(path)  # the user has chosen to go on from it
    later = [path for path in listed if folders.step_of(path) > step]
    if not later:
        return None
    names = (run / retention.ABANDONED / str(number) for number in itertools.count(1))
    folder = next(path for path in names if not path.exists())
    (folder / root.name).mkdir(parents=True)
    for name in (SETTINGS, METRICS, TOKENIZER, BASE):
        if (run / name).exists():
            (shutil.copytree if (run / name).is_dir() else shutil.copy)(run / name, folder / name)
    for frozen in folders.listed(root, "frozen"):
        (folder / root.name / frozen.name).symlink_to(Path("../../..", root.name, frozen.name))
    for path in later:  # newest first, so that a kill leaves a run that only ends earlier
        path.rename(folder / root.name / path.name)
    return folder


def mark_diverged(root: Path, healthy: int) -> str:
    """Make the next job pass over the checkpoints after step `healthy`. Returns what the user should do."""
    kept = retention.whole(root)
    for path in kept:
        if folders.step_of(path) > healthy:
            replace(Notes.of(path), diverged=True).write(path)
    if step := _last_healthy(root, healthy):
        return (
            f"The last healthy checkpoint is step {step}, which is kept. "
            f"{REMEDY}, and run again: the run goes on from there."
        )
    return (
        f"No checkpoint is known to be healthy. {REMEDY}, and run again: the run starts from the beginning."
    )


def advice(root: Path, healthy: int) -> str:
    """For a run that may yet recover, and so is left to the user."""
    step = _last_healthy(root, healthy)
    kept = (
        f"The last healthy checkpoint is step {step}, which is kept."
        if step
        else "No checkpoint is from before."
    )
    return f"{kept} If the run does not recover: {REMEDY.lower()}, and run again with {KEY}={step}."


def _last_healthy(root: Path, healthy: int) -> int:
    folder = retention.newest_up_to(retention.whole(root), healthy)
    return folders.step_of(folder) if folder else 0
