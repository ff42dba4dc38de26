"""Dataclass fields that carry their own explanation, which `--help` prints."""

import copy
from dataclasses import Field, field
from typing import Any


def option(default: Any, explanation: str) -> Any:
    """A field with this default, or a required one for `dataclasses.MISSING`."""
    metadata = {"explanation": explanation}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def explanation_of(declared: Field[Any]) -> str:
    return declared.metadata.get("explanation", "")
