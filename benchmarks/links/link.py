"""What every kind of link offers to the ranks that it joins."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.distributed as dist


class Link(ABC):
    """Making one starts torch.distributed. Rates are bytes a second, in each direction."""

    description: str
    device: torch.device
    # False where stand-in values arrive, so that results cannot be checked.
    delivers = True

    @abstractmethod
    def set_rate(self, rate: float | None) -> None:
        """None is as fast as the link can go."""

    @abstractmethod
    def sent(self) -> int | None:
        """Bytes that this rank has sent so far, if the link counts them."""

    def group(self, size: int) -> dist.ProcessGroup:
        """The ranks that share one model."""
        assert dist.group.WORLD is not None and size == dist.get_world_size()
        return dist.group.WORLD

    def free_group(self, size: int) -> dist.ProcessGroup:
        """The same ranks, communicating at next to no cost after `set_rate(None)`."""
        return self.group(size)

    def settle(self) -> None:
        """Return once every rank's device is idle."""
        dist.all_reduce(torch.zeros(1, device=self.device))
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def seconds(self, action: Callable[[], object]) -> float:
        """The time that the slowest rank takes, from a common start. All ranks get the same answer."""
        self.settle()
        start = time.perf_counter()
        action()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        taken = torch.tensor([time.perf_counter() - start], device=self.device)
        dist.all_reduce(taken, dist.ReduceOp.MAX)
        return taken.item()

    def measure_rate(self, group: dist.ProcessGroup, size: int) -> float:
        """The best rate that either of two collectives reaches on about `size` bytes.

        Too low a rate would lengthen the wire time and so flatter every step that is compared with it.
        """
        ranks = group.size()
        x = torch.zeros(ranks, size // 4 // ranks, device=self.device)
        out, share = torch.empty_like(x), x.nbytes * (ranks - 1) / ranks
        rates = []
        for _ in range(2):
            rates.append(share / self.seconds(lambda: dist.all_to_all_single(out, x, group=group)))
            rates.append(2 * share / self.seconds(lambda: dist.all_reduce(x, group=group)))
        return max(rates)
