"""The keys that describe the hardware for a dry run."""

from dataclasses import dataclass

from stretto.runtime.options import check_numbers, option

# What a dry run assumes: an ordinary server with PCIe cards, on 100 Gbit/s Ethernet.
GPUS_PER_NODE, TFLOPS, BUS_GBS, NETWORK_GBS = 8, 150.0, 15.0, 12.5


@dataclass
class ClusterConfig:
    ranks: int | None = option(
        None, "the world size that a dry run plans for; null is this job's, or pp x tp", least=1, most=2**20
    )
    gpus_per_node: int | None = option(
        None, f"ranks that share a node; null is this job's, or up to {GPUS_PER_NODE}", least=1, most=2**20
    )
    gpu_gib: float | None = option(
        None, "the memory of each GPU; null plans for this machine's device, and times it", least=1
    )
    tflops: float | None = option(
        None,
        f"what one GPU sustains in large bf16 matmuls, such as 650 on an H100; null is {TFLOPS:g}",
        least=1e-3,
        most=1e6,
    )
    bus_gbs: float | None = option(
        None,
        f"GB/s each way between a GPU and its node's others, such as 370 on NVLink; null is {BUS_GBS:g}",
        least=1e-3,
        most=1e6,
    )
    network_gbs: float | None = option(
        None,
        f"GB/s each way between a whole node and the others; null is {NETWORK_GBS:g}, or 100 Gbit/s",
        least=1e-3,
        most=1e6,
    )

    def __post_init__(self) -> None:
        check_numbers(self, "cluster.")


def usual_node(ranks: int) -> int:
    """How many ranks a node holds, if they fill the fewest equal ones. One node may have room to spare."""
    size = max(count for count in range(1, GPUS_PER_NODE + 1) if ranks % count == 0)
    return size if size < ranks else GPUS_PER_NODE // size * size
