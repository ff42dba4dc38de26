"""From the mappings of JSON, YAML and the command line to the frozen dataclasses that describe a model."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from stretto.errors import StrettoError, require_choice


def parse(key: str, value: Any, *classes: Any) -> Any:
    """`value` as one of `classes`. A mapping names its class by `kind`, and means the first without one."""
    if isinstance(value, classes):
        return value
    if not isinstance(value, Mapping):
        raise StrettoError(f"{key}={value} must be a mapping. {_keys_of(key, classes[0])}")
    given, chosen = dict(value), classes[0]
    if len(classes) > 1:
        by_kind = {each.kind: each for each in classes}
        kind = given.pop("kind", chosen.kind)
        require_choice(f"{key}.kind", kind, tuple(by_kind))
        chosen = by_kind[kind]
    required, optional = _names(chosen)
    if not set(required) <= set(given) <= {*required, *optional}:
        others = ", ".join(each.kind for each in classes if each is not chosen)
        raise StrettoError(
            _keys_of(key, chosen) + (f" Or set its kind to one of {others}." if others else "")
        )
    for declared in fields(chosen):
        value = given.get(declared.name, declared.default)
        if declared.type is bool and not isinstance(value, bool):
            raise StrettoError(f"{key}.{declared.name}={value} must be true or false.")
        is_number = declared.type in (int, float, int | None, float | None)
        if is_number and not isinstance(value, int | float | declared.type):
            raise StrettoError(f"{key}.{declared.name}={value} must be a number.")
    return chosen(**given)


def parse_field(owner: Any, name: str, *classes: Any) -> None:
    """Parse a field of a frozen dataclass in place, unless it is None."""
    if (value := getattr(owner, name)) is not None:
        object.__setattr__(owner, name, parse(name, value, *classes))


def _names(kind: Any) -> tuple[list[str], list[str]]:
    """The required arguments of a dataclass, and the optional ones."""
    arguments = [each for each in fields(kind) if each.init]
    required = [each.name for each in arguments if each.default is MISSING]
    return required, [each.name for each in arguments if each.name not in required]


def _keys_of(key: str, kind: Any) -> str:
    required, optional = map(", ".join, _names(kind))
    if optional:
        return f"{key} needs the keys {required}, and may have {optional}."
    return f"{key} needs exactly these keys: {required}."
