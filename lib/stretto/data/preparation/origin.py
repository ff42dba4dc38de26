"""What a run stores about its data, to be given the same tokens when it resumes or else be told why not."""

import datetime
from dataclasses import dataclass, fields
from typing import Any

from stretto.data.config import DataConfig
from stretto.data.files.sources import Source
from stretto.data.preparation.corpus import RULES, identities, reading_keys
from stretto.data.store import cache
from stretto.data.tokens.tokenizer import Tokenizer
from stretto.errors import StrettoError

NEW_RUN = "To start a new run, set another run_dir."
OLD_TOKENS = (
    "This run began under earlier rules for reading data, and the cache in {cache} has no tokens of these "
    "files from then. If data.train is unchanged, point data.cache_dir at the cache that the run used, or "
    "fill this one with `python -m stretto.prepare` of the release that began the run. Otherwise export the "
    "run, and train the export as model.pretrained in another run_dir."
)


@dataclass
class Origin:
    """A run from before origins were stored has only a fingerprint, and perhaps a time."""

    fingerprint: str
    rules: int = 1  # the value of RULES when the run began
    seq_len: int | None = None
    date: str | None = None  # that the chat template saw
    time: float | None = None  # when the run began, as a clue to the date
    inputs: dict[str, Any] | None = None  # only to name what has changed; the fingerprint decides

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Origin":
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    def dates(self, today: datetime.date) -> list[datetime.date]:
        """The dates that the template may have seen, likeliest first."""
        if self.date:
            return [datetime.date.fromisoformat(self.date)]
        began = datetime.date.fromtimestamp(self.time) if self.time else today
        return list(dict.fromkeys([began, began - datetime.timedelta(1), today]))

    def refusal(self, config: DataConfig, inputs: dict[str, Any], dated: bool) -> StrettoError:
        before = self.inputs or inputs
        changes = [
            _change(key, before[key], now) for key, now in inputs.items() if before.get(key, now) != now
        ]
        if self.seq_len and config.seq_len not in (None, self.seq_len):
            changes.append(_change("seq_len", self.seq_len, config.seq_len))
        if dated and self.date and config.date not in (None, self.date):
            changes.append(_change("date", self.date, config.date))
        if changes:
            return StrettoError(
                f"This run began on other data: {'; '.join(changes)}. "
                f"To resume it, undo that change. {NEW_RUN}"
            )
        if self.rules == RULES:
            return StrettoError(
                "data.train now gives other tokens than this run began with, though neither it nor the "
                "tokenizer has changed. Point data.cache_dir at the cache that the run used, or install the "
                f"versions of stretto, transformers and tokenizers that began it. {NEW_RUN}"
            )
        advice = []
        if not self.inputs:
            advice.append(
                "Perhaps data.train has other contents, or is read with another tokenizer or other fields. "
                f"To resume the run, undo that change. {NEW_RUN}"
            )
        if dated and self.rules == 1:
            advice.append(
                "The chat template prints the date: set data.date to the day on which the data was first "
                "tokenised."
            )
        cause = "data.train does not give the tokens that this run began with."
        return StrettoError("\n".join([cause, *advice, OLD_TOKENS.format(cache=cache.root(config))]))


def describe_inputs(config: DataConfig, tokenizer: Tokenizer, sources: list[Source]) -> dict[str, Any]:
    return {
        "train": cache.key(identities(sources)),
        "tokenizer": tokenizer.fingerprint,
        "weights": config.weights and list(config.weights),
        "valid_fraction": config.valid_fraction or None,
        **reading_keys(config),
    }


def _change(key: str, before: object, now: object) -> str:
    if key == "train":
        return "data.train has other contents"
    if key == "tokenizer":
        return "data.train is read with another tokenizer, chat template or set of added tokens"
    was, current = ("null" if value is None else value for value in (before, now))
    return f"data.{key} was {was} and is now {current}"
