"""The tokens by which a chat template marks its turns, and which of them a tokenizer lacks.

A tokenizer here is one of transformers'.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from stretto.errors import StrettoError

# Such as <|im_end|> and <start_of_turn>. Llama 2's <<SYS>> and [INST] are meant as text.
_TAG = re.compile(r"(?<!<)<[^\s<>]+>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_TURNS = [
    {"role": role, "content": f"\N{SNOWMAN}{role[0]}"} for role in ("system", "user", "assistant", "user")
]


def is_marker(token: str) -> bool:
    """Whether a token that a template writes is a marker, and not a word such as "assistant"."""
    return bool(_BRACKETED.fullmatch(token))


def template_in(file: Path) -> Any:
    """A file's Jinja text, or the template in a JSON file such as tokenizer_config.json."""
    text = file.read_text("utf-8-sig")
    if file.suffix != ".json":
        return text
    content = json.loads(text)
    template = content.get("chat_template") if isinstance(content, dict) else None
    return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template


def plain_chat(tokenizer: Any) -> str:
    """A conversation as the template writes it. It ends with a question, so it holds no reasoning tags."""
    with suppress(Exception):  # some templates refuse a system message
        return tokenizer.apply_chat_template(_TURNS, tokenize=False)
    try:
        return tokenizer.apply_chat_template(_TURNS[1:], tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise StrettoError(
            f"The chat template fails on a plain conversation: {error}. Correct it, or set "
            "data.chat_template to another."
        ) from None


def written(tokenizer: Any) -> list[str]:
    """The added tokens that the tokenizer's template spells or writes."""
    if not tokenizer.chat_template:
        return []
    text = str(tokenizer.chat_template)
    with suppress(StrettoError):  # a template that fails matters only to a job that has conversations
        text += plain_chat(tokenizer)
    return [token for token in tokenizer.get_added_vocab() if token.strip() and token in text]


def lacking(tokenizer: Any, donor: Any) -> dict[str, bool]:
    """The template's markers that are no tokens yet, each with whether it is a special token.

    `donor` is the tokenizer that the template came from, which knows them. Without one they are told by
    their looks.
    """
    chat = plain_chat(tokenizer)
    if _TURNS[1]["content"] not in chat:
        raise StrettoError(
            "data.chat_template does not write a conversation's messages. Name a Jinja template that loops "
            "over `messages`, or the hub id or folder of a chat model."
        )
    if donor is None:
        found = dict.fromkeys(_TAG.findall(chat), True)
    else:
        text = str(tokenizer.chat_template) + chat
        tokens = donor.added_tokens_decoder.values()
        found = {
            token.content: token.special
            for token in tokens
            if token.content.strip() and token.content in text
        }
    return {token: special for token, special in found.items() if token not in tokenizer.get_added_vocab()}
