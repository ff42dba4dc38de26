"""Cache entries: folders that appear whole or not at all, built once however many ranks ask."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from stretto.data.config import DataConfig
from stretto.data.store.checksums import CheckedArray, unusable, write_checksums
from stretto.errors import StrettoError
from stretto.runtime.files import publish

FORMAT = 1
REMEMBER_FROM = 2**26  # bytes; smaller files are hashed again on each run, which is quick and cannot go stale


def root(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stretto")
    return Path(config.cache_dir or os.environ.get("STRETTO_CACHE") or default).expanduser()


def key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def stamp(path: Path) -> tuple[int, int, int]:
    """Changes when the file is written to or replaced."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def changed_while_read(path: Path) -> StrettoError:
    return StrettoError(
        f"{path} changed while it was being read. Wait until it is complete, and run the command again."
    )


def sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StrettoError(f"{path} cannot be read: {error.strerror}.") from None


def file_digest(path: Path, config: DataConfig) -> str:
    """A hash of the file's bytes. A large file's is remembered until the file is touched."""
    before = stamp(path)
    if before[0] < REMEMBER_FROM:
        return sha256(path)

    def digest(_: Path) -> dict[str, Any]:
        found = sha256(path)
        if stamp(path) != before:
            raise changed_while_read(path)
        return {"sha256": found}

    return describe(ensure(root(config) / "digests" / key(str(path.resolve()), *before), digest))["sha256"]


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
        for path in list(partial.glob("*.bin")):
            write_checksums(path, partial)
        sizes = {file.name: file.stat().st_size for file in sorted(partial.iterdir())}
        meta = {"format": FORMAT, "sizes": sizes, **meta}
        (partial / "meta.json").write_text(json.dumps({**meta, "checksum": key(meta)}, indent=2))
        publish(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def describe(folder: Path) -> dict[str, Any]:
    """An entry's meta.json, once it and the sizes of the entry's files have been checked."""
    try:
        meta = json.loads((folder / "meta.json").read_text())
        if meta["format"] != FORMAT:
            raise ValueError(f"it has format {meta['format']}, and this release reads format {FORMAT}")
        if "checksum" in meta and meta.pop("checksum") != key(meta):
            raise ValueError("meta.json does not match its checksum")
        for name, size in meta["sizes"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{name} no longer has {size:,} bytes")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise unusable(folder, error) from None
    return meta


class Entry:
    """An entry that is open for reading."""

    def __init__(self, folder: Path, audit: Callable[[Path], None]) -> None:
        """An entry that was written without checksums gets them once `audit` has found it undamaged."""
        self.folder, self.meta = folder, describe(folder)
        self._checksums = folder
        if any(name.endswith(".crc") for name in self.meta["sizes"]):
            return

        def add_checksums(destination: Path) -> dict[str, Any]:
            audit(folder)
            for name in self.meta["sizes"]:
                write_checksums(folder / name, destination)
            return {}

        self._checksums = folder / "checksums"
        if not self._checksums.exists() and not os.access(folder, os.W_OK):
            self._scratch = tempfile.TemporaryDirectory()
            self._checksums = Path(self._scratch.name, "checksums")
        describe(ensure(self._checksums, add_checksums))

    def array(self, name: str, dtype: np.dtype) -> CheckedArray:
        return CheckedArray(self.folder / f"{name}.bin", dtype, self._checksums / f"{name}.crc")
