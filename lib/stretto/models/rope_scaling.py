"""The ways to stretch rotary frequencies over a longer context. `Rotary` applies them."""

import math
from dataclasses import MISSING, dataclass, field
from typing import TYPE_CHECKING, ClassVar

from stretto.errors import StrettoError
from stretto.runtime.options import Bounds, check_numbers, option

if TYPE_CHECKING:
    from torch import Tensor

    from stretto.overlap import Slice

LONGEST = 2**30  # far beyond any model


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretch of the slow rotary frequencies."""

    factor: float = option(MISSING, "how many times longer the slow wavelengths become", above=0)
    low_freq_factor: float = option(MISSING, "turns in the original context below which they stretch fully")
    high_freq_factor: float = option(MISSING, "turns above which they do not stretch")
    original_positions: int = option(MISSING, "the length of that context", least=1, most=LONGEST)
    kind: ClassVar[str] = "llama3"  # no field, since stored runs have none
    amplitude = 1.0

    def __post_init__(self) -> None:
        check_numbers(self, "rope_scaling.")
        if self.high_freq_factor < self.low_freq_factor:
            raise StrettoError(
                f"rope_scaling.high_freq_factor={self.high_freq_factor} is not valid. "
                f"Set it to low_freq_factor={self.low_freq_factor} or more."
            )

    def stretch(self, frequencies: "Tensor", base: float, slice: "Slice") -> "Tensor":
        turns = self.original_positions * frequencies / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


@dataclass(frozen=True)
class LinearScaling:
    """Position interpolation: every wavelength stretches alike."""

    factor: float = option(MISSING, "how many times longer the wavelengths become", above=0)
    kind: str = field(default="linear", init=False)
    amplitude = 1.0

    def __post_init__(self) -> None:
        check_numbers(self, "rope_scaling.")

    def stretch(self, frequencies: "Tensor", base: float, slice: "Slice") -> "Tensor":
        return frequencies / self.factor


@dataclass(frozen=True)
class ProportionalScaling:
    """Only the fastest pairs turn, at the frequencies that they would have if all did."""

    fraction: float = option(MISSING, "the share of the pairs that turn", most=1)
    factor: float = option(1.0, "how many times longer their wavelengths become", above=0)
    kind: str = field(default="proportional", init=False)
    amplitude = 1.0

    def __post_init__(self) -> None:
        check_numbers(self, "rope_scaling.")

    def stretch(self, frequencies: "Tensor", base: float, slice: "Slice") -> "Tensor":
        stretched = frequencies / self.factor
        stretched[int(self.fraction * len(frequencies)) :].zero_()
        return stretched


@dataclass(frozen=True)
class YarnScaling:
    """YaRN: slow wavelengths stretch, fast ones stay, and queries and keys grow a little."""

    factor: float = option(MISSING, "how many times longer the slow wavelengths become", above=0)
    original_positions: int = option(MISSING, "the length of the original context", least=1, most=LONGEST)
    beta_fast: float = option(32.0, "turns in that context above which they do not stretch", above=0)
    beta_slow: float = option(1.0, "turns below which they stretch fully", above=0)
    attention_factor: float | None = option(None, "scales queries and keys; null follows factor", above=0)
    truncate: bool = option(True, "the ramp between the two starts and ends at whole pairs")
    kind: str = field(default="yarn", init=False)

    def __post_init__(self) -> None:
        check_numbers(self, "rope_scaling.")

    @property
    def amplitude(self) -> float:
        return self.attention_factor or yarn_amplitude(self.factor)

    def stretch(self, frequencies: "Tensor", base: float, slice: "Slice") -> "Tensor":
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_positions / (2 * math.pi * turns), base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        index = frequencies.new_ones(pairs).cumsum(0) - 1
        stretched = ((index - first) / (last - first or 0.001)).clamp(0, 1)
        return stretched * frequencies / self.factor + (1 - stretched) * frequencies


def yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


@dataclass(frozen=True)
class LongRopeScaling:
    """LongRoPE: a factor for each pair, from one of two lists, by the length of the token's document."""

    short_factor: tuple[float, ...] = option(MISSING, "for documents that fit the original context")
    long_factor: tuple[float, ...] = option(MISSING, "for longer ones")
    original_positions: int = option(MISSING, "the length of that context", least=2, most=LONGEST)
    factor: float = option(1.0, "how many times longer the context becomes", above=0)
    attention_factor: float | None = option(None, "scales queries and keys; null follows factor", above=0)
    kind: str = field(default="longrope", init=False)

    def __post_init__(self) -> None:
        check_numbers(self, "rope_scaling.")
        for name in ("short_factor", "long_factor"):
            factors = getattr(self, name)
            if not isinstance(factors, list | tuple):
                raise StrettoError(f"rope_scaling.{name}={factors} must be a list of numbers.")
            for factor in factors:
                Bounds(above=0).require(f"rope_scaling.{name}", factor, whole=False)
            object.__setattr__(self, name, tuple(factors))

    @property
    def amplitude(self) -> float:
        return self.attention_factor or math.sqrt(1 + math.log(max(self.factor, 1), self.original_positions))

    def stretch(self, frequencies: "Tensor", base: float, slice: "Slice") -> "Tensor":
        # Filled on the device, since a CUDA graph cannot copy from the host.
        factors = frequencies.new_empty(2, len(frequencies))
        for pair, (short, long) in enumerate(zip(self.short_factor, self.long_factor, strict=True)):
            factors[0, pair].fill_(short)
            factors[1, pair].fill_(long)
        return (frequencies / factors)[(slice.document_lengths > self.original_positions).long()]


SCALINGS = (RopeScaling, LinearScaling, YarnScaling, LongRopeScaling, ProportionalScaling)
AnyScaling = RopeScaling | LinearScaling | YarnScaling | LongRopeScaling | ProportionalScaling
