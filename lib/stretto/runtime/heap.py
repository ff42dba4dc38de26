"""How a process treats memory that it no longer uses: Python's garbage, and the gaps in glibc's heap."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

GAPS = 3  # bytes that a heap may lose for each byte of tensors that come and go; half of that was seen
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory(keeps: bool) -> None:
    """Whether a CPU's tensors lie in the heap, or each has pages of its own that go back to the system.

    The heap is faster, because a pass need not fault its activations in again. But it grows far beyond the
    live tensors: small blocks settle between them, and an aligned block does not fit its own kind's gap.
    """
    if _HAS_GLIBC:
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**30 if keeps else 2**22)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**25 if keeps else 2**17)


def suit_heap_to(peak: float, passing: float, room: float) -> None:
    """For a job whose tensors take `peak` bytes, of which `passing` come and go in each step."""
    keep_freed_memory(peak + GAPS * passing <= room)


def trim() -> None:
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def without_collections() -> Iterator[None]:
    """For work that makes many small objects and few cycles."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def with_short_collections(steps: Iterator[int]) -> Iterator[int]:
    """From the second step on, collections leave out all that exists by then, which is mostly imported code.

    A full collection takes tenths of a second. In a pipeline all ranks wait for it, and each has its own.
    """
    try:
        for index, step in enumerate(steps):
            if index == 0:
                gc.collect()
                gc.freeze()
            yield step
    finally:
        gc.unfreeze()
