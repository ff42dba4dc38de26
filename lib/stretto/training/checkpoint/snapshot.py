"""Copies of a rank's state in host memory, which a thread can write while training goes on."""

import dataclasses
import itertools
import mmap
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from stretto.models.pipeline.parts import ranks_of_modules
from stretto.training.checkpoint.boxes import Box, buffer_boxes, view_boxes
from stretto.training.engines import Engine
from stretto.training.engines.pipeline import PipelineEngine

ALIGNMENT = 64  # bytes


class Snapshot:
    """Host memory for the trained state that this rank writes. It is set up once, so a save only copies."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.live = _written_boxes(engine, trained=True)
        self.memory, self.host = host_copies([box.values for box in self.live])
        self.boxes = [dataclasses.replace(box, values=x) for box, x in zip(self.live, self.host, strict=True)]
        if any(box.values.is_cuda for box in self.live):
            pin(self.memory, owner=self)

    def take(self) -> list[Box]:
        mesh = self.engine.mesh
        for box, host in zip(self.live, self.host, strict=True):
            host.copy_(box.values, non_blocking=True)
        buffers = [_on_host(box) for box in _written_buffers(self.engine)]
        if mesh.device.type == "cuda":
            torch.cuda.current_stream(mesh.device).synchronize()
        return self.boxes + buffers


def host_copies(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """One block of host memory, and a place in it for each tensor.

    Each place is a storage of its own, because torch clones a view before it writes it.
    """
    sizes = [tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors]
    block = mmap.mmap(-1, max(sum(sizes), 1), mmap.MAP_PRIVATE)
    places = [
        torch.frombuffer(block, dtype=tensor.dtype, count=tensor.numel(), offset=offset).view(tensor.shape)
        for tensor, offset in zip(tensors, itertools.accumulate(sizes, initial=0), strict=False)
    ]
    # Zeros, because the first touch of a page costs more than the copy.
    return torch.frombuffer(block, dtype=torch.uint8).zero_(), places


def pin(memory: Tensor, owner: object) -> None:
    """Page-lock `memory` while `owner` lives. `pin_memory=True` would round it up to a power of two.

    If the system refuses, as WSL does beyond a limit, copies to it are only slower.
    """
    runtime, device = torch.cuda.cudart(), torch.cuda.current_device()
    # CUDA keeps each thread's last error, and torch would raise a refusal at that thread's next kernel.
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as thread:
        status = thread.submit(runtime.cudaHostRegister, memory.data_ptr(), memory.nbytes, 0).result()
    if status == runtime.cudaError.success:
        # The callback holds the memory, which must stay mapped until it is unregistered.
        weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False


def frozen_boxes(engine: Engine) -> list[Box]:
    """Copies of the frozen weights that this rank writes. A run needs them once, so nothing is reserved."""
    return [_on_host(box) for box in _written_boxes(engine, trained=False)]


def frozen_checksum(engine: Engine) -> int:
    checksum = 0
    for box in _written_boxes(engine, trained=False):
        checksum = zlib.crc32(box.values.cpu().flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def _written_boxes(engine: Engine, trained: bool) -> list[Box]:
    frozen = {shard.name for shard in engine.frozen}
    views = [view for view in engine.views() if view.writes and (view.shard.name not in frozen) == trained]
    return [box for view in views for box in view_boxes(view)]


def _written_buffers(engine: Engine) -> list[Box]:
    """Every rank has all buffers, but in a pipeline only the rank that runs a module keeps them current."""
    mesh = engine.mesh
    if mesh.replica or mesh.tp_rank:
        return []
    ranks = (
        ranks_of_modules(engine.pipeline.model, engine.pipeline.stages)
        if isinstance(engine, PipelineEngine)
        else {}
    )
    return list(buffer_boxes(engine.model, of=lambda module: ranks.get(module, 0) == mesh.pp_rank))


def _on_host(box: Box) -> Box:
    return dataclasses.replace(box, values=box.values.to("cpu", copy=True))
