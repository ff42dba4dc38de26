"""Which checkpoints a run keeps, and which of them is the best."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

from stretto.training.checkpoint import folders
from stretto.training.checkpoint.notes import Notes

ABANDONED = "abandoned"  # in the run's folder: what it had trained beyond a step that it went back to


def whole(root: Path, damaged: Container[Path] = ()) -> list[Path]:
    """The checkpoints that are not known to be damaged, newest first."""
    listed = folders.listed(root)
    return [path for path in listed if path not in damaged and not (path / folders.DAMAGED).exists()]


def best_by_data(checkpoints: list[Path]) -> dict[str | None, Path]:
    """The lowest validation loss on each validation set, the most recently used set first.

    Losses on different data say nothing about each other. Of equal losses the earliest wins.
    """
    scores: dict[str | None, list[tuple[float, int, Path]]] = {}
    for path in checkpoints:
        notes = Notes.of(path)
        if notes.valid_loss is not None:
            scores.setdefault(notes.valid_data, []).append((notes.valid_loss, folders.step_of(path), path))
    return {data: min(scored)[2] for data, scored in scores.items()}


def best(root: Path) -> Path | None:
    return next(iter(best_by_data(whole(root)).values()), None)


def best_loss(root: Path, data: str | None) -> float:
    """The loss to beat on the validation rows with this fingerprint."""
    folder = best_by_data(whole(root)).get(data)
    loss = Notes.of(folder).valid_loss if folder else None
    return math.inf if loss is None else loss


def name_validation_data(root: Path, data: str | None) -> None:
    """Format 1 did not note which rows gave its losses. With that, they compete with later ones."""
    for path in whole(root):
        if not (path / folders.NOTES).exists():
            replace(Notes.of(path), valid_data=data).write(path)


def newest_up_to(checkpoints: list[Path], step: int) -> Path | None:
    return next((path for path in checkpoints if folders.step_of(path) <= step), None)


@dataclass
class Retention:
    keep: int
    healthy: int | None = None  # the last step whose weights are known to be good
    pinned: int | None = None  # the step that `checkpoint.resume_from` names

    def prune(self, root: Path, damaged: Container[Path]) -> None:
        """Damaged checkpoints neither count nor go, and one that holds a user's file stays."""
        checkpoints = whole(root, damaged)
        kept: set[Path | None] = {*checkpoints[: self.keep], *best_by_data(checkpoints).values()}
        kept.add(next((path for path in checkpoints if Notes.of(path).before_decay), None))
        kept |= {newest_up_to(checkpoints, step) for step in (self.healthy, self.pinned) if step is not None}
        for path in checkpoints:
            if path not in kept and folders.is_own(path):
                folders.remove(path)


def clear_unused_frozen(root: Path) -> None:
    """Remove frozen weights that no checkpoint refers to, as a job that was killed in a save leaves them."""
    users = [*folders.listed(root), *root.parent.glob(f"{ABANDONED}/*/{folders.CHECKPOINTS}/step-*")]
    if not all((path / folders.SUMS).is_file() for path in users):
        return
    used = {Path(name).parent.name for path in users for name in folders.read_sums(path)}
    for path in folders.listed(root, "frozen"):
        if path.name not in used and folders.is_own(path):
            folders.remove(path)
