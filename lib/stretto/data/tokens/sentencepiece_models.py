"""A folder with only SentencePiece's tokenizer.model, which transformers converts on loading."""

from pathlib import Path
from typing import Any

# No probe opens with a space. There transformers' Llama class differs on purpose, and serving will follow it.
_PROBES = ("The other model's tokens, in 1,234 lines.", "naïve \N{LATIN SMALL LIGATURE FI}n  世界\n\tend")


def faithful(wrapped: Any, source: str) -> Any:
    """`wrapped`, or in its place a conversion that gives the ids of SentencePiece itself.

    A class that tokenizer_config.json names brings its own algorithm and normaliser, whatever the file says.
    """
    file = Path(getattr(wrapped, "vocab_file", None) or "")
    if file.name != "tokenizer.model" or file.with_name("tokenizer.json").exists():
        return wrapped
    from sentencepiece import SentencePieceProcessor
    from transformers import PreTrainedTokenizerFast

    try:
        expected = SentencePieceProcessor(str(file)).encode(list(_PROBES))
    except (OSError, RuntimeError):  # tiktoken's files have the same name
        return wrapped

    def agrees(tokenizer: Any) -> bool:
        return tokenizer(list(_PROBES), add_special_tokens=False).input_ids == expected

    if agrees(wrapped):
        return wrapped
    plain = PreTrainedTokenizerFast.from_pretrained(source)
    if not agrees(plain):
        raise ValueError("transformers converts its tokenizer.model to other ids than SentencePiece gives")
    return plain
