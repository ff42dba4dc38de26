"""How fast the devices compute and the links carry."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from stretto.config.cluster import BUS_GBS, NETWORK_GBS, TFLOPS
from stretto.data import Rows
from stretto.nn.costs import ATTENTION_RATE, RECURRENCE_RATE
from stretto.ops.matmul import matmul
from stretto.runtime.meter import Moment

# For each parameter, the norm reads a gradient; AdamW reads four fp32 values and writes three, and a weight
# in bf16; and the gradient is zeroed.
UPDATE_BYTES = 4 + 30 + 4
# From the A100 to the H100 and the RTX 4090, a card does about this many FLOPs while it moves one byte.
FLOPS_PER_BYTE = 220
SAMPLED_ROWS = 64
NEARLY_WHOLE = 0.9  # a window over this share of a row counts as none


@dataclass(frozen=True)
class LinkSpeed:
    rate: float  # bytes a second in each direction, while all ranks send and receive
    latency: float  # seconds for one small message
    busy: float = 0.0  # seconds of its processor that a rank loses for each byte that it sends and receives


@dataclass(frozen=True)
class Rates:
    """Of one rank. Arithmetic is in multiply-adds a second."""

    tokens: tuple[int, ...]  # rising
    matmul: tuple[float, ...]  # on so many tokens at once, forward and backward
    attention: float
    stream: float  # bytes a second that elementwise kernels read and write
    update: float  # parameters a second through the gradient's norm and AdamW
    host: float  # seconds in which the host issues one step of a block on one slice, forward
    runs_ahead: bool  # whether matmuls go on while the host works
    bus: LinkSpeed  # of one rank, within its node
    network: LinkSpeed  # of a whole node, whose ranks share it
    shards: tuple[int, ...] = (1,)  # rising tensor-parallel sizes
    narrowed: tuple[float, ...] = (1.0,)  # the share of its rate that a matmul keeps at each
    targets: float = 1.0  # the share of the data's tokens that the head works on
    window: int | None = None  # of attention, with which whole rows cost what the data's documents do
    recurrence: float | None = None  # if it was measured

    @classmethod
    def assumed(cls, device: str, tflops: float | None = None) -> "Rates":
        """Without a measurement: a GPU on PCIe, or one core of a CPU. `tflops` is for large matmuls."""
        if device == "cuda":  # a slice needs about a thousand tokens to fill the card
            peak, half, exponents = (tflops or TFLOPS) * 1e12 / 2, 192, range(8, 15)
            stream = 2 * peak / FLOPS_PER_BYTE
            bus, network = LinkSpeed(BUS_GBS * 1e9, 1e-5), LinkSpeed(NETWORK_GBS * 1e9, 3e-5)
        else:
            peak, half, exponents, stream = (tflops or 0.05) * 1e12 / 2, 16, range(4, 11), 1e10
            bus = network = LinkSpeed(1e9, 1e-4)
        tokens = tuple(2**exponent for exponent in exponents)
        return cls(
            tokens,
            tuple(peak * n / (n + half) for n in tokens),  # half of the peak on `half` tokens
            attention=ATTENTION_RATE * peak,
            stream=stream,
            update=stream / UPDATE_BYTES,
            host=2e-4,
            runs_ahead=device == "cuda",
            bus=bus,
            network=network,
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Rates":
        """The inverse of `asdict`."""
        values: dict[str, Any] = {key: LinkSpeed(**stored[key]) for key in ("bus", "network")}
        values |= {key: tuple(value) for key, value in stored.items() if isinstance(value, list)}
        return cls(**stored | values)

    def with_links(self, bus_gbs: float | None, network_gbs: float | None) -> "Rates":
        """With those rates that are given."""
        given = {"bus": bus_gbs, "network": network_gbs}
        links: dict[str, Any] = {
            name: replace(getattr(self, name), rate=gbs * 1e9) for name, gbs in given.items() if gbs
        }
        return replace(self, **links)

    def for_rows(self, rows: Rows) -> "Rates":
        """With what the data says about the cost of the head and of attention."""
        seq_len, sample = rows.seq_len, range(0, len(rows), math.ceil(len(rows) / SAMPLED_ROWS))
        squares = [int(rows.batch([index], 1).offsets.diff().square().sum()) for index in sample]
        # A window of w leaves 1 - (1 - w / seq_len)^2 of a row's pairs.
        share = 1 - math.sqrt(1 - sum(squares) / len(squares) / seq_len**2)
        window = math.ceil(share * seq_len) if share < NEARLY_WHOLE else None
        return replace(self, targets=rows.targets / (len(rows) * seq_len), window=window)

    def narrower(self, window: float) -> float:
        """How far back a token attends, as far as that decides its cost: by its layer, or by the data."""
        return min(window, self.window or math.inf)

    @property
    def in_recurrence(self) -> float:
        return self.recurrence or RECURRENCE_RATE * max(self.matmul)

    def matmul_on(self, tokens: int, tp: int = 1) -> float:
        """With one of `tp` ranks' share of the weight. Below the smallest size, a matmul gets no shorter."""
        rate = np.interp(np.log(tokens), np.log(self.tokens), self.matmul)
        share = np.interp(np.log(tp), np.log(self.shards), self.narrowed)
        return float(rate * share) * min(tokens / self.tokens[0], 1)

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
