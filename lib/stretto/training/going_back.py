"""Takes a run back to an earlier step: on request, or because it diverged."""

import itertools
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from stretto.comm.mesh import on_first_rank
from stretto.config import SETTINGS, TrainConfig
from stretto.errors import StrettoError
from stretto.runtime.progress import announce
from stretto.training.checkpoint import Checkpoints, Notes, Saved, folders, read_newest_manifest, retention
from stretto.training.checkpoint.notes import METRICS
from stretto.training.checkpoint.saved import chosen
from stretto.training.run_folder import BASE, TOKENIZER

KEY = "checkpoint.resume_from"
REMEDY = "Lower optim.lr or lengthen optim.warmup"


def request_of(config: TrainConfig) -> dict[str, Any] | None:
    """Checkpoints carry the request that they followed, so a restarted job does not go back again."""
    if config.checkpoint.resume_from is None:
        return None
    length = {key: getattr(config.train, key) for key in ("steps", "epochs", "global_batch")}
    return {"step": str(config.checkpoint.resume_from), "optim": asdict(config.optim), **length}


def _is_new(request: dict[str, Any] | None, stored: dict[str, Any] | None) -> bool:
    return request is not None and request != (stored or {}).get("went_back")


def go_back(config: TrainConfig, checkpoints: Checkpoints, stored: dict[str, Any] | None) -> bool:
    """Leave the checkpoint to resume from as the latest. Returns whether there were later ones."""
    root, mesh, request = checkpoints.root, checkpoints.mesh, request_of(config)
    asked = str(config.checkpoint.resume_from)
    if asked.isdecimal():
        checkpoints.retention.pinned = int(asked)
    if _is_new(request, stored):
        step = 0 if asked == "0" else _required(checkpoints.choose(KEY, asked), config).step
        outcome = on_first_rank(mesh, lambda: _set_aside(root, step))
    else:
        if request:
            announce(f"The run has already followed {KEY}={asked} with these settings, and goes on.")
        outcome = on_first_rank(mesh, lambda: _leave_divergence(root))
    if outcome:
        announce(outcome)
    return outcome is not None


def planned_start(config: TrainConfig, newest: Saved) -> Saved | None:
    """The checkpoint that `go_back` would leave as the latest. This changes nothing."""
    root, asked = newest.folder.parent, str(config.checkpoint.resume_from)
    step = asked if _is_new(request_of(config), newest.info) else _step_before_divergence(root)
    if step is None:
        return newest
    return None if str(step) == "0" else chosen(root, KEY, step, None, optimizer=False)


def _required(saved: Saved | None, config: TrainConfig) -> Saved:
    if saved is None:
        raise StrettoError(
            f"{KEY}={config.checkpoint.resume_from} cannot be used, because {config.run_dir} has no "
            f"checkpoint. Set run_dir to the run's folder, or remove {KEY} to start a new run."
        )
    return saved


def _step_before_divergence(root: Path) -> int | None:
    kept = retention.whole(root)
    if not kept or not Notes.of(kept[0]).diverged:
        return None
    return next((folders.step_of(path) for path in kept if not Notes.of(path).diverged), 0)


def _leave_divergence(root: Path) -> str | None:
    """A scheduler may restart a diverging job without end, so only the first of like attempts is kept."""
    step = _step_before_divergence(root)
    if step is None:
        return None
    attempt, folder = _diverged_config(root.parent), None
    if attempt:
        earlier = root.parent.glob(f"{retention.ABANDONED}/*")
        folder = next((path for path in earlier if _diverged_config(path) == attempt), None)
    if folder is None:
        return _set_aside(root, step)
    for path in filter(folders.is_own, retention.whole(root)):
        if folders.step_of(path) > step:
            folders.remove(path)
    return _set_aside(root, step) or f"Going back to step {step}. The run diverged as it had in {folder}."


def _diverged_config(run: Path) -> dict[str, Any] | None:
    saved = read_newest_manifest(run)
    return saved.info["config"] if saved and Notes.of(saved.folder).diverged else None


def _set_aside(root: Path, step: int) -> str | None:
    """Move the checkpoints after `step` to a new folder, which other commands take as a `run_dir`.

    Returns what to tell the user, if there were any.
    """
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
    return f"Going back to step {step}. The later checkpoints and their metrics are now in {folder}."


def mark_diverged(config: TrainConfig, root: Path, healthy: int) -> str:
    """Make the next job pass over the checkpoints after step `healthy`. Returns what the user should do."""
    kept = retention.whole(root)
    for path in kept:
        if folders.step_of(path) > healthy:
            replace(Notes.of(path), diverged=True).write(path)
    # With another rate, a request that is still on the command line would be followed anew.
    again = "run again" if config.checkpoint.resume_from is None else f"run again without {KEY}"
    if step := _last_healthy(root, healthy):
        return (
            f"The last healthy checkpoint is step {step}, which is kept. "
            f"{REMEDY}, and {again}: the run goes on from there."
        )
    return f"No checkpoint is known to be healthy. {REMEDY}, and {again}: the run starts from the beginning."


def advice(root: Path, healthy: int) -> str:
    """For a run that may yet recover, and so is left to the user."""
    step = _last_healthy(root, healthy)
    kept = (
        f"The last healthy checkpoint is step {step}, which is kept."
        if step
        else "No checkpoint is known to be healthy."
    )
    return f"{kept} If the run does not recover: {REMEDY.lower()}, and run again with {KEY}={step}."


def _last_healthy(root: Path, healthy: int) -> int:
    folder = retention.newest_up_to(retention.whole(root), healthy)
    return folders.step_of(folder) if folder else 0
