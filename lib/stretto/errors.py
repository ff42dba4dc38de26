"""The error that Stretto raises for a mistake its user can fix."""


class StrettoError(ValueError):
    """Bad input. The message names the cause and the fix; commands print it without a traceback."""


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise StrettoError(f"{name}={value!r} is unknown: choose one of {', '.join(map(str, choices))}.")
