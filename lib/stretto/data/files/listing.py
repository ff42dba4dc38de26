"""The files that a path or a glob names. Links are followed, but never round a loop."""

import glob
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path


def files_named(name: str) -> list[Path] | None:
    """The files in order of name, hidden ones aside; None if nothing has that name."""
    path = Path(name).expanduser()
    matches = [path] if path.exists() else [match for match in _matches(path) if not _leads_up(match)]
    if not matches:
        return None
    files = {match for match in matches if not match.is_dir()}
    for _, found in _walk([match for match in matches if match.is_dir()]):
        files.update(found)
    return sorted(files)


def count_links(path: Path) -> int:
    return sum(part.is_symlink() for part in (path, *path.parents))


def _leads_up(path: Path) -> bool:
    """True for a link to a folder above it, which would lead round in a loop or out of the corpus."""
    return path.is_dir() and path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())


def _matches(pattern: Path) -> Iterator[Path]:
    """As `glob.glob`, whose `**` would follow a link to a parent until the system stops it."""
    if "**" not in pattern.parts:
        # Unlike Path.glob, this takes absolute patterns and leaves out hidden files.
        yield from map(Path, glob.glob(str(pattern)))  # noqa: PTH207
        return
    at = pattern.parts.index("**")
    tops = [top for top in _matches(Path(*pattern.parts[:at])) if top.is_dir()]
    for folder, _ in _walk(tops):
        yield from _matches(Path(glob.escape(str(folder)), *pattern.parts[at + 1 :]))


def _walk(tops: list[Path]) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder from `tops` down with its files, once, and by a path without links if it has one."""
    seen: set[Path] = set()
    waiting = deque(sorted(tops, key=lambda top: (count_links(top), top)))
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        files = []
        with os.scandir(folder) as children:
            for child in sorted(children, key=lambda child: child.name):
                path = folder / child.name
                if child.name.startswith(".") or child.name == "lost+found":
                    continue
                if not path.is_dir():
                    files.append(path)
                elif not child.is_symlink():
                    waiting.appendleft(path)
                elif not _leads_up(path):
                    waiting.append(path)
        yield folder, files
