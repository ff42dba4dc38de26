"""Finds the tokenizer that a job names."""

from pathlib import Path

from stretto.data.tokenizer import ByteTokenizer, HubTokenizer, Tokenizer
from stretto.errors import StrettoError


def load_tokenizer(name_or_folder: str | Path | None) -> Tokenizer:
    """The tokenizer of a hub id or a folder; bytes for None."""
    try:
        if name_or_folder is None or ByteTokenizer().is_saved_in(Path(name_or_folder)):
            return ByteTokenizer()
        from transformers import AutoTokenizer

        wrapped = AutoTokenizer.from_pretrained(str(name_or_folder), trust_remote_code=False)
        # Given only a config.json, transformers makes up a tokenizer that has no vocabulary.
        if not hasattr(wrapped, "backend_tokenizer") or not wrapped.encode("a", add_special_tokens=False):
            raise ValueError("it has no tokenizer.json")
        if wrapped.eos_token_id is None:
            raise ValueError("it has no eos_token to end documents with")
    except (OSError, ValueError) as error:
        raise StrettoError(
            f"The tokenizer {name_or_folder} cannot be used: {error}\n"
            "Set data.tokenizer to a hub id, or to a folder written by a tokenizer's save_pretrained."
        ) from None
    return HubTokenizer(wrapped)
