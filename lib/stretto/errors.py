"""The error that Stretto raises for a mistake its user can fix."""


class StrettoError(ValueError):
    """Bad input. The message names the cause and the fix; commands print it without a traceback."""
