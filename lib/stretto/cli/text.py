"""Keeps prompts and paths as they were typed.

Left alone, Hydra would read `2024_01` as a number, refuse `données`, and replace `${seed}` within quotes.
"""

import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from stretto.cli.help import keys
from stretto.errors import StrettoError


def as_typed(overrides: Sequence[str], schema: type) -> list[str]:
    texts = tuple(f"{key.name}=" for key in keys(schema) if key.is_text)

    def is_text(override: str) -> bool:
        # Hydra's users quote the interpolations in its own keys.
        hydras = () if "${" in override else ("hydra.run.dir=", "hydra.sweep.dir=")
        return override.lstrip("+").startswith((*texts, *hydras))

    return [_as_text(each) if is_text(each) else each for each in overrides]


def _as_text(override: str) -> str:
    """The override of a key that holds text, written so that Hydra gives that text back."""
    key, _, typed = override.partition("=")
    prose = key.endswith("prompt")
    if not (typed or prose):
        raise StrettoError(f"{key} is empty, as after an unset shell variable. Give it a value, or null.")
    quoted = re.fullmatch(r"(['\"])(.*)\1", typed, re.DOTALL)
    listed = re.fullmatch(r"\[.*\]", typed, re.DOTALL)
    if typed == "null" or ("${" in typed and not prose and not re.search("['\"]", typed)):
        return override
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        if listed or ("," in typed and not quoted):
            return override  # for Hydra to refuse: it may be meant as several values
        return f"{key}={_written(quoted[2] if quoted else typed)}"  # an apostrophe may stand within quotes
    if parsed.is_sweep_override() or parsed.value() == typed == escaped(typed):
        return override
    return f"{key}={_written(parsed.value() if quoted or listed else typed)}"


def escaped(value: Any) -> Any:
    """Plain values, in which OmegaConf finds nothing to interpolate."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _written(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return QuotedString(escaped(value), Quote.single).with_quotes() if isinstance(value, str) else str(value)
