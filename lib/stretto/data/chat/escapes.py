"""Keeps a control token that is spelled inside a message from becoming that token.

BREAK is put into the spelling, so that the tokenizer does not find it. A copy of the tokenizer then removes
BREAK in its normaliser, which runs after added tokens have been looked for, and reads the rest as any text.
"""

import json
import re
from collections.abc import Collection
from typing import Any

BREAK = "\ufdd0\ufdd1"  # Unicode's noncharacters, which are set aside for a program's own use


class Escaper:
    def __init__(self, tokens: Collection[str]) -> None:
        # A BREAK that the user wrote is broken like a token, so that it too comes out as it went in.
        spellings = [token for token in [*tokens, BREAK] if len(token) > 1]
        self._initials = sorted({token[0] for token in spellings})
        self._pattern = re.compile(
            "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in spellings)
        )

    def escape(self, value: Any) -> Any:
        """The value with all its strings escaped, at any depth."""
        if isinstance(value, str):
            for initial in self._initials:
                if initial in value:  # much faster than the pattern
                    return self._pattern.sub(rf"\g<0>{BREAK}", value)
            return value
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value


def restore_breaks(rendered: str) -> str:
    """Undoes a template's writing of BREAK in ASCII, as JSON or Python."""
    return rendered.replace(ascii(BREAK).strip("'"), BREAK)


def reading_escapes(backend: Any, tokens: Collection[str]) -> Any:
    """A copy of a tokenizer's back end for text in which `tokens` may be escaped."""
    state = json.loads(backend.to_str())
    for added in state["added_tokens"]:
        if added["content"] in tokens:
            added["normalized"] = False
    steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}, state["normalizer"]]
    state["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
    return type(backend).from_str(json.dumps(state))
