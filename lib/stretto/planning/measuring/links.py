"""Times the links, with the collectives that replicas use, on all ranks at once as in a step."""

import time
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from stretto.comm.buckets import announce_all_gather, announce_reduce_scatter
from stretto.comm.mesh import World, host_max
from stretto.config import TrainConfig
from stretto.models.config import GPTConfig
from stretto.planning.hardware import Hardware
from stretto.planning.rates import LinkSpeed

SMALLEST, LARGEST = 2**15, {"cpu": 2**25, "cuda": 2**28}  # bytes in a collective
ENOUGH = 0.1  # seconds; a size that takes so long is the last
ROUNDS = 3  # of a size that counts
SMALL_ROUNDS = 4  # of the smallest collective, within one timing


class Links(NamedTuple):
    bus: LinkSpeed
    network: LinkSpeed


class _Timing(NamedTuple):
    sent: float  # bytes, by each rank
    seconds: float
    busy: float  # seconds of a rank's processor


def measure_links(config: TrainConfig, shape: GPTConfig, hardware: Hardware, world: World) -> Links | None:
    """None for one rank. Every rank calls it, and all get the same links.

    NCCL takes seconds to set a communicator up, and longer with more ranks. So each rank uses at most two,
    and neither grows with the world. `world` destroys them.
    """
    if hardware.ranks == 1:
        return None
    # No step sends more at once than the weights. The buffer must also leave room on a small device.
    inner = sum(layer.feed_forward.size for layer in shape.all_layers())
    weights = 4 * shape.hidden_size * (shape.vocab_size + 4 * inner)
    most = min(LARGEST[hardware.device], weights, hardware.memory / 16)
    timeout = timedelta(seconds=config.parallel.timeout)

    def among(groups: list[list[int]]) -> LinkSpeed:
        return _Timer(world, world.new_group(groups, timeout), min(map(len, groups))).link(most)

    nodes = torch.arange(hardware.ranks, device="cpu").view(hardware.nodes, -1).tolist()
    bus = among(nodes) if hardware.per_node > 1 else None
    if len(nodes) == 1:
        assert bus
        return Links(bus, bus)
    each = among(across(nodes))
    network = LinkSpeed(each.rate * hardware.per_node, each.latency, each.busy)
    return Links(bus or network, network)


def across(nodes: list[list[int]]) -> list[list[int]]:
    """Pairs of ranks whose nodes are half the cluster apart, where a network is at its thinnest.

    Of an odd number of nodes, the last joins a pair.
    """
    half = len(nodes) // 2
    together = [nodes[first::half] for first in range(half)]
    return [list(ranks) for members in together for ranks in zip(*members, strict=True)]


class _Timer:
    def __init__(self, world: World, group: ProcessGroup, size: int) -> None:
        """`size` is that of the smallest among the groups that are timed together."""
        self.world, self.group, self.size = world, group, size

    def link(self, most: float) -> LinkSpeed:
        """Sizes grow until one takes long enough. All ranks see the same times, and so stop together."""
        self._time(0)  # NCCL connects the ranks
        small = min(self._time(0, SMALL_ROUNDS).seconds for _ in range(2))
        size = SMALLEST
        while True:
            last, is_largest = self._time(size), 4 * size > most
            if is_largest or last.seconds > ENOUGH:  # one timing may be long by chance
                last = min([last, *(self._time(size) for _ in range(ROUNDS - 1))])
            if is_largest or last.seconds > ENOUGH:
                break
            size *= 4
        # Latency is modelled apart. Noise must not let it explain more than half of the time.
        seconds = max(last.seconds - small, last.seconds / 2)
        # Each of the two collectives is a message from every other rank.
        return LinkSpeed(
            last.sent / seconds, small / (2 * (self.size - 1)), min(last.busy, seconds) / last.sent
        )

    def _time(self, size: int, repeats: int = 1) -> _Timing:
        """A reduce-scatter and an all-gather of about `size` bytes, on the slowest rank."""
        world, group, ranks = self.world, self.group, self.group.size()
        synchronize = torch.get_device_module(world.device).synchronize
        flat = torch.zeros(ranks * max(size // 4 // ranks, 1), dtype=torch.float32, device=world.device)
        synchronize()
        dist.barrier(world.control)
        start, processor = time.perf_counter(), time.process_time()
        for _ in range(repeats):
            for announce in (announce_reduce_scatter, announce_all_gather):
                announce(flat, group)()()
        synchronize()
        seconds = time.perf_counter() - start
        busy = time.process_time() - processor if flat.is_cpu else 0.0  # a GPU's host only spins
        # A larger group sends more of its buffer. Its time is scaled to the smallest group's bytes.
        scale = (1 - 1 / self.size) / (1 - 1 / ranks) / repeats
        return _Timing(2 * size * (1 - 1 / self.size), *host_max(world, seconds * scale, busy * scale))
