"""Dataclass fields that carry their own explanation, which `--help` prints, and the bounds of a number."""

import copy
from dataclasses import Field, dataclass, field, fields, is_dataclass
from numbers import Integral, Real
from typing import Any

from stretto.errors import StrettoError

LARGEST_COUNT = 2**31 - 1
LARGEST_SEED = 2**63 - 1
# In fp32, the square of the largest and the reciprocal of the smallest are still finite.
SMALLEST_FLOAT, LARGEST_FLOAT = 1e-30, 1e15


@dataclass(frozen=True)
class Bounds:
    """`least` and `most` are allowed values; `above` and `below` are not, and take their place."""

    least: float = 0
    most: float | None = None  # None is the largest of its type
    above: float | None = None
    below: float | None = None

    def require(self, key: str, value: Any, whole: bool) -> None:
        most = self.most if self.most is not None else LARGEST_COUNT if whole else LARGEST_FLOAT
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if not is_number:
            wanted = "a whole number" if whole else "a number"
        elif not (value >= self.least if self.above is None else value > self.above):  # true of NaN
            wanted = f"{self.least} or more" if self.above is None else f"more than {self.above}"
        elif not (value <= most if self.below is None else value < self.below):
            limit = f"{most:,}" if whole else f"{most:g}"
            wanted = f"{limit} or less" if self.below is None else f"less than {self.below}"
        elif 0 < abs(value) < SMALLEST_FLOAT:
            wanted = f"{SMALLEST_FLOAT} or more" + (", or to 0" if self.above is None else "")
        else:
            return
        raise StrettoError(f"{key}={value} is not valid. Set it to {wanted}.")


def option(default: Any, explanation: str, **bounds: float | None) -> Any:
    """A field with this default, or a required one for `dataclasses.MISSING`. `bounds` go to `Bounds`."""
    metadata = {"explanation": explanation, "bounds": Bounds(**bounds)}  # type: ignore[arg-type]
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def explanation_of(declared: Field[Any]) -> str:
    return declared.metadata.get("explanation", "")


def check_numbers(config: Any, prefix: str = "", declared_by: Any = None) -> None:
    """Refuse any number in a dataclass, its lists or its sections that is out of its field's bounds.

    `declared_by` is another dataclass whose fields to go by.
    """
    for declared in fields(declared_by or config):
        key, value = prefix + declared.name, getattr(config, declared.name)
        bounds = declared.metadata.get("bounds", Bounds())
        whole = declared.type in (int, int | None, int | str, list[int])
        only_numbers = declared.type in (int, int | None, float, float | None)
        if is_dataclass(value):
            check_numbers(value, f"{key}.")
        for item in value if isinstance(value, list) else [value]:
            if (isinstance(item, Real) and not isinstance(item, bool)) or (only_numbers and item is not None):
                bounds.require(key, item, whole)
