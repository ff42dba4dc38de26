"""The `data.*` keys."""

import datetime
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from stretto.errors import StrettoError
from stretto.runtime.options import option

FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
KINDS = ("messages", "completion", "sharegpt", "alpaca", "input_ids", "text")

Texts = Annotated[Any, "a text or a list of them"]  # OmegaConf has no unions that hold a list


@dataclass
class DataConfig:
    train: Texts = option(None, "file, folder, glob, hub data set or a list of them; null: the built-in text")
    valid: Texts = option(None, "the same for validation; null: none, or the built-in text's held-out part")
    valid_fraction: float | None = option(
        None, "hold out this share of data.train's records for validation, in place of data.valid"
    )
    weights: list[float] | None = option(
        None, "the share of tokens from each entry of data.train, such as [3,1]; null: as they come"
    )
    seq_len: int | None = option(
        None, "tokens in one row; null: enough for whole conversations, or 128 for plain text", most=2**24
    )
    tokenizer: str | None = option(None, "hub id or folder; null: the pretrained model's, or else bytes")
    chat_template: str | None = option(
        None, "a file that holds a chat template, or the hub id or folder of a tokenizer that has one"
    )
    new_tokens: Texts = option(None, "tokens to add to the tokenizer; the embedding grows to hold them")
    foreign_tokenizer: bool = option(
        False, "allow a data.tokenizer whose ids mean other tokens than the pretrained model's"
    )
    date: str | None = option(
        None, "the date that a chat template sees, as YYYY-MM-DD; null: the day on which the run began"
    )
    cache_dir: str | None = option(
        None, "where tokenised data is kept; null: $STRETTO_CACHE or ~/.cache/stretto"
    )
    kind: str | None = option(
        None, "messages, completion, sharegpt, alpaca, input_ids or text; null: by each record's fields"
    )
    text_field: str = option("text", "the field that holds plain text")
    prompt_field: str = option("prompt", "the field that holds a prompt, which is not trained on")
    completion_field: str = option("completion", "the field that holds the prompt's completion")
    messages_field: str = option("messages", "the field that holds a conversation")
    format: str | None = option(None, "text, jsonl, json, csv, tsv or parquet; null: by each file's name")
    encoding: str = option("utf-8", "of text, JSON and CSV files")
    delimiter: str = option(",", "between the cells of a CSV file; a header shows ; | and tabs by itself")
    quoted: bool | None = option(
        None, "whether quotes enclose the cells of a table, or are text; null: as each TSV file shows"
    )
    subset: str | None = option(None, "which configuration of a hub data set")
    train_split: str = option("train", "which split of a hub data set in data.train")
    valid_split: str = option("validation", "which split of a hub data set in data.valid")

    def __post_init__(self) -> None:
        if self.seq_len is not None and self.seq_len < 2:
            raise StrettoError(f"data.seq_len={self.seq_len} leaves no room for a target. Use 2 or more.")
        if self.format not in (None, *FORMATS):
            raise StrettoError(f"data.format={self.format} is unknown. Use one of {', '.join(FORMATS)}.")
        if self.kind not in (None, *KINDS):
            raise StrettoError(f"data.kind={self.kind} is unknown. Use one of {', '.join(KINDS)}.")
        if len(self.delimiter) != 1:
            raise StrettoError(
                f"data.delimiter={self.delimiter!r} must be one character. For tabs, set data.format=tsv."
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise StrettoError(
                f"data.encoding={self.encoding} is unknown. Use a name such as utf-8, utf-16 or cp1252."
            ) from None
        try:
            datetime.date.fromisoformat(self.date or "2000-01-01")
        except ValueError:
            raise StrettoError(f"data.date={self.date} is not a date. Write it as YYYY-MM-DD.") from None
        self._check_valid_fraction()
        self._check_weights()

    def entries(self, split: str) -> list[Any]:
        """What `data.train` or `data.valid` names, as a list."""
        given = getattr(self, split)
        return list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]

    def _check_valid_fraction(self) -> None:
        if self.valid_fraction and not 0 < self.valid_fraction < 1:
            raise StrettoError(
                f"data.valid_fraction={self.valid_fraction} must lie between 0 and 1. For 5%, write 0.05."
            )
        if self.valid_fraction and self.valid is not None:
            raise StrettoError(
                "data.valid and data.valid_fraction both say what to validate on. Set one of them to null."
            )

    def _check_weights(self) -> None:
        if self.weights is None:
            return
        if len(self.weights) != len(self.entries("train")):
            raise StrettoError(
                f"data.weights={self.weights} needs one number for each entry of data.train, which has "
                f"{len(self.entries('train'))}. For example: data.train=[books,code] data.weights=[3,1]."
            )
        numbers = all(isinstance(weight, int | float) and 0 <= weight < math.inf for weight in self.weights)
        if not numbers or not any(self.weights):
            raise StrettoError(
                f"data.weights={self.weights} must be finite numbers, none negative and at least one above 0."
            )
