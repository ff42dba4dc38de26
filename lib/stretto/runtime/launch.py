"""Joining the ranks that a launcher started, each on its own device."""

import gc
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from stretto.errors import StrettoError
from stretto.runtime import heap
from stretto.runtime.cuda import count_gpus, start_gpu
from stretto.runtime.faults import abort

# Nodes start at different times, so meeting may take longer than a collective is allowed to.
MEETING_TIME = timedelta(minutes=30)


def choose_device(name: str) -> torch.device:
    """Select this rank's device for `device=name`."""
    cards = 0 if name == "cpu" else count_gpus()
    if name != "cuda" and not cards:
        return torch.device("cpu")
    if not cards:
        raise StrettoError("device=cuda, but PyTorch sees no GPU. Check the driver, or set device=cpu.")
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = max(local_rank + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if local_ranks > cards:
        raise StrettoError(
            f"This node runs {local_ranks} ranks but has {cards} GPU(s), and each rank needs its own. "
            f"Start at most {cards} with --nproc-per-node, or set device=cpu."
        )
    return start_gpu(local_rank)


@contextmanager
def joined(device_name: str, seconds: float) -> Iterator[None]:
    """Be in the launcher's world. One process, or a world that the caller has set up, is left as it is."""
    device, timeout = choose_device(device_name), timedelta(seconds=seconds)
    if device.type == "cpu":
        heap.keep_freed_memory(True)
    if dist.is_initialized() or "WORLD_SIZE" not in os.environ:
        yield
        return
    store, rank, world = next(dist.rendezvous("env://", timeout=MEETING_TIME))
    store = dist.PrefixStore(_name_attempt(store, rank, world), store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)
    with _heartbeat(timeout):
        yield
    # Not after an error: that would wait for collectives which the other ranks may never finish.
    dist.destroy_process_group()


def in_turn[T](jobs: Iterable[T]) -> Iterator[T]:
    """Yield the jobs of a sweep, each into a process that is rid of the one before."""
    for index, job in enumerate(jobs):
        if index > 0:
            _clear_previous_job()
        yield job


def _clear_previous_job() -> None:
    # The compiler keeps a variant for each shape, and runs eagerly once it has too many. It is slow to
    # import, so a sweep that compiles nothing leaves it unloaded.
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    # Models and engines lie in reference cycles, and they keep their groups' threads and sockets alive.
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()  # the peak is reported, and decides whether graphs have room
    heap.trim()


def _name_attempt(store: dist.Store, rank: int, world: int) -> str:
    """Agree on a name that no earlier attempt had.

    torchrun keeps its store over restarts, with the addresses of dead ranks in it, and its restart count
    differs between nodes. So each rank draws a new ticket, and rank 0 answers every ticket with the name.
    """
    if rank > 0:
        name = store.get(f"stretto/answer/{store.add('stretto/tickets', 1)}").decode()
        store.add(f"{name}/joined", 1)
        return name
    name, answered, end = uuid.uuid4().hex, 0, time.monotonic() + MEETING_TIME.total_seconds()
    while (present := 1 + store.add(f"{name}/joined", 0)) < world:
        if time.monotonic() > end:
            raise StrettoError(f"Only {present} of {world} ranks started. Check the other nodes' logs.")
        while answered < store.add("stretto/tickets", 0):
            answered += 1
            store.set(f"stretto/answer/{answered}", name)
        time.sleep(0.01)
    return name


@contextmanager
def _heartbeat(timeout: timedelta) -> Iterator[None]:
    """End this process when another rank is gone.

    NCCL does not notice a dead peer, and a launcher knows only of its own node. Gloo's sockets do notice,
    so a thread uses them once a second until every rank has finished.
    """
    group, finished = dist.new_group(backend="gloo", timeout=timeout), threading.Event()
    assert isinstance(group, dist.ProcessGroup)

    def beat() -> None:
        working = torch.ones(1)
        try:
            while working:
                working.fill_(not finished.wait(1))
                dist.all_reduce(working, group=group)
        except RuntimeError as error:
            abort(error)

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    yield
    finished.set()
    thread.join()
