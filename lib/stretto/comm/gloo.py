"""Collectives on CPUs, made of Gloo's tagged messages.

Gloo's own reduce-scatter sends twice the bytes. And its sender waits for word that the receiver is ready,
which in its own collectives queues behind bulk data and leaves one direction of the link idle.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

# A thread for each exchange in flight. All ranks start exchanges in one order, so even a full pool moves on.
_workers = ThreadPoolExecutor(16, "stretto-exchange")


class _Order:
    """The order in which a group's messages are posted, which is the same on all its ranks."""

    def __init__(self) -> None:
        self.tags = (2**30 + count % 2**20 for count in itertools.count())
        self.last_sent = threading.Event()
        self.last_sent.set()


_orders: weakref.WeakKeyDictionary[ProcessGroup, _Order] = weakref.WeakKeyDictionary()


def _order_of(group: ProcessGroup) -> _Order:
    return _orders.get(group) or _orders.setdefault(group, _Order())


def is_gloo(x: Tensor, group: ProcessGroup | None) -> bool:
    return x.is_cpu and "gloo" in dist.get_backend(group)


def peers(group: ProcessGroup) -> list[int]:
    """The other ranks, starting from the next, so that not all send to the same one first."""
    return [(group.rank() + step) % group.size() for step in range(1, group.size())]


class Messages:
    """One message from each of the `peers` into `inboxes`, and one to each. Make it as early as possible."""

    def __init__(self, group: Any, inboxes: Sequence[Tensor]) -> None:
        self.group, self.tag = group, next(_order_of(group).tags)
        self.handles = [
            group.recv([x], peer, self.tag) for x, peer in zip(inboxes, peers(group), strict=True)
        ]

    def send(self, messages: Sequence[Tensor]) -> None:
        pairs = zip(messages, peers(self.group), strict=True)
        self.handles += [self.group.send([x], peer, self.tag) for x, peer in pairs]

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()


def in_background[T](
    group: ProcessGroup, send: Callable[[], None], finish: Callable[[], T]
) -> Callable[[], T]:
    """Run `send` and then `finish` on a thread. Returns a function that waits for the result.

    As on a GPU's stream, one `send` ends before the group's next begins. Otherwise an exchange's all-gather
    would queue behind the next one's reduce-scatter, and both slices would be late.
    """
    order, inference = _order_of(group), torch.is_inference_mode_enabled()
    before, sent = order.last_sent, threading.Event()
    order.last_sent = sent

    def run() -> T:
        with torch.inference_mode(inference), torch.no_grad():
            before.wait()
            try:
                send()
            finally:
                sent.set()
            return finish()

    return _workers.submit(run).result
