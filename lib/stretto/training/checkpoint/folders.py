"""The folders under `run_dir/checkpoints`: their names and checksums, and how they appear and go."""

import hashlib
import itertools
import re
import shutil
from contextlib import suppress
from pathlib import Path

from stretto.runtime import files

CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
SUMS = "SHA256SUMS"
NOTES = "notes.json"
DAMAGED = "DAMAGED"  # a note that keeps its folder from being pruned

_FOLDER = re.compile(r"(?P<kind>step|frozen)-(?P<step>\d{8,})(?:-(?P<copy>\d+))?(?P<draft>\.partial)?")
_FILE = re.compile(rf"__\w+\.distcp|_*\.?metadata(\.tmp)?|{MANIFEST}|{SUMS}|notes\.(json|partial)|{DAMAGED}")


def listed(root: Path, kind: str = "step") -> list[Path]:
    """The published checkpoints, or folders of frozen weights, newest first."""
    matches = [(_FOLDER.fullmatch(path.name), path) for path in root.glob(f"{kind}-*") if path.is_dir()]
    found = [(int(m["step"]), int(m["copy"] or 1), path) for m, path in matches if m and not m["draft"]]
    return [path for *_, path in sorted(found, reverse=True)]


def step_of(folder: Path) -> int:
    return int(folder.name.split("-")[1])


def is_own(path: Path) -> bool:
    """Whether Stretto made this folder and all that is in it. Nothing else is ever removed."""
    if not _FOLDER.fullmatch(path.name) or not path.is_dir() or path.is_symlink():
        return False
    return all(_FILE.fullmatch(file.name) and file.is_file() for file in path.iterdir())


def draft(root: Path, step: int, kind: str = "step") -> Path:
    return root / f"{kind}-{step:08d}.partial"


def clear_drafts(root: Path) -> None:
    for path in filter(is_own, root.glob("*.partial")):
        shutil.rmtree(path)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_sums(folder: Path) -> dict[str, str]:
    lines = (folder / SUMS).read_text("ascii", "replace").splitlines()
    return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}


def changed(folder: Path, names: list[str], sums: dict[str, str]) -> str | None:
    """Says which of these files is the first to differ from its checksum, if any does."""
    differing = (name for name in names if checksum(folder / name) != sums.get(name))
    return next((f"{name} does not match its checksum" for name in differing), None)


def publish(folder: Path, manifest: str, sums: dict[str, str]) -> Path:
    """Complete a draft and rename it, durably. A name that is taken, by a damaged one, gets a number."""
    (folder / MANIFEST).write_text(manifest, "utf-8")
    sums = {**sums, MANIFEST: checksum(folder / MANIFEST)}
    (folder / SUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in sums.items()))
    names = (folder.stem if n == 1 else f"{folder.stem}-{n}" for n in itertools.count(1))
    destination = next(path for path in map(folder.with_name, names) if not path.exists())
    files.publish(folder, destination)
    return destination


def publish_frozen(folder: Path, manifest: str, sums: dict[str, str]) -> Path:
    """A run that went back to its beginning writes its base again, and keeps the copy that it has."""
    for other in listed(folder.parent, "frozen"):
        with suppress(OSError):
            if sums.items() <= read_sums(other).items() and not changed(other, list(sums), sums):
                shutil.rmtree(folder)
                return other
    return publish(folder, manifest, sums)


def remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(folder.with_suffix(".partial")))  # a kill leaves no half under a good name
