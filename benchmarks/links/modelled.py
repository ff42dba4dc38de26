"""A modelled link: a torch.distributed back end in which one process plays rank 0 of many.

A collective takes the time that a ring needs for its bytes, one collective after another, and the
rank's own data stands in for the others'. So the times mean something and the results do not.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.links.link import Link

BACKEND = "modelled"
# NCCL runs one thread block for each channel. Full-size blocks leave no room for a matmul's.
MULTIPROCESSORS, WARPS = 8, 32


class Transfer(dist.Work):
    def __init__(self, wait: Callable[[], None], deliver: Callable[[], object]) -> None:
        super().__init__()
        # `deliver` holds the tensors, whose memory must not be reused before the wait.
        self._wait, self._deliver = wait, deliver

    def wait(self, timeout: Any = None) -> bool:
        self._wait()
        return True


class Wire:
    """The one queue that all groups share: a side stream on a GPU, a deadline on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self.rate: float | None = None
        self.sent = 0
        self.free_at = 0.0
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.clock = torch.zeros(1, dtype=torch.int64, device=device)

    def send(self, size: int, deliver: Callable[[], object] = lambda: None) -> Transfer:
        """Queue `size` bytes. `deliver` writes the stand-in values, within the transfer's time."""
        self.sent += size
        seconds = size / self.rate if self.rate else 0.0
        with torch.no_grad():
            return Transfer((self._on_gpu if self.stream else self._on_cpu)(seconds, deliver), deliver)

    def _on_cpu(self, seconds: float, deliver: Callable[[], object]) -> Callable[[], None]:
        self.free_at = end = max(self.free_at, time.perf_counter()) + seconds
        deliver()
        return lambda: time.sleep(max(0.0, end - time.perf_counter()))

    def _on_gpu(self, seconds: float, deliver: Callable[[], object]) -> Callable[[], None]:
        """Only kernels and events, so that a CUDA graph can capture it."""
        from benchmarks.links.hold import hold, stamp

        assert self.stream is not None
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            stamp[(1,)](self.clock)
            deliver()
            hold[(MULTIPROCESSORS,)](self.clock, round(seconds * 1e9), num_warps=WARPS)
        done = self.stream.record_event()
        return lambda: torch.cuda.current_stream().wait_event(done)


class ModelledGroup(dist.ProcessGroup):
    def __init__(self, wire: Wire, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.wire, self.label = wire, ""

    def getBackendName(self) -> str:
        return BACKEND

    # The base class keeps its name in a C++ back end, which a Python group lacks.
    def _set_group_name(self, name: str) -> None:
        self.label = name

    def getGroupName(self) -> str:
        return self.label

    def _others(self, x: Tensor) -> int:
        """The bytes of all shards of `x` but one: what one trip round a ring sends."""
        return x.nbytes * (self.size() - 1) // self.size()

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> Transfer:
        return self.wire.send(sum(2 * self._others(x) for x in tensors))

    def reduce_scatter_single(self, out: Tensor, x: Tensor, options: Any = None) -> Transfer:
        return self.wire.send(self._others(x), lambda: out.copy_(x.view(-1, *out.shape)[self.rank()]))

    def all_gather_single(self, out: Tensor, x: Tensor, options: Any = None) -> Transfer:
        # `x` may be a part of `out`, which copy_ refuses.
        return self.wire.send(self._others(out), lambda: out.view(-1, *x.shape).copy_(x.clone()))

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_sizes: list[int], sizes: list[int], _: Any
    ) -> Transfer:
        kept = sizes[self.rank()] if sizes else len(x) // self.size()
        return self.wire.send(x[kept:].nbytes, lambda: out.copy_(x))

    def reduce_scatter_single_coalesced(self, outs: list[Tensor], xs: list[Tensor], _: Any) -> Transfer:
        (out,), (x,) = outs, xs
        return self.reduce_scatter_single(out, x)

    def all_gather_single_coalesced(self, outs: list[Tensor], xs: list[Tensor], _: Any) -> Transfer:
        (out,), (x,) = outs, xs
        return self.all_gather_single(out, x)

    def broadcast(self, tensors: list[Tensor], options: Any = None) -> Transfer:
        return self.wire.send(sum(x.nbytes for x in tensors))

    def barrier(self, opts: Any = None) -> Transfer:
        return self.wire.send(0)

    # The names that torch 2.11 calls.
    _reduce_scatter_base = reduce_scatter_single
    _allgather_base = all_gather_single
    alltoall_base = all_to_all_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    allgather_into_tensor_coalesced = all_gather_single_coalesced


def register(wire: Wire) -> str:
    """Return the name of a back end whose groups send over `wire`."""
    dist.Backend.register_backend(
        BACKEND, lambda store, rank, size, timeout: ModelledGroup(wire, rank, size), devices=["cpu", "cuda"]
    )
    return BACKEND


class ModelledLink(Link):
    delivers = False

    def __init__(self, world: int, device: torch.device) -> None:
        self.device, self.wire = device, Wire(device)
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        self.description = f"modelled link on one {where}"
        dist.init_process_group(register(self.wire), store=dist.HashStore(), rank=0, world_size=world)

    def group(self, size: int) -> dist.ProcessGroup:
        return dist.new_group(list(range(size)))

    def set_rate(self, rate: float | None) -> None:
        self.wire.rate = rate

    def measure_rate(self, group: dist.ProcessGroup, size: int) -> float:
        assert self.wire.rate
        return self.wire.rate

    def sent(self) -> int:
        return self.wire.sent
