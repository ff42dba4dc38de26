"""The machine's own link, under torchrun: NCCL between GPUs, or Gloo where there are none."""

import os

import torch
import torch.distributed as dist

from benchmarks.links import modelled
from benchmarks.links.link import Link


class RealLink(Link):
    def __init__(self) -> None:
        if torch.cuda.is_available():
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
            dist.init_process_group("nccl")
            self.description = f"real link between {torch.cuda.get_device_name()} GPUs"
        else:
            self.device = torch.device("cpu")
            dist.init_process_group("gloo")
            self.description = "real link between CPUs"
        self.free = dist.new_group(backend=modelled.register(modelled.Wire(self.device)))

    def set_rate(self, rate: float | None) -> None:
        assert rate is None, "a real link has one speed"

    def sent(self) -> None:
        return None

    def free_group(self, size: int) -> dist.ProcessGroup:
        """A real link cannot be switched off, so compute is timed on a modelled one that takes no time."""
        return self.free
