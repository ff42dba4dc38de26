"""Messages between the ranks of a pipeline.

They have no tags: between two ranks, sends and receives match in the order in which they are posted. On a GPU
each pair of ranks has a stream for them, and it is the compute stream that waits, not the host.

A host does wait for the other rank at a pair's first message, when NCCL makes their communicator. In a world
that was initialised with a `device_id`, all pairs share the group's communicator and stream instead. Neither
can deadlock, because all ranks post in one order.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

OUTBOX = 4  # sends that may be unfinished, whose tensors stay allocated


class Pipe:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.sending: deque[tuple[Any, Tensor]] = deque()

    def send(self, x: Tensor, rank: int) -> None:
        if len(self.sending) == OUTBOX:
            self._finish_oldest()
        x = x.contiguous()
        self.sending.append((dist.isend(x, group=self.group, group_dst=rank), x))

    def receive(self, inbox: Tensor, rank: int) -> Callable[[], Tensor]:
        """Post a receive into `inbox`. Returns a function that waits for it."""
        handle: Any = dist.irecv(inbox, group=self.group, group_src=rank)

        def wait() -> Tensor:
            handle.wait()
            return inbox

        return wait

    def finish(self) -> None:
        while self.sending:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        """On a GPU this is for memory: the allocator reuses a sent tensor only once its send has ended."""
        handle, _held_until_now = self.sending.popleft()
        handle.wait()
