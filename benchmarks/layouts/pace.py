"""A slow device: each charged kernel lasts as long as its FLOPs take at a set rate, mostly asleep.

A GPU's host runs ahead of the device, so its own work costs no time. Here one thread does both, on a core
that it shares with other ranks. So what it spends between kernels, running or waiting for a core, is
credited against the next kernels' sleep, as is any oversleep. Waiting for another rank earns no credit,
and uses up what there was: a device cannot make up for the time in which it had nothing to do.

A device's kernels never overlap, so no step is shorter than its charges. But credit is not matched against a
message's arrival: a kernel may be taken to have begun before its input came, and a late host sends late.
Kernels that are not charged, such as norms and copies, count as the host's work.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

SHORTEST_SLEEP = 1e-4  # seconds; less is left to the next kernel
# Host work next to a wait may have delayed the next kernel, or have been free. This much of it is credited.
AROUND_A_WAIT = 2e-3
OVERSLEEP = 2e-4  # the most that is carried where the host's time counts


def credit(late: float, busy: float, blocked: float) -> float:
    """Seconds by which a kernel is taken to have begun before its call.

    The kernel before returned `late`. Since then the host has been `busy`, and `blocked` by other ranks.
    """
    return max(late + busy - blocked, min(late, 0) + min(busy, AROUND_A_WAIT))


class Pace:
    """The device of the thread that makes it. With a `rate` of None, in FLOP/s, it only counts."""

    def __init__(self) -> None:
        self.rate: float | None = None
        self.hides_host = False
        self.flops = 0.0  # charged so far
        self.host = 0.0  # seconds so far between kernels, on a core or waiting for one
        self._thread = threading.get_ident()
        self._statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self.restart()

    def restart(self) -> None:
        """Forget all credit."""
        self._late, self._returned, self._busy = 0.0, time.perf_counter(), self._busy_seconds()

    def hold(self, flops: float, kernel: Callable[[], Any]) -> Any:
        assert threading.get_ident() == self._thread, "A rank has one device, which one thread must drive."
        self.flops += flops
        if self.rate is None:
            return kernel()
        busy, now = self._busy_seconds() - self._busy, time.perf_counter()
        self.host += busy
        if self.hides_host:
            ahead = credit(self._late, busy, max(now - self._returned - busy, 0))
        else:
            ahead = min(self._late, OVERSLEEP)
        due = now - ahead + flops / self.rate
        result = kernel()
        if (rest := due - time.perf_counter()) > SHORTEST_SLEEP:
            time.sleep(rest)
        self.restart()
        self._late = self._returned - due
        return result

    def _busy_seconds(self) -> float:
        waiting_for_a_core = int(os.pread(self._statistics, 100, 0).split()[1]) / 1e9
        return time.thread_time() + waiting_for_a_core
