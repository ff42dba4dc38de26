"""The folders under `run_dir/checkpoints`: their names and checksums, and how they appear and go."""

import hashlib
import itertools
import re
import shutil
from collections.abc import Container
from pathlib import Path

from stretto.runtime import files

MANIFEST = "manifest.json"
SUMS = "SHA256SUMS"
DAMAGED = "DAMAGED"  # a note that keeps its folder from being pruned


def listed(root: Path) -> list[Path]:
    """The published checkpoints, newest first."""
    matches = [(re.fullmatch(r"step-(\d+)(?:-(\d+))?", path.name), path) for path in root.glob("step-*")]
    return [
        path for *_, path in sorted(((int(m[1]), int(m[2] or 1), p) for m, p in matches if m), reverse=True)
    ]


def draft(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}.partial"


def clear_drafts(root: Path) -> None:
    for path in root.glob("step-*.partial"):
        shutil.rmtree(path)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_sums(folder: Path) -> dict[str, str]:
    lines = (folder / SUMS).read_text("ascii", "replace").splitlines()
    return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}


def publish(folder: Path, manifest: str, sums: dict[str, str]) -> None:
    """Complete a draft and rename it, durably. A name that is taken, by a damaged one, gets a number."""
    (folder / MANIFEST).write_text(manifest, "utf-8")
    sums = {**sums, MANIFEST: checksum(folder / MANIFEST)}
    (folder / SUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in sums.items()))
    names = (folder.stem if n == 1 else f"{folder.stem}-{n}" for n in itertools.count(1))
    files.publish(folder, next(path for path in map(folder.with_name, names) if not path.exists()))


def prune(root: Path, keep: int, damaged: Container[Path]) -> None:
    """Remove all but the newest `keep`. Those known or noted to be damaged neither count nor go."""
    whole = [path for path in listed(root) if path not in damaged and not (path / DAMAGED).exists()]
    for path in whole[keep:]:
        path.rename(path.with_suffix(".partial"))  # so that a kill leaves no half under a good name
    clear_drafts(root)
