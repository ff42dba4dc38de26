"""The hardware that a job is planned for: the machine at hand, or a cluster that is only described."""

from dataclasses import dataclass, replace

import torch

from stretto.ops.attention_cuda import flash_can_train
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
    flash: bool = True  # False if torch has no flash attention for this GPU, whatever the heads
    nvidia: bool = True
    others: frozenset[tuple[int, int]] = frozenset()  # higher capabilities, where the ranks' cards differ

    @classmethod
    def of(cls, device: torch.device, ranks: int) -> "Hardware":
        """`ranks` devices like this one."""
        plain = cls(device.type, ranks, device_memory(device), missing_tool=missing_tool(device.type))
        if device.type != "cuda":
            return plain
        return replace(
            plain,
            capability=torch.cuda.get_device_capability(device),
            flash=flash_can_train(device, torch.bfloat16, 64, False),
            nvidia=torch.version.hip is None,
        )

    @classmethod
    def weakest(cls, ranks: list["Hardware"]) -> "Hardware":
        """What all of these ranks can do."""
        capabilities = {rank.capability for rank in ranks if rank.capability}
        return replace(
            ranks[0],
            memory=min(rank.memory for rank in ranks),
            capability=min(capabilities, default=None),
            missing_tool=next((rank.missing_tool for rank in ranks if rank.missing_tool), None),
            flash=all(rank.flash for rank in ranks),
            others=frozenset(sorted(capabilities)[1:]),
        )

    @classmethod
    def described(cls, ranks: int, gpu_gib: float) -> "Hardware":
        """GPUs of which only the memory is known. They are taken to be Hopper cards, which refuse nothing."""
        return cls("cuda", ranks, gpu_gib * GIB, (9, 0))
