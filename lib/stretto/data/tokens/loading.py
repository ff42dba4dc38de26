"""Finds the tokenizer that a job names, and gives it the job's chat template and new tokens."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stretto.data.tokens import markers, sentencepiece_models
from stretto.data.tokens.tokenizer import ByteTokenizer, HubTokenizer, Tokenizer
from stretto.errors import StrettoError

PROCESSOR_TEMPLATE = "chat_template.json"


def load_tokenizer(
    name_or_folder: str | Path | None,
    chat_template: str | Path | None = None,
    new_tokens: str | Sequence[str] | None = (),
) -> Tokenizer:
    """The tokenizer of a hub id or a folder; bytes for None.

    Args:
        chat_template: a file that holds one, or the hub id or folder of a tokenizer that has one. Markers
            that it writes and this tokenizer lacks are added, after `new_tokens`.
        new_tokens: each becomes one id. Those that mark the template's turns are special tokens, and the
            others are words, which are found in any text.
    """
    tokens = token_list("data.new_tokens", new_tokens)
    if not chat_template and not tokens and _is_bytes(name_or_folder):
        return ByteTokenizer()
    wrapped = open_tokenizer(name_or_folder)
    lacking: dict[str, bool] = {}
    if chat_template:
        wrapped.chat_template, donor = _read_template(chat_template)
        lacking = markers.lacking(wrapped, donor)
    if tokens or lacking:
        turns = markers.plain_chat(wrapped) if wrapped.chat_template else ""
        _add_tokens(
            wrapped, {token: token in turns and markers.is_marker(token) for token in tokens} | lacking
        )
    return HubTokenizer(wrapped)


def token_list(key: str, tokens: str | Sequence[str] | None) -> list[str]:
    """The tokens that a key names, each once."""
    listed = [] if tokens is None else list(tokens) if isinstance(tokens, list | tuple) else [tokens]
    for token in listed:
        if not isinstance(token, str) or not token:
            raise StrettoError(
                f"{key} holds {token!r}, which is not a token. Quote each one: {key}=\"['<a>','<b>']\"."
            )
    return list(dict.fromkeys(map(str, listed)))


def open_tokenizer(name_or_folder: str | Path | None) -> Any:
    """transformers' tokenizer for a hub id, a folder or, for None, bytes."""
    if name_or_folder is None:
        with tempfile.TemporaryDirectory() as folder:
            ByteTokenizer().save(folder)
            return open_tokenizer(folder)
    try:
        wrapped = _open(name_or_folder)
        if wrapped.eos_token_id is None:
            raise ValueError("it has no eos_token to end documents with")
    except (OSError, ValueError) as error:
        raise StrettoError(
            f"The tokenizer {name_or_folder} cannot be used: {error}\n"
            "Set data.tokenizer to a hub id, or to a folder written by a tokenizer's save_pretrained."
        ) from None
    return wrapped


def _open(name_or_folder: str | Path) -> Any:
    from transformers import AutoTokenizer

    local = Path(name_or_folder).expanduser()
    source = str(local if local.is_dir() else name_or_folder)
    wrapped = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Given only a config.json, transformers makes up a tokenizer that has no vocabulary.
    if not hasattr(wrapped, "backend_tokenizer") or not wrapped.encode("a", add_special_tokens=False):
        raise ValueError("it has no tokenizer.json or tokenizer.model")
    if not wrapped.chat_template and (file := _processor_template(source)):
        wrapped.chat_template = markers.template_in(Path(file))
    return sentencepiece_models.faithful(wrapped, source)


def _processor_template(source: str) -> str | None:
    """Some multimodal models give their chat template only to their processor."""
    from huggingface_hub import try_to_load_from_cache

    if Path(source).is_dir():
        return str(file) if (file := Path(source, PROCESSOR_TEMPLATE)).exists() else None
    cached = try_to_load_from_cache(source, PROCESSOR_TEMPLATE)  # it comes with model.pretrained's configs
    return cached if isinstance(cached, str) else None


def _is_bytes(name_or_folder: str | Path | None) -> bool:
    try:
        return name_or_folder is None or ByteTokenizer().is_saved_in(Path(name_or_folder))
    except (OSError, ValueError):
        return False  # opening it names the fault


def _read_template(source: str | Path) -> tuple[Any, Any]:
    """The template, and the tokenizer that it came from, if any."""
    file, donor = Path(source).expanduser(), None
    try:
        if file.is_file():
            template = markers.template_in(file)
        else:
            donor = _open(source)
            template = donor.chat_template
    except (OSError, ValueError) as error:
        raise StrettoError(
            f"data.chat_template={source} is neither a readable UTF-8 file nor a tokenizer: {error}\n"
            "Name a file that holds a Jinja template, or the hub id or folder of a chat model."
        ) from None
    if not template:
        raise StrettoError(
            f"data.chat_template={source} has no chat template. Name a file that holds a Jinja template, "
            "or the hub id or folder of a chat model."
        )
    return template, donor


def _add_tokens(wrapped: Any, special: dict[str, bool]) -> None:
    """`special` says of each token whether it is a special one. Those already added stay as they are."""
    from tokenizers import AddedToken

    new = {
        token: is_special for token, is_special in special.items() if token not in wrapped.get_added_vocab()
    }
    # SentencePiece strips a text's ends. A word that is found after that keeps the spaces beside it.
    after_normalising = not all(new.values()) and sentencepiece_models.open_with_space_once(wrapped)
    for token, is_special in new.items():
        added = AddedToken(token, special=is_special, normalized=after_normalising and not is_special)
        wrapped.add_tokens([added], special_tokens=is_special)
        # A byte-level decoder reads letters such as é as the bytes that they stand for in its vocabulary.
        text = wrapped.backend_tokenizer.decode([wrapped.convert_tokens_to_ids(token)])
        if not is_special and text.strip() != token.strip():
            raise StrettoError(
                f"This tokenizer would write the new token {token!r} out as {text!r}. Remove it from "
                "data.new_tokens: it is then spelled with existing tokens."
            )
