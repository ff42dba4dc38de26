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

from stretto.data.chat.escapes import BREAK, reading_escapes
from stretto.data.chat.turns import ChatTemplate
from stretto.data.tokens.spans import Spans, Speller, Targets, byte_letters, overlapping
from stretto.errors import StrettoError

type Ids = Sequence[int] | np.ndarray

_CLOSING = "closing_token_id"  # Stretto's own key in tokenizer_config.json
SPELL_FROM = 8  # texts in a batch; a single prompt is not worth a Speller's table


class Tokenizer(ABC):
    vocab_size: int
    eos_id: int
    start_ids: Sequence[int] = ()  # what goes before a document: the BOS token, if the tokenizer adds one
    start_text: str = ""  # how the start ids are spelled
    end_text: str
    template: ChatTemplate | None = None

    @property
    def closing_id(self) -> int | None:
        """A further target for the end of each document: the token at which an adapter's base model stops."""
        return None

    @property
    def text_vocab_size(self) -> int:
        """The rows that a pretrained model needs for it."""
        return self.vocab_size

    def require_start(self) -> None:  # noqa: B027 (bytes have no BOS token)
        """Start plain text with the BOS token, if there is one. That is saved with the tokenizer."""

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

    def encode_marked(self, marked: list[tuple[str, Spans, bool]]) -> list[Targets]:
        """The ids of each text, and which of them hold a character of its spans.

        The flag marks a chat template's text, in which control tokens may be escaped.
        """
        located = self.encode_located([text for text, _, _ in marked])
        return [
            (np.asarray(ids, np.uint32), overlapping(places, spans))
            for (ids, places), (_, spans, _) in zip(located, marked, strict=True)
        ]

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""

    @abstractmethod
    def stream(self, special: bool = False) -> Callable[[int], str]:
        """A function that takes one id after another and returns the text that each one completes.

        Special tokens have text only with `special`.
        """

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
        prompt = self.template.prompt([{"role": "user", "content": text}])
        [(ids, _)] = self.encode_marked([(prompt, [], True)])
        return ids.tolist()


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8 text, and 256 is the end token."""

    END = end_text = "<|endoftext|>"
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

    def stream(self, special: bool = False) -> Callable[[int], str]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return lambda token: decoder.decode(bytes([token])) if token < 256 else self.END * special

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
        """Byte-level BPE without merges."""
        vocab = {letter: byte for byte, letter in enumerate(byte_letters())}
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
        self.end_text = str(wrapped.eos_token)
        self.template = ChatTemplate(wrapped) if wrapped.chat_template else None
        self._read_start()

    def _read_start(self) -> None:
        probe = self.backend.encode("a")
        self.start_ids = probe.ids[: probe.special_tokens_mask.index(0)]
        self.start_text = "".join(map(self.backend.id_to_token, self.start_ids))

    def require_start(self) -> None:
        if not self.start_ids and self.wrapped.bos_token_id is not None:
            self.wrapped.add_bos_token = True
            self._read_start()

    @property
    def closing_id(self) -> int | None:
        return self.wrapped.init_kwargs.get(_CLOSING)

    @property
    def text_vocab_size(self) -> int:
        """A text model may share the tokenizer of a multimodal one, and lack its last token, for images."""
        return self.vocab_size - (getattr(self.wrapped, "image_token_id", None) == self.vocab_size - 1)

    def close_with(self, token: int | None) -> None:
        """Set `closing_id`. It is saved with the tokenizer, so evaluation sees the targets of training."""
        self.wrapped.init_kwargs.pop(_CLOSING, None)
        if token is not None:
            self.wrapped.init_kwargs[_CLOSING] = token

    @cached_property
    def fingerprint(self) -> str:
        wrapped = self.wrapped
        state = [self.backend.to_str(), self.backend.encode_special_tokens, wrapped.special_tokens_map]
        state += [wrapped.chat_template] + ([] if self.closing_id is None else [self.closing_id])
        return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()

    def encode_batch(self, texts: list[str]) -> list[Ids]:
        return [encoded.ids for encoded in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_located(self, texts: list[str]) -> list[tuple[Ids, np.ndarray]]:
        return _located(self.backend, texts)

    def encode_marked(self, marked: list[tuple[str, Spans, bool]]) -> list[Targets]:
        escaped = [at for at, (text, _, is_chat) in enumerate(marked) if is_chat and BREAK in text]
        plain = sorted(set(range(len(marked))) - set(escaped))
        found: dict[int, Targets] = {}
        if len(plain) >= SPELL_FROM and self._speller.works:
            spelled = self._speller.encode([marked[at][0] for at in plain], [marked[at][1] for at in plain])
            found = {at: targets for at, targets in zip(plain, spelled, strict=True) if targets}
        for indices in (escaped, [at for at in plain if at not in found]):
            if indices:
                backend = self._escape_reader if indices is escaped else self.backend
                located = _located(backend, [marked[at][0] for at in indices])
                for at, (ids, places) in zip(indices, located, strict=True):
                    found[at] = np.asarray(ids, np.uint32), overlapping(places, marked[at][1])
        return [found[at] for at in range(len(marked))]

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.backend)

    @cached_property
    def _escape_reader(self) -> Any:
        return reading_escapes(self.backend, self.template.control_tokens if self.template else ())

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=True)

    def stream(self, special: bool = False) -> Callable[[int], str]:
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=not special)
        return lambda token: stream.step(self.backend, token) or ""

    def save(self, folder: str | Path) -> None:
        self.wrapped.save_pretrained(folder)


def _located(backend: Any, texts: list[str]) -> list[tuple[Ids, np.ndarray]]:
    return [
        (encoded.ids, np.fromiter(chain.from_iterable(encoded.offsets), np.int64).reshape(-1, 2))
        for encoded in backend.encode_batch(texts, add_special_tokens=False)
    ]
