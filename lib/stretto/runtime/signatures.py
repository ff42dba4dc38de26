"""The parameters that a user's class or function takes."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Like `inspect.signature`, but annotations may use names that only a type checker imports."""
    if sys.version_info < (3, 14):  # annotations were evaluated when the function was defined
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)
