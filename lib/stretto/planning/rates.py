"""How fast the devices compute and the links carry, as far as a pipeline's schedule depends on it."""

from dataclasses import dataclass

import numpy as np
import torch

from stretto.nn.costs import ATTENTION_RATE
from stretto.ops.matmul import matmul
from stretto.runtime.meter import Moment


@dataclass(frozen=True)
class Rates:
    """Of one rank. Arithmetic is in multiply-adds a second."""

    tokens: tuple[int, ...]  # rising
    matmul: tuple[float, ...]  # on so many tokens at once, forward and backward
    attention: float
    link: float  # bytes a second between neighbours in the pipeline
    latency: float  # seconds
    host: float  # seconds in which the host issues one step of a block on one slice, forward
    targets: float = 1.0  # the share of the data's tokens that the head works on

    @classmethod
    def assumed(cls, device: str) -> "Rates":
        """Without a measurement: a GPU of 150 TFLOP/s on PCIe, or one core of a CPU."""
        if device == "cuda":  # a slice needs about a thousand tokens to fill the card
            return cls._of_peak(75e12, 192, range(8, 15), link=12e9, latency=2e-5, host=2e-4)
        return cls._of_peak(25e9, 16, range(4, 11), link=1e9, latency=1e-4, host=2e-4)

    @classmethod
    def _of_peak(cls, peak: float, half: int, exponents: range, **others: float) -> "Rates":
        """`half` is the number of tokens on which a matmul reaches half of the `peak`."""
        tokens = tuple(2**exponent for exponent in exponents)
        return cls(tokens, tuple(peak * n / (n + half) for n in tokens), ATTENTION_RATE * peak, **others)

    def matmul_on(self, tokens: int) -> float:
        """Below the smallest size, a matmul is taken to get no shorter."""
        rate = np.interp(np.log(tokens), np.log(self.tokens), self.matmul)
        return float(rate) * min(tokens / self.tokens[0], 1)

    def describe(self, with_link: bool) -> str:
        unit, size = ("TFLOP/s", 1e12) if max(self.matmul) > 1e12 else ("GFLOP/s", 1e9)
        return (
            f"matmuls {2 * max(self.matmul) / size:.3g} {unit} from about {self.efficient_tokens:,} tokens; "
            f"attention {2 * self.attention / size:.3g} {unit}"
        ) + (f"; link {self.link / 1e9:.3g} GB/s" if with_link else "")

    @property
    def efficient_tokens(self) -> int:
        """The fewest on which matmuls come near their best rate."""
        return next(
            n for n, rate in zip(self.tokens, self.matmul, strict=True) if rate >= 0.9 * max(self.matmul)
        )


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of one large matmul here: the yardstick of utilisation."""
    size = 4096 if device.type == "cuda" else 384
    # Random values, because a GPU multiplies constants with less power and so at a higher clock.
    x = torch.randn(size, size, device=device, dtype=dtype, generator=torch.Generator(device))
    seconds = []
    for _ in range(8):
        start = Moment(device)
        for _ in range(4):
            matmul(x, x)
        seconds.append(Moment(device).seconds_since(start) / 4)
    return 2 * size**3 / min(seconds)
