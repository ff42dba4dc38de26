"""Capturing work in CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.runtime.private import is_tracing

type Replay = Callable[[], Tensor]


class Recorder:
    """Captures graphs that share one pool of memory, so each result is good only until the next replay."""

    def __init__(self) -> None:
        self.pool: Any = None

    def has_room(self) -> bool:
        """The pool keeps a pass's activations for good, and plain passes need as many again."""
        activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached > 2.5 * activations

    def capture(self, work: Replay) -> Replay:
        """Record `work` without running it."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as the one that saves checkpoints, may go on using the GPU.
        with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
            result = work()
        self.pool = graph.pool()

        def replay(operands: Replay = work) -> Tensor:  # holding `work` keeps what the graph reads allocated
            graph.replay()
            return result

        return replay


def everywhere(condition: bool, group: dist.ProcessGroup | None, device: torch.device) -> bool:
    """Whether `condition` holds on every rank. NCCL needs all of them to capture, or none."""
    votes = torch.tensor(int(condition), device=device)
    if group is not None:
        dist.all_reduce(votes, dist.ReduceOp.MIN, group)
    return bool(votes)


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded, by `make_fx` or in a CUDA graph, so the host cannot read values."""
    return is_tracing() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
