"""What `data.train` and `data.valid` name: files, hub data sets, or the text that ships with Python."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stretto.data import cache, readers
from stretto.data.config import DataConfig
from stretto.data.records import Fields, Record, Text, normal
from stretto.errors import StrettoError


@dataclass
class Source:
    identity: str  # equal for equal content, wherever it lies
    size: int  # bytes, for the progress bar
    read: Callable[[Callable[[int], object]], Iterator[Record]]  # takes the bar's `update`


def find_sources(config: DataConfig, split: str) -> tuple[list[Source], list[Path]]:
    """A split's sources in a fixed order, and the files in its folders that are not data."""
    given = getattr(config, split)
    if given is None:
        return [_built_in(split)] if config.train is None else [], []
    names = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if not names or not all(name and isinstance(name, str | os.PathLike) for name in names):
        raise StrettoError(f"data.{split}={given!r} must be a file, folder, glob, hub name or list of them.")
    sources, ignored = [], []
    for name in map(str, names):
        if _is_hub_name(name):
            sources.append(_hub(name, config, split))
        else:
            files, others = _files(name, config, split)
            sources += [_file(path, config) for path in files]
            ignored += others
    return sources, ignored


def _files(name: str, config: DataConfig, split: str) -> tuple[list[Path], list[Path]]:
    path = Path(name).expanduser()
    matches = [path] if path.exists() else _matches(str(path))
    if not matches:
        raise StrettoError(f"data.{split}: {name} does not exist. Relative paths start at {Path.cwd()}.")
    found = {
        file
        for match in matches
        for file in (_matches(f"{glob.escape(str(match))}/**") if match.is_dir() else [match])
        if not file.is_dir()
    }
    files = sorted(file for file in found if config.format or readers.format_of(file))
    if not files:
        raise StrettoError(
            f"data.{split}: {name} has no file whose name ends in {', '.join(readers.SUFFIXES)} (perhaps "
            f"followed by {', '.join(readers.DECOMPRESS)}). For other names, set data.format."
        )
    return files, sorted(found.difference(files))


def _matches(pattern: str) -> list[Path]:
    # Unlike Path.glob, this takes absolute patterns and leaves out hidden files.
    return [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207


def _file(path: Path, config: DataConfig) -> Source:
    if not path.is_file():
        raise StrettoError(f"{path} is a pipe or a broken link. Data must be in regular files.")
    identity = f"{config.format or readers.format_of(path)} {cache.file_digest(path, config)}"
    return Source(identity, path.stat().st_size, partial(readers.read, path, config))


def _is_hub_name(name: str) -> bool:
    """True for owner/name, unless it looks like a mistyped local path."""
    path = Path(name)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not (
        path.parent.exists() or readers.format_of(path)
    )


def _hub(name: str, config: DataConfig, split: str) -> Source:
    import datasets

    try:
        table = datasets.load_dataset(name, config.subset, split=getattr(config, f"{split}_split"))
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise StrettoError(
            f"data.{split}: {name} is not a local path, and did not load as a hub data set: {error}\n"
            f"Check the name, data.subset and data.{split}_split."
        ) from None
    fields = Fields(config)
    fields.require(table.column_names, name)
    table = table.select_columns([column for column in table.column_names if normal(column) in fields.names])
    files = [Path(file["filename"]) for file in table.cache_files]
    size = sum(file.stat().st_size for file in files)

    def rows(advance: Callable[[int], object]) -> readers.Table:
        for number, row in enumerate(table, 1):
            yield f"{name}, row {number}", row
            advance(size // len(table))

    # A split such as train[:1%] is a view of the whole split's files.
    identity = " ".join([str(table.split), *(cache.file_digest(file, config) for file in files)])
    return Source(identity, size, lambda advance: fields.records(rows(advance)))


def _built_in(split: str) -> Source:
    """Python's language reference, with every twentieth topic held out."""
    from pydoc_data.topics import topics

    seen: set[str] = set()
    texts = []
    for index, name in enumerate(sorted(topics)):
        # Topics quote one another at length, which would leak held-out text into training.
        fresh = [paragraph for paragraph in topics[name].strip().split("\n\n") if paragraph not in seen]
        seen.update(fresh)
        if fresh and (index % 20 == 0) == (split == "valid"):
            texts.append("\n\n".join(fresh))
    content = "\0".join(texts).encode()

    def read(advance: Callable[[int], object]) -> Iterator[Record]:
        yield from (Text([text]) for text in texts)
        advance(len(content))

    return Source(hashlib.sha256(content).hexdigest(), len(content), read)
