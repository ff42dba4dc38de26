"""The hardware that a job is planned for: the machine at hand, or a cluster that is only described."""

from dataclasses import dataclass, replace

import torch

from stretto.runtime.meter import device_memory
from stretto.runtime.toolchain import missing_tool

GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    device: str  # "cpu" or "cuda"
    ranks: int
    memory: float  # bytes for each rank
    capability: tuple[int, int] | None = None  # the compute capability of a GPU
    missing_tool: str | None = None  # what its machine lacks to build kernels

    @classmethod
    def of(cls, device: torch.device, ranks: int) -> "Hardware":
        """`ranks` devices like this one."""
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        return cls(device.type, ranks, device_memory(device), capability, missing_tool(device.type))

    @classmethod
    def weakest(cls, ranks: list["Hardware"]) -> "Hardware":
        """What all of these ranks can do."""
        capability = min((rank.capability for rank in ranks if rank.capability), default=None)
        memory = min(rank.memory for rank in ranks)
        tool = next((rank.missing_tool for rank in ranks if rank.missing_tool), None)
        return replace(ranks[0], memory=memory, capability=capability, missing_tool=tool)

    @classmethod
    def described(cls, ranks: int, gpu_gib: float) -> "Hardware":
        """GPUs of which only the memory is known. They are taken to be Hopper cards, which refuse nothing."""
        return cls("cuda", ranks, gpu_gib * GIB, (9, 0))
