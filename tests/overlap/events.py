"""A log of when trips start, when they are waited for, and what is computed in between."""

import contextlib
import itertools
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

from stretto.comm.links import Link


@contextlib.contextmanager
def recorded():
    events, numbers, start = [], itertools.count(), Link.start

    def logged(*arguments):
        number, wait = next(numbers), start(*arguments)
        events.append(("start", number))
        return lambda: (events.append(("wait", number)), wait())[1]

    with mock.patch.object(Link, "start", logged):
        yield events


class Operations(TorchDispatchMode):
    """Adds this thread's matmuls and blocking all-reduces to the log."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name in ("mm", "addmm", "addmm_", "linear_cross_entropy", "all_reduce"):
            self.events.append(("all_reduce" if name == "all_reduce" else "compute", None))
        return op(*args, **(kwargs or {}))
