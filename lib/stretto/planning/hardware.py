"""The hardware that a job is planned for: the machine at hand, or a cluster that is only described."""

from dataclasses import dataclass, replace

import torch

from stretto.runtime.meter import device_memory

GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    device: str  # "cpu" or "cuda"
    ranks: int
    memory: float  # bytes for each rank
    capability: tuple[int, int] | None = None  # the compute capability of a GPU

    @classmethod
    def of(cls, device: torch.device, ranks: int) -> "Hardware":
        """`ranks` devices like this one."""
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        return cls(device.type, ranks, device_memory(device), capability)

    @classmethod
    def weakest(cls, ranks: list["Hardware"]) -> "Hardware":
        """What all of these ranks can do."""
        capability = min((rank.capability for rank in ranks if rank.capability), default=None)
        return replace(ranks[0], memory=min(rank.memory for rank in ranks), capability=capability)

    @classmethod
    def described(cls, ranks: int, gpu_gib: float) -> "Hardware":
        """GPUs of which only the memory is known. They are taken to be Ampere or later."""
        return cls("cuda", ranks, gpu_gib * GIB, (8, 0))
