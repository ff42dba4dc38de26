"""Making an output folder appear whole or not at all, without harm to files that Stretto did not write."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            new = Path(scratch, "new")
            new.mkdir()
            yield new
            (new / _MANIFEST).write_text("\n".join(sorted({_MANIFEST, *_contents(new)})))
            publish(new, out, make_room=_moved_aside(out, Path(scratch, "old")))
    except OSError as error:
        raise StrettoError(
            f"Cannot write {out}: {error}. Free some space or choose another folder."
        ) from error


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
