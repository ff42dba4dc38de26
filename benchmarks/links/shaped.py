"""A real slow link on CPUs, as a rank that `namespaces.run_ranks` started sees it."""

from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.links import namespaces
from benchmarks.links.link import Link


class ShapedLink(Link):
    description = "shaped link between two CPU cores"
    device = torch.device("cpu")

    def __init__(self) -> None:
        dist.init_process_group("gloo")

    def set_rate(self, rate: float | None) -> None:
        self.settle()  # a new queue drops what the old one held
        namespaces.shape(rate)
        self.settle()

    def sent(self) -> int:
        """Headers and acknowledgements included."""
        return int(Path("/sys/class/net", namespaces.INTERFACE, "statistics/tx_bytes").read_text())
