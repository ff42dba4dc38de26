"""The `data.*` keys."""

import io
from dataclasses import dataclass
from typing import Annotated, Any

from stretto.errors import StrettoError
from stretto.runtime.options import option

FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")

Texts = Annotated[Any, "a text or a list of them"]  # OmegaConf has no unions that hold a list


@dataclass
class DataConfig:
    train: Texts = option(None, "file, folder, glob, hub data set or a list of them; null: the built-in text")
    valid: Texts = option(None, "the same for validation; null: none, or the built-in text's held-out part")
    seq_len: int | None = option(128, "tokens in one row of packed documents")
    tokenizer: str | None = option(None, "hub id or folder; null: the pretrained model's, or else bytes")
    chat_template: str | None = option(
        None, "a file that holds a chat template, or the hub id or folder of a tokenizer that has one"
    )
    new_tokens: Texts = option(None, "tokens to add to the tokenizer; the embedding grows to hold them")
    foreign_tokenizer: bool = option(
        False, "allow a data.tokenizer whose ids mean other tokens than the pretrained model's"
    )
    cache_dir: str | None = option(
        None, "where tokenised data is kept; null: $STRETTO_CACHE or ~/.cache/stretto"
    )
    text_field: str = option("text", "the field that holds plain text")
    prompt_field: str = option("prompt", "the field that holds a prompt, which is not trained on")
    completion_field: str = option("completion", "the field that holds the prompt's completion")
    messages_field: str = option("messages", "the field that holds a conversation")
    format: str | None = option(None, "text, jsonl, json, csv, tsv or parquet; null: by each file's name")
    encoding: str = option("utf-8", "of text, JSON and CSV files")
    delimiter: str = option(",", "between the cells of a CSV file")
    subset: str | None = option(None, "which configuration of a hub data set")
    train_split: str = option("train", "which split of a hub data set in data.train")
    valid_split: str = option("validation", "which split of a hub data set in data.valid")

    def __post_init__(self) -> None:
        if self.seq_len is not None and self.seq_len < 2:
            raise StrettoError(f"data.seq_len={self.seq_len} leaves no room for a target. Use 2 or more.")
        if self.format not in (None, *FORMATS):
            raise StrettoError(f"data.format={self.format} is unknown. Use one of {', '.join(FORMATS)}.")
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
