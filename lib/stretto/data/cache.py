"""Cache entries: folders that appear whole or not at all, built once however many ranks ask."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from stretto.data.config import DataConfig
from stretto.errors import StrettoError
from stretto.runtime.files import publish

FORMAT = 1
REMEMBER_FROM = 2**26  # bytes; smaller files are hashed again on each run, which is quick and cannot go stale


def root(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stretto")
    return Path(config.cache_dir or os.environ.get("STRETTO_CACHE") or default).expanduser()


def key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def file_digest(path: Path, config: DataConfig) -> str:
    """A hash of the file's bytes. A large file's is remembered until the file is touched."""

    def digest(_: Path) -> dict[str, Any]:
        try:
            with path.open("rb") as file:
                return {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}
        except OSError as error:
            raise StrettoError(f"{path} cannot be read: {error.strerror}.") from None

    stat = path.stat()
    if stat.st_size < REMEMBER_FROM:
        return digest(path)["sha256"]
    stamp = key(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return describe(ensure(root(config) / "digests" / stamp, digest))["sha256"]


def ensure(folder: Path, build: Callable[[Path], dict[str, Any]]) -> Path:
    """Makes the entry unless it exists. `build` fills an empty folder and returns what meta.json says."""
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not folder.exists():
                    _build_entry(folder, build)
    except OSError as error:
        raise StrettoError(
            f"The data cache {folder.parent} cannot be written: {error}. "
            "Make room there, or set data.cache_dir to another folder."
        ) from None
    return folder


def _build_entry(folder: Path, build: Callable[[Path], dict[str, Any]]) -> None:
    for abandoned in folder.parent.glob(f"{folder.name}.*.partial"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # The name is unique so that two writers never mix their files, even where locks do not span machines.
    partial = folder.with_name(f"{folder.name}.{uuid.uuid4().hex}.partial")
    partial.mkdir()
    try:
        meta = build(partial)
        sizes = {file.name: file.stat().st_size for file in sorted(partial.iterdir())}
        (partial / "meta.json").write_text(json.dumps({"format": FORMAT, "sizes": sizes, **meta}, indent=2))
        publish(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def describe(folder: Path) -> dict[str, Any]:
    """An entry's meta.json, once its format and the sizes of its files have been checked."""
    try:
        meta = json.loads((folder / "meta.json").read_text())
        if meta["format"] != FORMAT:
            raise ValueError(f"it has format {meta['format']}, and this release reads format {FORMAT}")
        for name, size in meta["sizes"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{name} no longer has {size:,} bytes")
    except (OSError, ValueError, KeyError) as error:
        raise StrettoError(
            f"The data cache {folder} is unusable: {error}. Delete that folder and it will be rebuilt."
        ) from None
    return meta
