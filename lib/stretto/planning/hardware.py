"""The hardware that a job is planned for: the machine at hand, or a cluster that is only described."""

import itertools
import math
import os
import socket
from dataclasses import dataclass, replace

import torch

from stretto.comm.mesh import World, gather
from stretto.config.cluster import usual_node
from stretto.ops.attention_cuda import flash_can_train
from stretto.runtime.host_limits import node_memory
from stretto.runtime.meter import device_memory
from stretto.runtime.toolchain import missing_tool

GIB = 2**30
USABLE = 0.9  # of a device's memory; the rest goes to the driver, NCCL and fragmentation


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
    node_size: int | None = None  # neighbouring ranks that share a node; None is all
    host_memory: float | None = None  # bytes of a node, if they are known

    @property
    def usable(self) -> float:
        """The bytes that a rank's tensors may take."""
        return USABLE * self.memory

    @property
    def per_node(self) -> int:
        return min(self.node_size or self.ranks, self.ranks)

    @property
    def nodes(self) -> int:
        return math.ceil(self.ranks / self.per_node)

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
            host_memory=node_memory(),
        )

    @classmethod
    def survey(cls, world: World) -> "Hardware":
        """Of the job's own ranks. Every rank calls it, and all get the same.

        Nodes of different sizes count as equal parts of which none spans two.
        """
        own = (
            cls.of(world.device, world.world),
            socket.gethostname(),
            int(os.environ.get("LOCAL_WORLD_SIZE", 0)),
        )
        devices, hosts, launched = zip(*gather(own, world.control), strict=True)
        neighbours = (len(list(ranks)) for _, ranks in itertools.groupby(hosts))
        # Containers of one node can have different names, so the launcher's word comes first.
        sizes = launched if all(launched) else neighbours
        return replace(cls.weakest(list(devices)), node_size=math.gcd(world.world, *sizes))

    @classmethod
    def weakest(cls, ranks: list["Hardware"]) -> "Hardware":
        """What all of these ranks can do."""
        capabilities = {rank.capability for rank in ranks if rank.capability}
        return replace(
            ranks[0],
            memory=min(rank.memory for rank in ranks),
            capability=min(capabilities, default=None),
            missing_tool=next((rank.missing_tool for rank in ranks if rank.missing_tool), None),
            host_memory=min((rank.host_memory for rank in ranks if rank.host_memory), default=None),
            flash=all(rank.flash for rank in ranks),
            others=frozenset(sorted(capabilities)[1:]),
        )

    @classmethod
    def described(cls, ranks: int, gpu_gib: float, per_node: int | None = None) -> "Hardware":
        """GPUs of which only the memory is known. They are taken to be Hopper cards, which refuse nothing."""
        return cls("cuda", ranks, gpu_gib * GIB, (9, 0), node_size=per_node or usual_node(ranks))
