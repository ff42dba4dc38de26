"""The process in which checks run, one for each rank. It takes orders until it is killed."""

import faulthandler
import gc
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import torch.distributed as dist

from stretto.checking import machine
from stretto.checking.bench import Bench, Finding
from stretto.checking.job import Job
from stretto.comm.mesh import Mesh, build_mesh
from stretto.planning.hardware import Hardware
from stretto.runtime.launch import choose_device


@dataclass
class Worker:
    """An order is a function of this. Its result is the reply."""

    mesh: Mesh | None = None
    kept: dict[Any, Any] = field(default_factory=dict)
    timeout: timedelta | None = None
    meshes: dict[tuple[int, int], Mesh] = field(default_factory=dict)  # with another `tp` or `pp`

    def join(
        self, device_name: str, tp: int, pp: int, seconds: float, place: tuple[str, int, int, int] | None
    ) -> tuple[Hardware, dict[str, str]]:
        """Form a world with the other ranks' workers. `place` is its host, port, this rank and its size."""
        device, timeout = choose_device(device_name), timedelta(seconds=seconds)
        if place:
            host, port, rank, world = place
            store = dist.TCPStore(host, port, timeout=timeout)
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)
        self.mesh, self.timeout = build_mesh(device_name, tp, seconds, pp), timeout
        return Hardware.of(device, self.mesh.world), machine.devices(device)

    def check(self, run: Callable[[Bench], Iterable[Finding]], job: Job, seed: int) -> list[Finding]:
        parallel = job.config.parallel
        return Bench(job, self._mesh_with(parallel.least_tp, parallel.least_pp), seed, self.kept).run(run)

    def _mesh_with(self, tp: int, pp: int) -> Mesh:
        """The layout is chosen after the workers join. With the pipeline off, its ranks are replicas."""
        assert self.mesh
        if (tp, pp) != (self.mesh.tp, self.mesh.pp) and (tp, pp) not in self.meshes:
            self.meshes[tp, pp] = Mesh(tp, self.mesh.device, self.timeout, pp)
        return self.meshes.get((tp, pp), self.mesh)


@dataclass
class Raised:
    """The reply to an order that ended in an exception."""

    message: str


def serve() -> None:
    """Answer orders on the connection whose descriptor is the process's argument."""
    faulthandler.enable()
    connection, worker = Connection(int(sys.argv[1])), Worker()
    orders: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        """A thread, so that even a worker that hangs ends with its rank."""
        try:
            while True:
                orders.put(connection.recv_bytes())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    gc.freeze()  # or each collection would walk through all that is imported
    while True:
        try:
            reply = pickle.loads(orders.get())(worker)
        except Exception as error:
            traceback.print_exc()
            reply = Raised(f"{type(error).__name__}: {error}")
        connection.send(reply)
        gc.collect()  # engines lie in reference cycles
