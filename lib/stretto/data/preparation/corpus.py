"""The sources that are tokenised into one cache entry, and that entry's key."""

import datetime
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stretto.data.config import DataConfig
from stretto.data.files.sources import Source, reading
from stretto.data.preparation.holdout import Holdout
from stretto.data.records.fields import Record
from stretto.data.records.values import normal
from stretto.data.store import cache, row_length
from stretto.data.tokens.documents import write_documents
from stretto.data.tokens.tokenizer import Tokenizer
from stretto.errors import StrettoError

# Raise this with any change that gives some file other tokens. New runs then tokenise anew, while a stored
# run still finds its entry under the number in its origin, provided that `Corpus.entry` stays as it is.
RULES = 3


def reading_keys(config: DataConfig) -> dict[str, Any]:
    """The keys that say how a file becomes records."""
    fields = ("messages_field", "prompt_field", "completion_field", "text_field")
    names = {key: normal(getattr(config, key)) for key in fields}
    return names | {key: getattr(config, key) for key in ("kind", "encoding", "delimiter", "quoted")}


def identities(sources: list[Source]) -> list[str]:
    return [source.identity for source in sources]


def entries_folder(config: DataConfig) -> Path:
    return cache.root(config) / f"data-{cache.FORMAT}"


@dataclass
class Corpus:
    config: DataConfig
    tokenizer: Tokenizer
    split: str
    sources: list[Source]
    pool: list[Source] | None  # all the sources that data.valid_fraction divides
    progress: bool

    def entry(self, rules: int, today: datetime.date) -> Path:
        """Where the tokens are, or will be. Only those that hold a date are kept apart by day."""
        side = self.pool and (self._holdout_key(rules), self.split)
        inputs = identities(self.sources), reading_keys(self.config), self.tokenizer.fingerprint, side
        folder = entries_folder(self.config) / cache.key(*inputs, rules)
        if folder.exists() and cache.describe(folder)["date"] not in (None, today.isoformat()):
            return folder.with_name(f"{folder.name}-{today}")
        return folder

    def tokenised(self, today: datetime.date) -> Path:
        # A process with another date may build the entry first, which changes where this one's belongs.
        while not (folder := self.entry(RULES, today)).exists() or folder != self.entry(RULES, today):
            cache.ensure(folder, lambda draft: self._tokenise(draft, today))
        return folder

    def _tokenise(self, folder: Path, today: datetime.date) -> dict[str, Any]:
        holdout = self._holdout(self.pool) if self.pool else None
        with reading(self.sources, f"Tokenising {self.split}", self.progress) as records:
            if holdout:
                records = self._side(holdout.select(records, held_out=self.split == "valid"))
            meta = write_documents(records, self.tokenizer, folder, today=today)
        return meta | row_length.measure(folder) | {"date": today.isoformat() if meta["dated"] else None}

    def _side(self, records: Iterator[Record]) -> Iterator[Record]:
        if (first := next(records, None)) is None:
            raise StrettoError(
                f"data.valid_fraction={self.config.valid_fraction} holds out all the records of one entry of "
                "data.train. Lower it, or give that entry more records."
            )
        return itertools.chain([first], records)

    def _holdout_key(self, rules: int) -> str:
        pool = identities(self.pool or [])
        return cache.key(pool, reading_keys(self.config), self.config.valid_fraction, rules)

    def _holdout(self, pool: list[Source]) -> Holdout:
        def find(_: Path) -> dict[str, Any]:
            with reading(pool, "Choosing validation records", self.progress) as records:
                return {"holdout": asdict(Holdout.of(records, self.config.valid_fraction or 0))}

        folder = cache.ensure(cache.root(self.config) / "holdouts" / self._holdout_key(RULES), find)
        return Holdout(**cache.describe(folder)["holdout"])
