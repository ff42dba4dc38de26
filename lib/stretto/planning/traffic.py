"""How long messages take among the ranks of a layout, over the links within and between nodes."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stretto.ops import int8
from stretto.planning.hardware import Hardware
from stretto.planning.rates import Rates

if TYPE_CHECKING:
    from stretto.planning.plan import Plan


class Route(NamedTuple):
    """The cost of one kind of transfer, while all ranks make theirs."""

    latency: float  # seconds
    per_byte: float  # seconds
    busy: float  # seconds for each byte that the rank's own processor spends on it
    is_far: bool = False  # whether it leaves a node

    def seconds[Size: (float, np.ndarray)](self, size: Size, count: float = 1) -> Size:
        """For `count` transfers, which have `size` bytes in all."""
        return count * self.latency + size * self.per_byte


def collective(hardware: Hardware, rates: Rates, ranks: int, stride: int, ring: bool = False) -> Route:
    """A reduce-scatter or an all-gather among `ranks` that lie `stride` apart, by the whole buffer's bytes.

    NCCL passes the parts round a ring, which enters a node once. Over Gloo Stretto sends each to its owner.
    """
    if ranks == 1:
        return Route(0.0, 0.0, 0.0)
    bus, network, per_node = rates.bus, rates.network, hardware.per_node
    sent, hops = 1 - 1 / ranks, ranks - 1
    if hardware.ranks <= per_node or per_node % (ranks * stride) == 0:
        return Route(hops * bus.latency, sent / bus.rate, sent * bus.busy)
    together = min(max(per_node // stride, 1), ranks - 1)  # of a group's ranks, on one node
    leaving = sent / together if ring or hardware.device == "cuda" else 1 - together / ranks
    within = sent / bus.rate if together > 1 else 0.0
    latency = hops * (network.latency + (together - 1) * bus.latency) / together
    return Route(latency, max(within, per_node * leaving / network.rate), sent * bus.busy, True)


def half_exchange(plan: "Plan", rates: Rates) -> Route:
    """Either collective of an exchange, by the bytes of the residual stream on the exact wire."""
    route, values = collective(plan.hardware, rates, plan.tp, 1), 8 * int8.BLOCK
    share = int8.encoded_size(values) / (values * plan.dtype.itemsize) if plan.wire == "int8" else 1
    return route._replace(per_byte=share * route.per_byte, busy=share * route.busy)


def between_stages(plan: "Plan", rates: Rates) -> tuple[Route, Route]:
    """A message to the next rank of a pipeline, on the same node and on another."""
    bus, network = rates.bus, rates.network
    senders = min(plan.tp * plan.replicas, plan.hardware.per_node)  # that share a node's link
    near = Route(bus.latency, 1 / bus.rate, bus.busy)
    return near, Route(network.latency, senders / network.rate, bus.busy, True)


def nodes_of_stages(plan: "Plan") -> list[int]:
    """The node of each rank of a pipeline. The last is taken, which leaves a node no later than any other."""
    stride = plan.tp * plan.replicas
    return [((rank + 1) * stride - 1) // plan.hardware.per_node for rank in range(plan.pp)]
