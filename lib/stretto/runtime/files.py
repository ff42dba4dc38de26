"""Files and folders that appear whole or not at all, even after a power cut."""

import errno
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path


def publish(draft: Path, destination: Path, make_room: AbstractContextManager[object] | None = None) -> None:
    """Give a finished file or folder its name, and return once that is on the disk.

    The draft must lie on the destination's file system. It replaces a file or an empty folder. A caller
    that replaces more passes `make_room`, which is entered just for the rename.
    """
    # The contents go first, or a power cut could keep only the rename.
    for path in (*draft.rglob("*"), draft):
        _sync(path)
    with make_room or nullcontext():
        draft.replace(destination)
    _sync(destination.parent)


def write_text(path: Path, text: str) -> None:
    """Create or replace a file that has only one writer. A failure leaves the old one as it was."""
    draft = path.with_suffix(".partial")
    try:
        draft.write_text(text, "utf-8")
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    """Return once a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, and offer nothing in its place.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)
