"""Refusals of a bad value, by the name of its key."""

from stretto.errors import StrettoError


def one_of(key: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise StrettoError(f"{key}={value} is not valid. Set it to one of {', '.join(map(str, choices))}.")


def at_least(least: int, section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not value >= least:
            raise StrettoError(f"{section}{name}={value} is not valid. Set it to {least} or more.")
