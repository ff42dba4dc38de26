"""Measures the hardware before a layout is chosen, on the job's own shapes, in a few seconds."""

from dataclasses import replace
from typing import Any

import numpy as np

from stretto.comm.mesh import World, gather
from stretto.config import TrainConfig
from stretto.models.config import GPTConfig
from stretto.planning.hardware import Hardware
from stretto.planning.measuring.device import measure_device
from stretto.planning.measuring.links import measure_links
from stretto.planning.rates import Rates

__all__ = ["measure_device", "measure_rates"]


def measure_rates(config: TrainConfig, shape: GPTConfig, hardware: Hardware, world: World) -> Rates:
    """Every rank calls it, and all get the same rates."""
    # The links come first, so that NCCL's buffers are there before torch's allocator has cached anything.
    links = measure_links(config, shape, hardware, world)
    rates = _of_all(gather(measure_device(config, shape, hardware, world.device), world.control), hardware)
    return replace(rates, bus=links.bus, network=links.network) if links else rates


def _of_all(ranks: list[Rates], hardware: Hardware) -> Rates:
    """The slowest GPU sets the pace. But hosts are disturbed often, and that says nothing about the job."""
    # A rank whose matmul failed has assumed rates, for other sizes.
    ranks = [rank for rank in ranks if (rank.tokens, rank.shards) == (ranks[0].tokens, ranks[0].shards)]
    combine: Any = np.min if hardware.device == "cuda" else np.median

    def of(field: str, combine: Any = combine) -> Any:
        return combine([getattr(rank, field) for rank in ranks], 0).tolist()

    return replace(
        ranks[0],
        matmul=tuple(of("matmul")),
        narrowed=tuple(of("narrowed", np.median)),
        attention=of("attention"),
        stream=of("stream"),
        update=of("update"),
        host=of("host", np.median),
        recurrence=ranks[0].recurrence and of("recurrence"),
    )
