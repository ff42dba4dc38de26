"""Rotary position embeddings."""

from typing import Protocol

import torch
from torch import Tensor, nn

from stretto.nn.builtin import builtin
from stretto.overlap import Context, Slice


class Scaling(Protocol):
    """A way to reach longer contexts, such as `RopeScaling`."""

    @property
    def amplitude(self) -> float:
        """Multiplies the turned dimensions."""

    def stretch(self, frequencies: Tensor, base: float, slice: Slice) -> Tensor:
        """`frequencies [pairs]` to the same shape, or to `[tokens, pairs]`."""


@builtin
class Rotary(nn.Module):
    """Turns the first `size` dimensions of each head, in pairs, by angles that grow with position.

    Pairs are neighbours if `interleaved` (GPT-J), else half a `size` apart. The angles are computed
    from positions on each pass, so no cast of the model can round them.
    """

    def __init__(
        self, size: int, base: float = 10000.0, interleaved: bool = False, scaling: Scaling | None = None
    ) -> None:
        super().__init__()
        self.size, self.base, self.interleaved, self.scaling = size, base, interleaved, scaling
        self.key = f"rotary {size} {base} {interleaved} {scaling}"

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`x [tokens, heads, head size]`"""
        cos, sin = self.table(context.slice, x.dtype)
        turned, rest = (
            x.split([self.size, x.shape[-1] - self.size], -1) if self.size < x.shape[-1] else (x, None)
        )
        if self.interleaved:
            partner = turned.unflatten(-1, (self.size // 2, 2)).roll(1, -1).flatten(-2)
        else:
            partner = turned.roll(self.size // 2, -1)
        turned = torch.addcmul(turned * cos, partner, sin).to(x.dtype)
        return turned if rest is None else torch.cat([turned, rest], -1)

    def table(self, slice: Slice, dtype: torch.dtype) -> Tensor:
        """Cosines and signed sines, `[2, tokens, 1, size]`, made once for all layers."""
        if self.key not in slice.tables:
            wide = torch.promote_types(dtype, torch.float32)
            angles = (slice.positions.to(wide)[:, None] * self._frequencies(wide, slice))[:, None]
            cos, sin, axis = angles.cos(), angles.sin(), -1 if self.interleaved else -2
            table = torch.stack([torch.stack(pair, axis) for pair in ((cos, cos), (-sin, sin))]).flatten(-2)
            amplitude = 1 if self.scaling is None else self.scaling.amplitude
            slice.tables[self.key] = table if amplitude == 1 else table * amplitude
        return slice.tables[self.key]

    def _frequencies(self, dtype: torch.dtype, slice: Slice) -> Tensor:
        pairs = torch.arange(0, self.size, 2, dtype=dtype, device=slice.positions.device)
        frequencies = 1 / self.base ** (pairs / self.size)
        return frequencies if self.scaling is None else self.scaling.stretch(frequencies, self.base, slice)


@builtin
class GrowingQueries(nn.Module):
    """Multiplies queries by 1 + rate * log(1 + position // period), which keeps far attention sharp."""

    def __init__(self, rate: float, period: int) -> None:
        super().__init__()
        self.rate, self.period = rate, period

    def forward(self, q: Tensor, context: Context) -> Tensor:
        """`q [tokens, heads, head size]`"""
        steps = (context.slice.positions // self.period).to(torch.promote_types(q.dtype, torch.float32))
        return q * (1 + self.rate * steps.log1p()).to(q.dtype)[:, None, None]
