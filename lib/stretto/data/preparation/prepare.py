"""From a config to rows, doing only the work that the cache does not already hold."""

import datetime
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from stretto.data.config import DataConfig
from stretto.data.files.sources import Source, find_sources
from stretto.data.preparation import first_rules
from stretto.data.preparation.corpus import RULES, Corpus, identities
from stretto.data.preparation.origin import OLD_TOKENS, Origin, describe_inputs
from stretto.data.store import cache, row_length
from stretto.data.store.mixture import Mixture
from stretto.data.store.rows import Rows
from stretto.data.tokens.tokenizer import Tokenizer
from stretto.errors import StrettoError


def prepare(
    config: DataConfig,
    tokenizer: Tokenizer,
    split: str = "train",
    progress: bool = True,
    *,
    limit: int | None = None,
    origin: dict[str, Any] | None = None,
    today: datetime.date | None = None,
) -> Rows | None:
    """The rows of "train" or "valid"; None if there is no validation data.

    Every rank may call this at once: the first to arrive does the work while the others wait, so
    `progress` can be true on all of them and there is still one bar.

    `limit` bounds a row length that is chosen from the data. `origin` is the `origin` of a run's training
    rows. With it, "train" gives those very rows or raises, and "valid" gets their length, date and reading
    rules. `today` is the date that a chat template sees, unless `data.date` or the origin has one.
    """
    data = Preparation(config, tokenizer, split, progress)
    if not data.found.sources:
        return None
    began = None if origin is None else Origin.read(origin)
    dates = [today or datetime.date.today()]
    if config.date:
        dates = [datetime.date.fromisoformat(config.date)]
    elif began:
        dates = began.dates(dates[0])
    if began is None:
        return data.new(dates[0], limit)
    return data.resumed(began, dates) if split == "train" else data.beside(began, dates[0])


class Preparation:
    """The ways to one split's rows."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, split: str, progress: bool) -> None:
        self.config, self.tokenizer, self.split, self.progress = config, tokenizer, split, progress
        self.found = find_sources(config, "train" if config.valid_fraction else split)
        self.inputs = describe_inputs(config, tokenizer, self.found.sources)
        self.corpora = [self._corpus(self.found.sources)]
        self.names: list[str] = []
        self.weights: list[float] = []
        if split == "train" and config.weights:
            self._weigh(config.weights)

    def _corpus(self, sources: list[Source]) -> Corpus:
        pool = self.found.sources if self.config.valid_fraction else None
        return Corpus(self.config, self.tokenizer, self.split, sources, pool, self.progress)

    def _weigh(self, weights: list[float]) -> None:
        self.corpora = []
        for name, sources, weight in zip(
            self.config.entries("train"), self.found.entries, weights, strict=True
        ):
            if not weight:
                continue
            if not sources:
                raise StrettoError(
                    f"data.weights gives {name} a share, but all its files belong to earlier entries of "
                    "data.train. Move it before them, or remove it."
                )
            self.corpora.append(self._corpus(sources))
            self.names.append(str(name))
            self.weights.append(weight)

    def new(self, date: datetime.date, limit: int | None) -> Rows:
        entries = self._tokenised(date)
        if self.config.seq_len:
            return self._rows(entries, self.config.seq_len, RULES, date)
        held_out = []
        if self.split == "train":
            valid = Preparation(self.config, self.tokenizer, "valid", self.progress)
            held_out = valid._tokenised(date) if valid.found.sources else []
        metas, others = ([cache.describe(entry) for entry in group] for group in (entries, held_out))
        seq_len, notes = row_length.choose(metas, others, limit)
        rows = self._rows(entries, seq_len, RULES, date)
        rows.notes = [*notes, *rows.notes]
        return rows

    def beside(self, began: Origin, date: datetime.date) -> Rows:
        """Validation rows for a run. They may change, but a new release alone does not change them."""
        entries = self._stored(began, date) or self._tokenised(date)
        return self._rows(entries, self._seq_len(began), began.rules, date)

    def resumed(self, began: Origin, dates: list[datetime.date]) -> Rows:
        dated = False
        for entries, date in self._candidates(began, dates):
            rows = self._rows(entries, self._seq_len(began), began.rules, date)
            if rows.fingerprint == began.fingerprint:
                return rows
            dated |= any(cache.describe(entry).get("date") for entry in entries)
        raise began.refusal(self.config, self.inputs, dated)

    def _candidates(
        self, began: Origin, dates: list[datetime.date]
    ) -> Iterator[tuple[list[Path], datetime.date]]:
        """Entries that may hold the run's tokens, cheapest first, each with the date that it was made for."""
        if stored := self._stored(began, dates[0]):
            if began.rules == 1 and not began.date:  # those rules used the day of tokenising
                dates = [datetime.date.fromtimestamp((stored[0] / "meta.json").stat().st_mtime), *dates]
            yield stored, dates[0]
        listings = [self.corpora]
        if began.rules == 1 and len(self.corpora) == 1:
            listings.append([replace(self.corpora[0], sources=first_rules.sources(self.config, self.split))])
        for corpora in listings:
            for date in dates:
                try:
                    entries = [corpus.tokenised(date) for corpus in corpora]
                except StrettoError as error:
                    if began.rules == RULES:
                        raise
                    raise StrettoError(
                        f"{error}\n{OLD_TOKENS.format(cache=cache.root(self.config))}"
                    ) from None
                yield entries, date

    def _stored(self, began: Origin, date: datetime.date) -> list[Path]:
        """The entries that the run's own rules made of these sources, if the cache has them all."""
        if began.rules > 1:
            entries = [corpus.entry(began.rules, date) for corpus in self.corpora]
        elif self.config.valid_fraction or self.weights:
            entries = []  # the first rules had neither key
        else:
            listed = first_rules.sources(self.config, self.split)
            entries = [first_rules.entry(self.config, self.tokenizer, listed)]
        return entries if all(entry.exists() for entry in entries) else []

    def _tokenised(self, date: datetime.date) -> list[Path]:
        return [corpus.tokenised(date) for corpus in self.corpora]

    def _seq_len(self, began: Origin) -> int:
        return self.config.seq_len or began.seq_len or row_length.SHORTEST

    def _rows(self, entries: list[Path], seq_len: int, rules: int, date: datetime.date) -> Rows:
        parts = [Rows.packed(entry, seq_len) for entry in entries]
        rows = Mixture(parts, self.weights, self.names) if len(parts) > 1 else parts[0]
        rows.origin = asdict(Origin(rows.fingerprint, rules, seq_len, date.isoformat(), inputs=self.inputs))
        if self.config.valid_fraction and self.split == "valid":
            rows.notes = [f"held out of data.train by data.valid_fraction={self.config.valid_fraction}"]
        else:
            rows.sources = {name for corpus in self.corpora for name in identities(corpus.sources)}
            rows.notes = self.found.notes
        return rows
