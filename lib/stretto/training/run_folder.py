"""The folder of a run: who may write to it, and what a resumed job must have in common with it."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stretto.comm.mesh import World, on_first_rank
from stretto.config import SETTINGS, TrainConfig
from stretto.data import Rows, Tokenizer
from stretto.errors import StrettoError
from stretto.overlap.pipeline.drawing import OPENING
from stretto.planning.blueprint import Blueprint
from stretto.runtime.files import write_text
from stretto.training.checkpoint import folders
from stretto.training.checkpoint.folders import CHECKPOINTS
from stretto.training.checkpoint.notes import METRICS
from stretto.training.checkpoint.retention import ABANDONED

TOKENIZER = "tokenizer"
BASE = "base"  # the pretrained model's config files and carried weights, which an export starts from
PLAN = "plan.json"
CURVES = "tensorboard"
PROFILE = "profile"
SCHEDULE = f"{PROFILE}/schedule.svg"
LOCK = "lock"
DRAFTS = ("run.partial", "plan.partial")
names_of_a_run = (
    SETTINGS,
    PLAN,
    METRICS,
    CURVES,
    TOKENIZER,
    BASE,
    PROFILE,
    LOCK,
    CHECKPOINTS,
    ABANDONED,
    *DRAFTS,
)


class DifferentRun(StrettoError):
    """The folder holds a run that this job cannot resume."""


@contextmanager
def locked(folder: Path, world: World) -> Iterator[None]:
    """Be the only live job in `folder`. The system drops the lock when its process dies."""
    lock = FileLock(folder / LOCK, blocking=False)

    def acquire() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _require_own(folder)
            lock.acquire()
        except Timeout:
            raise StrettoError(
                f"Another job is training in {folder}. Stop it, or set another run_dir."
            ) from None
        except OSError as error:
            raise StrettoError(
                f"run_dir={folder} cannot be written ({error}). Choose another folder."
            ) from None

    try:
        on_first_rank(world, acquire)
        yield
    finally:
        lock.release()


def _require_own(folder: Path) -> None:
    """Other files may lie beside a run's, but not under their names."""
    if path := next(_strangers(folder), None):
        raise StrettoError(
            f"A run would write over {path}, and nothing shows that Stretto made it. "
            "Move it away, or set another run_dir."
        )


def _strangers(folder: Path) -> Iterator[Path]:
    for drafts in ("step-*.partial", "frozen-*.partial"):
        yield from (path for path in folder.glob(f"{CHECKPOINTS}/{drafts}") if not folders.is_own(path))
    yield from (path for path in folder.glob(f"{PROFILE}/rank*.json") if not _is_trace(path))
    yield from (path for path in folder.glob(SCHEDULE) if not path.read_bytes().startswith(OPENING.encode()))
    yield from (folder / name for name in (CHECKPOINTS, PROFILE, ABANDONED) if (folder / name).is_file())
    if _has_settings(folder):
        return
    yield from (path for path in folder.glob(f"{CHECKPOINTS}/*") if not folders.is_own(path))
    for path in (folder / name for name in names_of_a_run if name != CHECKPOINTS):
        filled = any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size
        if filled and not (path.name in DRAFTS and _has_settings(folder, path.name)):
            yield path


def _has_settings(folder: Path, name: str = SETTINGS) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return {"run_dir", "model", "parallel"} <= set(json.loads((folder / name).read_bytes()))
    return False


def _is_trace(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    return not start or b'"schemaVersion"' in start


def fixed_keys(config: TrainConfig, blueprint: Blueprint) -> dict[str, Any]:
    """What may not change on resume. With the position, these determine the data order and dropout."""
    return blueprint.keys() | {"data.seq_len": config.data.seq_len, "train.seed": config.train.seed}


def describe_run(config: TrainConfig, blueprint: Blueprint, rows: Rows) -> dict[str, Any]:
    """What all of a run's checkpoints say about it."""
    base = blueprint.base()
    return {
        "id": uuid.uuid4().hex,
        "blueprint": asdict(blueprint),
        "fixed": fixed_keys(config, blueprint),
        "data": rows.fingerprint,
        "origin": rows.origin,
        "base": base.fingerprint(config.data) if base else None,
        "carried": base.weights.carried().digest() if base else None,
    }


def check_same_keys(folder: str, saved: dict[str, Any], fixed: dict[str, Any]) -> None:
    # A key that came after the run began had the value that its blueprint implies.
    before = Blueprint.from_json(saved["blueprint"]).keys() | saved["fixed"]
    # A pretrained model's size cannot be set. It grows with the tokenizer.
    grown = {"model.vocab_size": "the vocabulary, with data.new_tokens and data.chat_template,"}
    names = (
        grown if fixed["model.pretrained"] and fixed["model.pretrained"] == before["model.pretrained"] else {}
    )
    changes = [
        f"{key} has changed"  # its value takes pages
        if key == "model.layer_specs"
        else f"{names.get(key, key)} was {before[key]} and is now {value}"
        for key, value in json.loads(json.dumps(fixed)).items()
        if before.get(key, value) != value
    ]
    if changes:
        raise _different_run(folder, "; ".join(changes))


def check_same_run(folder: str, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """The tokens are left to `prepare`, which was given their origin."""
    check_same_keys(folder, saved, now["fixed"])
    if saved.get("base") != now["base"]:
        raise _different_run(
            folder, f"model.pretrained={now['fixed']['model.pretrained']} now has other weights"
        )


def _different_run(folder: str, change: str) -> DifferentRun:
    return DifferentRun(
        f"{folder} holds a different run: {change}. "
        "To resume it, undo that change. To start a new run, set another run_dir."
    )


def start(config: TrainConfig, blueprint: Blueprint, tokenizer: Tokenizer) -> None:
    """Make a new run's folder enough by itself for export, evaluation and generation."""
    folder = Path(config.run_dir)
    write_json(folder / SETTINGS, asdict(config))  # first, because it marks the rest as Stretto's
    for name in (TOKENIZER, BASE):  # a job that never saved may have left another model's
        if blueprint.pretrained and Path(blueprint.pretrained).is_relative_to(folder.resolve() / name):
            raise StrettoError(f"A run writes {folder / name}. Move model.pretrained out of that folder.")
        shutil.rmtree(folder / name, ignore_errors=True)
    tokenizer.save(folder / TOKENIZER)
    if base := blueprint.base():
        try:
            base.save_metadata(folder / BASE)
        except OSError as error:
            raise StrettoError(
                f"Cannot write {folder / BASE}: {error}. Free some space, or set another run_dir."
            ) from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")
