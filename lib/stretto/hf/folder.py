"""Making an output folder appear whole or not at all, without harm to files that Stretto did not write."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from stretto.errors import StrettoError
from stretto.runtime.files import publish

_MANIFEST = ".stretto-export"  # lists an export's own files, which are all that a later one may replace


@contextmanager
def publishing(out: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `out` if the block ends well."""
    out = out.expanduser().resolve()
    try:
        _require_replaceable(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(out)
        with (
            tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch,
            FileLock(Path(scratch, "lock")),
        ):
            new = Path(scratch, "new")
            new.mkdir()
            yield new
            (new / _MANIFEST).write_text("\n".join(sorted({_MANIFEST, *_contents(new)})))
            publish(new, out, make_room=_moved_aside(out, Path(scratch, "old")))
    except OSError as error:
        raise StrettoError(
            f"Cannot write {out}: {error}. Free some space or choose another folder."
        ) from error


def _clear_abandoned(out: Path) -> None:
    """Delete the scratch folders of killed exports to `out`. A live export holds the lock in its own."""
    for scratch in out.parent.iterdir():
        if scratch.is_symlink() or not re.fullmatch(
            rf"\.{re.escape(out.name)}\.[a-z0-9_]{{8}}", scratch.name
        ):
            continue
        with suppress(Timeout, OSError):  # it is alive, or another user's
            names = {path.name for path in scratch.iterdir()} - {"lock"}
            if not names or not names <= {"new", "old"}:
                continue
            with FileLock(scratch / "lock", blocking=False):
                if "old" in names and not out.exists():  # it was killed between its two renames
                    (scratch / "old").rename(out)
            shutil.rmtree(scratch)


def _contents(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def _require_replaceable(out: Path) -> None:
    if out.is_file() or out.is_mount() or out == Path.cwd():
        raise StrettoError(f"{out} is a file, a mount point or the working directory. Name a new folder.")
    ours = (out / _MANIFEST).read_text().splitlines() if (out / _MANIFEST).exists() else []
    if others := sorted(_contents(out) - set(ours)):
        raise StrettoError(
            f"{out} holds files that no earlier export wrote, such as {others[0]}. "
            "Name a new or empty folder, or move them away."
        )
    # The manifest is the last file that an export writes.
    written = (out / _MANIFEST).stat().st_mtime_ns if ours else 0
    for file in (out / name for name in ours):
        if file.is_file() and file.stat().st_mtime_ns > written:
            raise StrettoError(
                f"{file} was changed or copied after the export that wrote it, and would be lost. "
                f"Name a new folder, or delete {out}."
            )


@contextmanager
def _moved_aside(out: Path, old: Path) -> Iterator[None]:
    """A rename replaces only an empty folder, so an earlier export moves to `old`, and back on failure."""
    _require_replaceable(out)  # again, since writing took a while
    if out.exists():
        out.rename(old)
    try:
        yield
    except BaseException:
        if old.exists():
            old.rename(out)
        raise
