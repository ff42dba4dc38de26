"""Finds the tokens of a run that began under the first reading rules, and knows only their fingerprint."""

import glob
from pathlib import Path

from stretto.data.config import DataConfig
from stretto.data.files.sources import Source, file_source, find_sources, hub_source, is_data, is_hub_name
from stretto.data.preparation.corpus import entries_folder, identities, reading_keys
from stretto.data.store import cache
from stretto.data.tokens.tokenizer import Tokenizer


def sources(config: DataConfig, split: str) -> list[Source]:
    """The sources as those rules listed them: a file once for each path that leads to it."""
    if getattr(config, split) is None:
        return find_sources(config, split).sources
    found = []
    for name in map(str, config.entries(split)):
        if is_hub_name(name):
            found.append(hub_source(name, config, split))
            continue
        path = Path(name).expanduser()
        files = set()
        for match in [path] if path.exists() else _matches(str(path)):
            files.update(_matches(f"{glob.escape(str(match))}/**") if match.is_dir() else [match])
        found += [file_source(f, config) for f in sorted(files) if not f.is_dir() and is_data(f, config)]
    return found


def entry(config: DataConfig, tokenizer: Tokenizer, listed: list[Source]) -> Path:
    names = reading_keys(config)
    kinds = [
        (kind, [names[f"{name}_field"] for name in kind])
        for kind in (["messages"], ["prompt", "completion"], ["text"])
    ]
    reading = sorted(kinds, key=lambda kind: kind[0] == kind[1]), config.encoding, config.delimiter
    return entries_folder(config) / cache.key(identities(listed), reading, tokenizer.fingerprint)


def _matches(pattern: str) -> list[Path]:
    return [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
