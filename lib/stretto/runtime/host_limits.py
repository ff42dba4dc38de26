"""How much of the host's memory a rank may use: less than all, under a container's or a process's cap."""

import contextlib
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

PROCESS = 2**29  # bytes that Python and its libraries take in each rank, besides tensors
# A process's cap also counts what is mapped and never used: for each thread a stack, and an arena of glibc's.
THREADS = 30  # that a job has yet to start, beside those that compute
STACK, ARENA = 2**23, 2**26
CONTROL_GROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def node_memory() -> int:
    """In bytes, for all ranks of this node. Docker, Kubernetes and Slurm cap it with control groups."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_group_caps()])


def room_for_tensors() -> int:
    """In bytes, for this rank."""
    share = node_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(min([share - PROCESS, *_room_under_process_caps()]), 2**20)


def _group_caps() -> Iterator[int]:
    """Of this process's group and of those above it, in either version of the kernel's interface."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or the word "max"
                yield int((CONTROL_GROUPS / controllers / folder / name).read_text())


def _room_under_process_caps() -> Iterator[int]:
    """Those of `ulimit -d` and `ulimit -v`. They count what is mapped, whether or not it is used."""
    threads = THREADS + 2 * torch.get_num_threads()
    caps = (resource.RLIMIT_DATA, "VmData", STACK), (resource.RLIMIT_AS, "VmSize", STACK + ARENA)
    for kind, field, for_thread in caps:
        cap, _ = resource.getrlimit(kind)
        if cap != resource.RLIM_INFINITY:
            mapped = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
            assert mapped
            yield cap - 1024 * int(mapped[1]) - threads * for_thread
