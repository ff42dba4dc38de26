"""SentencePiece's tokenizers, where transformers' conversion of them needs correcting."""

import json
from pathlib import Path
from typing import Any

# No probe opens with a space. There transformers' Llama class differs on purpose, and serving will follow it.
_PROBES = ("The other model's tokens, in 1,234 lines.", "naïve \N{LATIN SMALL LIGATURE FI}n  世界\n\tend")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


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


def open_with_space_once(wrapped: Any) -> bool:
    """Put SentencePiece's opening space only at the start of a text. Returns whether that is a change.

    Many conversions put it after every added token too, so that "word." would be trained as "word .".
    """
    backend = wrapped.backend_tokenizer
    after_end = backend.encode(f"{wrapped.eos_token}a", add_special_tokens=False).tokens[1:]
    if _SPACE not in "".join(after_end):
        return False
    state = json.loads(backend.to_str())
    normalizers = [
        step for step in _steps(state["normalizer"], "normalizers") if _SPACE not in _written(step)
    ]
    splitters = _steps(state["pre_tokenizer"], "pretokenizers")
    if not any(step["type"] == "Metaspace" for step in splitters):
        splitters.insert(0, {"type": "Metaspace", "replacement": _SPACE, "split": False})
    splitters = [
        step | {"prepend_scheme": "first"} if step["type"] == "Metaspace" else step for step in splitters
    ]
    state["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    state["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splitters}
    changed = backend.from_str(json.dumps(state))
    if any(changed.encode(text).ids != backend.encode(text).ids for text in _PROBES):
        return False
    backend.normalizer, backend.pre_tokenizer = changed.normalizer, changed.pre_tokenizer
    wrapped.legacy = wrapped.init_kwargs["legacy"] = False  # Llama's class builds its steps from this
    return True


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """The steps of a stage in tokenizer.json, which is null, one step or a sequence."""
    return [] if stage is None else stage.get(key, [stage])


def _written(normalizer: dict[str, Any]) -> str:
    """What a step puts into the text."""
    return normalizer.get("prepend") or normalizer.get("content") or ""
