"""Lists a command's keys, each with the explanation that its dataclass field carries."""

import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from importlib import resources
from typing import Any, NamedTuple

from stretto.config import TrainConfig
from stretto.data import Texts
from stretto.runtime.options import explanation_of

_COLUMN, _WIDTH = 36, 110
_FLAGS = """\
options (--hydra-help lists all of Hydra's):
  -m, --multirun                    run every combination of KEY=A,B values in turn
  -cd, --config-dir DIR             a folder of your own configs, presets and experiments
  -cn, --config-name NAME           the config to start from
  -c, --cfg job [--resolve]         print the config, and do not run"""


class CommandKey(NamedTuple):
    name: str
    default: Any
    explanation: str
    is_text: bool = False


def keys(schema: Any, prefix: str = "") -> Iterator[CommandKey]:
    """A schema's own keys, and then those of its sections."""
    sections = []
    for field in fields(schema):
        if is_dataclass(field.type):
            sections.append(field)
            continue
        default = field.default_factory() if callable(field.default_factory) else field.default
        is_text = field.type in (str, str | None, Texts)
        yield CommandKey(prefix + field.name, default, explanation_of(field), is_text)
    for section in sections:
        yield from keys(section.type, f"{prefix}{section.name}.")


def help_page(usage: str, description: str | None, groups: str, schema: type, shown: tuple[str, ...]) -> str:
    groups = groups and "your config groups, as +GROUP=NAME:\n" + textwrap.indent(groups, "  ")
    parts = (usage, description, _FLAGS, groups, describe_keys(schema, shown))
    return "\n\n".join(part.strip() for part in parts if part)


def describe_keys(schema: type, shown: tuple[str, ...]) -> str:
    listed = list(keys(schema))
    if issubclass(schema, TrainConfig):
        files = (resources.files("stretto.configs") / "model").iterdir()
        presets = ", ".join(sorted({file.name.removesuffix(".yaml") for file in files} - {"pretrained"}))
        place = [key.name for key in listed].index("model.pretrained")
        listed.insert(place, CommandKey("model", "tiny", f"a preset, which may also set optim.lr: {presets}"))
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
