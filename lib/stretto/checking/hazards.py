"""Conditions under which a fault that usually hides must show: poisoned memory, and late streams."""

import ctypes
import gc
import math
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stretto.comm.links import Link, Middle, Wait
from stretto.comm.pipe import Pipe
from stretto.runtime.private import keep_gpu_busy

_M_PERTURB = -6  # from malloc.h
_CYCLES = 2e9  # about those of a GPU in one second
LATE_INPUT, LATE_EXCHANGE = 0.004, 0.02  # seconds


@contextmanager
def poisoned_memory(device: torch.device) -> Iterator[None]:
    """New tensors start as bytes of 255, a NaN in every floating type, so that unwritten output shows.

    torch's own `fill_uninitialized_memory` comes only with deterministic algorithms, which are other kernels.
    """
    if device.type == "cuda":
        poison_gpu(device)
    if device.type == "cuda" or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_PERTURB, 0x100)  # malloc writes the complement of the lowest byte
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)


def poison_gpu(device: torch.device) -> None:
    """Leave the allocator's cache full of poison. Tensors of up to 1 MiB have a pool of their own."""
    gc.collect()
    torch.cuda.empty_cache()
    sizes = [min(torch.cuda.mem_get_info(device)[0] // 4, 2**31), *[2**20] * 64]
    blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes]
    del blocks
    torch.cuda.reset_peak_memory_stats(device)  # the peak decides whether graphs have room


def hold_up(device: torch.device, seconds: float) -> None:
    """Delay what follows on the current stream. On a CPU, threads are the streams."""
    if device.type == "cuda":
        keep_gpu_busy(int(seconds * _CYCLES))
    else:
        time.sleep(seconds)


@contextmanager
def late_exchanges() -> Iterator[None]:
    """Each exchange gets its input late, and is later still with its result, so each missing wait shows."""
    start = Link.start

    def start_late(link: Link, x: Tensor, middle: Middle, *rest: Any) -> Wait:
        def late_middle(total: Tensor) -> tuple[Tensor, Any]:
            hold_up(x.device, LATE_EXCHANGE * (1 + link.group.rank % 2))
            return middle(total)

        return start(link, _late_copy(x), late_middle, *rest)

    Link.start = start_late  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        Link.start = start  # type: ignore[method-assign]


@contextmanager
def late_messages() -> Iterator[None]:
    """Each message of a pipeline leaves late, so that a receiver that does not wait reads none of it."""
    send = Pipe.send
    Pipe.send = lambda pipe, x, rank: send(pipe, _late_copy(x), rank)  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        Pipe.send = send  # type: ignore[method-assign]


def _late_copy(x: Tensor) -> Tensor:
    late = torch.full_like(x, math.nan)
    hold_up(x.device, LATE_INPUT)
    return late.copy_(x)
