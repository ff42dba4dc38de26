"""What the rest of Stretto needs of a tokenizer, and its two kinds: bytes and Hugging Face's."""

import codecs
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from stretto.data.chat import ChatTemplate
from stretto.errors import StrettoError

Ids = Sequence[int] | np.ndarray


class Tokenizer(ABC):
    vocab_size: int
    eos_id: int
    start_ids: Sequence[int] = ()  # what goes before a document: the BOS token, if the tokenizer adds one
    template: ChatTemplate | None = None

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with anything that could change the ids of a record."""

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[Ids]:
        """The ids of each text, with nothing added."""

    @abstractmethod
    def encode_located(self, texts: list[str]) -> list[tuple[Ids, np.ndarray]]:
        """The same, each with [tokens, 2]: the characters that a token starts at and stops before."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""

    @abstractmethod
    def stream(self) -> Callable[[int], str]:
        """A function that takes one id after another and returns the text that each one completes."""

    @abstractmethod
    def save(self, folder: str | Path) -> None:
        """Writes files that both `load_tokenizer` and transformers' AutoTokenizer read."""

    @property
    def has_chat_template(self) -> bool:
        return self.template is not None

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The end token, and the token that ends an assistant's turn."""
        turn_end = self.template.turn_end if self.template else None
        return tuple(dict.fromkeys([self.eos_id, *self.encode(turn_end or "")]))

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone."""
        return [int(token) for token in self.encode_batch([text])[0]]

    def encode_prompt(self, text: str, chat: bool = False) -> list[int]:
        """The ids that training saw before a continuation of `text` or, with `chat`, an answer to it."""
        if not chat:
            return [*self.start_ids, *self.encode(text)] or [self.eos_id]
        if self.template is None:
            raise StrettoError("This tokenizer has no chat template. Give the prompt as plain text.")
        return self.encode(self.template.prompt([{"role": "user", "content": text}]))


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8 text, and 256 is the end token."""

    END = "<|endoftext|>"
    vocab_size = 257
    eos_id = 256
    fingerprint = "bytes"

    def encode_batch(self, texts: list[str]) -> list[Ids]:
        return [self._ids(text) for text in texts]

    def _ids(self, text: str) -> np.ndarray:
        # UTF-8 never uses the byte 255, so it can stand for the end token until the ids are widened.
        ids = np.frombuffer(text.encode().replace(self.END.encode(), b"\xff"), np.uint8).astype(np.uint32)
        ids[ids == 255] = self.eos_id
        return ids

    def encode_located(self, texts: list[str]) -> list[tuple[Ids, np.ndarray]]:
        located: list[tuple[Ids, np.ndarray]] = []
        for ids in map(self._ids, texts):
            widths = np.where(ids == self.eos_id, len(self.END), ids >> 6 != 0b10)  # 10xxxxxx continues
            stops = widths.cumsum()
            located.append((ids, np.stack([stops - widths.clip(1), stops], axis=1)))
        return located

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")

    def stream(self) -> Callable[[int], str]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return lambda token: decoder.decode(bytes([token])) if token < 256 else ""

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in self._files().items():
            Path(folder, name).write_text(content, encoding="utf-8")

    def is_saved_in(self, folder: Path) -> bool:
        return not (folder / "chat_template.jinja").exists() and all(
            (folder / name).is_file() and json.loads((folder / name).read_bytes()) == json.loads(content)
            for name, content in self._files().items()
        )

    def _files(self) -> dict[str, str]:
        """Byte-level BPE without merges, which spells unprintable bytes as the characters from 256 on."""
        hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
        vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
        spelling = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        model = {
            "version": "1.0",
            "added_tokens": [{"id": self.eos_id, "content": self.END, "special": True, **flags}],
            "pre_tokenizer": spelling,
            "decoder": spelling,
            "model": {"type": "BPE", "vocab": vocab | {self.END: self.eos_id}, "merges": []},
        }
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.END, "pad_token": self.END}
        return {"tokenizer.json": json.dumps(model), "tokenizer_config.json": json.dumps(config)}


class HubTokenizer(Tokenizer):
    """Wraps a tokenizer of transformers, and calls its parallel Rust back end directly."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        self.backend = wrapped.backend_tokenizer
        # A tokenizer.json can carry both settings from whatever its author last ran.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.vocab_size = max(wrapped.get_vocab().values()) + 1
        self.eos_id = wrapped.eos_token_id
        probe = self.backend.encode("a")
        self.start_ids = probe.ids[: probe.special_tokens_mask.index(0)]
        self.template = ChatTemplate(wrapped) if wrapped.chat_template else None

    @cached_property
    def fingerprint(self) -> str:
        wrapped = self.wrapped
        state = [self.backend.to_str(), self.backend.encode_special_tokens, wrapped.special_tokens_map]
        return hashlib.sha256(
            json.dumps([*state, wrapped.chat_template], sort_keys=True).encode()
        ).hexdigest()

    def encode_batch(self, texts: list[str]) -> list[Ids]:
        return [encoded.ids for encoded in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_located(self, texts: list[str]) -> list[tuple[Ids, np.ndarray]]:
        batch = self.backend.encode_batch(texts, add_special_tokens=False)
        return [
            (encoded.ids, np.fromiter(chain.from_iterable(encoded.offsets), np.int64).reshape(-1, 2))
            for encoded in batch
        ]

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=True)

    def stream(self) -> Callable[[int], str]:
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self.backend, token) or ""

    def save(self, folder: str | Path) -> None:
        self.wrapped.save_pretrained(folder)
