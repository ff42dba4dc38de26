"""The config that a user would get by adding some overrides."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from stretto.config import TrainConfig


def with_overrides(config: TrainConfig, overrides: Iterable[str]) -> TrainConfig:
    """The job that a user gets by typing these, each one or more `key=value` with a plain value."""
    values = dict(word.split("=") for override in overrides for word in override.split())
    return overridden(config, {key: _parse(text) for key, text in values.items()})


def as_typed(overrides: dict[str, Any]) -> list[str]:
    return [f"{key}={value}".lower() for key, value in overrides.items()]


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def overridden(config: Any, overrides: dict[str, Any]) -> Any:
    """A copy of `config`, with new values for some dotted keys."""
    for key, value in overrides.items():
        name, _, rest = key.partition(".")
        if rest:
            value = overridden(getattr(config, name), {rest: value})
        config = config | {name: value} if isinstance(config, dict) else replace(config, **{name: value})
    return config
