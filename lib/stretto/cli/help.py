"""Lists a command's keys. Each is explained by the comment beside or above its dataclass field."""

import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from importlib import resources
from typing import Any, NamedTuple

from stretto.config import TrainConfig
from stretto.data import Texts

_FIELD = re.compile(
    r"^(?:    # (?P<above>.*)\n)?    (?P<name>\w+): .*?(?:  # (?P<beside>.*))?$", re.MULTILINE
)
_COLUMN, _WIDTH = 36, 110


class Key(NamedTuple):
    name: str
    default: Any
    explanation: str
    is_text: bool = False


def keys(schema: Any, prefix: str = "") -> Iterator[Key]:
    comments = {
        found["name"]: found["beside"] or found["above"] or ""
        for base in reversed(schema.__mro__[:-1])
        for found in _FIELD.finditer(inspect.getsource(base))
    }
    defaults = {
        key.name: key.default_factory() if callable(key.default_factory) else key.default
        for key in fields(schema)
    }
    kinds = {key.name: key.type for key in fields(schema)}
    for name, default in sorted(defaults.items(), key=lambda item: is_dataclass(item[1])):
        if is_dataclass(default):
            yield from keys(type(default), f"{prefix}{name}.")
        else:
            yield Key(prefix + name, default, comments[name], kinds[name] in (str, str | None, Texts))


def describe_keys(schema: type, shown: tuple[str, ...]) -> str:
    listed = list(keys(schema))
    if schema is TrainConfig:
        files = (resources.files("stretto.configs") / "model").iterdir()
        presets = ", ".join(sorted({file.name.removesuffix(".yaml") for file in files} - {"pretrained"}))
        place = [key.name for key in listed].index("model.pretrained")
        listed.insert(place, Key("model", "tiny", f"a preset, which may also set optim.lr: {presets}"))
    lines, section = ["keys, with their defaults:"], ""
    for name, default, explanation, _ in listed:
        if not name.startswith(shown):
            continue
        previous, section = section, name.partition(".")[0] if "." in name or name == "model" else ""
        plain = isinstance(default, str) and re.fullmatch(r"[\w/?-]+", default)
        entry = f"  {name}={default if plain else json.dumps(default, separators=(',', ':'))}"
        text = textwrap.fill(
            explanation, _WIDTH, initial_indent=f"{entry} ".ljust(_COLUMN), subsequent_indent=" " * _COLUMN
        )
        lines.append("\n" * (section != previous) + (text or entry))
    return "\n".join(lines)
