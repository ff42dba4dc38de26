"""What `data.train` and `data.valid` name: files, hub data sets, or the text that ships with Python."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tqdm import tqdm

from stretto.data.config import DataConfig
from stretto.data.files import readers
from stretto.data.files.listing import count_links, files_named
from stretto.data.records.fields import Fields, Record, Text
from stretto.data.records.values import normal
from stretto.data.store import cache
from stretto.errors import StrettoError

type Advance = Callable[[int], object]  # a progress bar's `update`

# The `datasets` library writes these beside the data.
DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
CONVERSIONS = {
    ".arrow": "Convert it with datasets.load_from_disk(...).to_parquet(...).",
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "Save the sheet as CSV UTF-8."),
}


@dataclass
class Source:
    identity: str  # equal for equal content, wherever it lies
    size: int  # bytes, for the progress bar
    read: Callable[[Advance], Iterator[Record]]
    require_unchanged: Callable[[], None] = lambda: None  # since the identity was taken


@dataclass
class Found:
    """What a split's key names."""

    entries: list[list[Source]] = field(default_factory=list)  # the sources of each entry of the list
    notes: list[str] = field(default_factory=list)  # for the summary

    @property
    def sources(self) -> list[Source]:
        return [source for entry in self.entries for source in entry]


def find_sources(config: DataConfig, split: str) -> Found:
    """A split's sources in a fixed order. A file is read once, unless its entry is written twice."""
    given = getattr(config, split)
    if given is None:
        return Found([[_built_in(split)]] if config.train is None else [])
    names = config.entries(split)
    if not names or not all(name and isinstance(name, str | os.PathLike) for name in names):
        raise StrettoError(f"data.{split}={given!r} must be a file, folder, glob, hub name or list of them.")
    entries: dict[str, list[Source]] = {}
    seen: set[object] = set()
    unknown: list[Path] = []
    repeated: list[Path] = []
    for name in dict.fromkeys(map(str, names)):
        if is_hub_name(name):
            entries[name] = [hub_source(name, config, split)]
            continue
        files, others = _files(name, config, split)
        sources = _unseen(files, config, seen)
        entries[name] = list(sources.values())
        unknown += others
        repeated += [path for path in files if path not in sources]
    found = Found([entries[str(name)] for name in names])
    if unknown:
        found.notes.append(f"{len(set(unknown)):,} files of unknown format left out (first: {unknown[0]})")
    if repeated:
        found.notes.append(f"{len(repeated):,} further paths to a file left out (first: {repeated[0]})")
    if len(entries) < len(names):
        found.notes.append(f"an entry that data.{split} repeats is read each time")
    return found


def is_data(path: Path, config: DataConfig) -> bool:
    is_state = path.name == "state.json" and path.with_name("dataset_info.json").exists()
    return bool(config.format or (readers.format_of(path) and path.name not in DESCRIPTIONS and not is_state))


def _files(name: str, config: DataConfig, split: str) -> tuple[list[Path], list[Path]]:
    """The data files that an entry names, and the other files among them."""
    try:
        found = files_named(name)
    except OSError as error:
        raise StrettoError(
            f"data.{split}: {error.filename} cannot be read: {error.strerror}. Change its permissions, or "
            "name only the folders that hold data."
        ) from None
    if found is None:
        raise StrettoError(f"data.{split}: {name} does not exist. Relative paths start at {Path.cwd()}.")
    files = [path for path in found if is_data(path, config)]
    if not files:
        conversions = (CONVERSIONS[path.suffix] for path in found if path.suffix in CONVERSIONS)
        remedy = next(conversions, "For other names, set data.format.")
        raise StrettoError(
            f"data.{split}: {name} has no file whose name ends in {', '.join(readers.SUFFIXES)} (perhaps "
            f"followed by {', '.join(readers.DECOMPRESS)}). {remedy}"
        )
    return files, [path for path in found if not is_data(path, config)]


def _unseen(files: list[Path], config: DataConfig, seen: set[object]) -> dict[Path, Source]:
    """One path to each file that is not in `seen`, which gains them."""
    paths: dict[object, dict[Path, Source]] = {}
    for path in files:
        source, stat = file_source(path, config), path.stat()
        # Some network file systems give many files one inode number, so the content has to agree too.
        paths.setdefault((stat.st_dev, stat.st_ino, source.identity), {})[path] = source
    chosen = {}
    for file, sources in paths.items():
        if file not in seen:
            # The most direct path decides the file's place, so that adding a link changes no order.
            path = min(sources, key=count_links) if len(sources) > 1 else next(iter(sources))
            chosen[path] = sources[path]
    seen.update(paths)
    return dict(sorted(chosen.items()))


def file_source(path: Path, config: DataConfig) -> Source:
    if not path.is_file():
        raise StrettoError(f"{path} is a pipe or a broken link. Data must be in regular files.")
    stamp, digest = cache.stamp(path), cache.file_digest(path, config)

    def require_unchanged() -> None:
        # The stamp shows an edit that was undone, and the digest one within a tick of the file's clock.
        if not path.is_file() or (cache.stamp(path), cache.file_digest(path, config)) != (stamp, digest):
            raise cache.changed_while_read(path)

    identity = f"{config.format or readers.format_of(path)} {digest}"
    return Source(identity, stamp[0], partial(readers.read, path, config), require_unchanged)


@contextmanager
def reading(sources: list[Source], task: str, progress: bool) -> Iterator[Iterator[Record]]:
    """The records of all sources. Leaving the block fails if they were not those that the identities name."""
    size = sum(source.size for source in sources)
    hidden = None if progress else True  # None: unless on a terminal
    try:
        with tqdm(desc=task, total=size, unit="B", unit_scale=True, disable=hidden) as bar:
            yield (record for source in sources for record in source.read(bar.update))
    except StrettoError:
        _require_unchanged(sources)  # a file that is being written also looks broken
        raise
    _require_unchanged(sources)


def _require_unchanged(sources: list[Source]) -> None:
    for source in sources:
        source.require_unchanged()


def is_hub_name(name: str) -> bool:
    """True for owner/name, unless it looks like a mistyped local path."""
    path = Path(name)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not (
        path.parent.exists() or readers.format_of(path)
    )


def hub_source(name: str, config: DataConfig, split: str) -> Source:
    import datasets

    from stretto.data.files.arrow import arrow_rows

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
    stamps = {file: cache.stamp(file) for file in files}
    size = sum(file.stat().st_size for file in files)

    def require_unchanged() -> None:
        for file, stamp in stamps.items():
            if not file.is_file() or cache.stamp(file) != stamp:
                raise cache.changed_while_read(file)

    def rows(advance: Advance) -> readers.Table:
        for number, row in enumerate(arrow_rows(lambda: table.with_format("arrow").iter(256)), 1):
            yield f"{name}, row {number}", row
            advance(size // len(table))

    # A split such as train[:1%] is a view of the whole split's files.
    identity = " ".join([str(table.split), *(cache.file_digest(file, config) for file in files)])
    return Source(identity, size, lambda advance: fields.records(rows(advance)), require_unchanged)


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

    def read(advance: Advance) -> Iterator[Record]:
        yield from (Text([text]) for text in texts)
        advance(len(content))

    return Source(hashlib.sha256(content).hexdigest(), len(content), read)
