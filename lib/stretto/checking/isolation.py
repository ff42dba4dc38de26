"""Runs work on all ranks in processes of their own, so that a crash or a hang is only a result.

A rank never runs a fast path itself. It gives orders to its worker, and agrees with the other ranks over
Gloo on how each order ended. After a failure all workers are killed, since a GPU's context or a group of
collectives may be ruined, and new ones have to be started.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup

from stretto.checking.privacy import anonymous
from stretto.checking.worker import Raised, Worker
from stretto.comm.mesh import gather
from stretto.config import TrainConfig

TICK = 0.5  # seconds between two agreements of the ranks, while some are still working
SHORTEST_TIMEOUT = 600  # seconds. A job's may be shorter than it takes to import and to compile.
LOG_LINES = 40  # of a failed worker's output, that are shown
# When ranks fail in different ways, the earliest of these is likeliest to have caused the others.
KINDS = ("crashed", "raised", "hung")


class Failure(NamedTuple):
    kind: str
    detail: str  # fit for a bug report


class Failed(Exception):
    """Raised on all ranks at once."""

    def __init__(self, failure: Failure, ranks: str) -> None:
        super().__init__(f"{failure.kind}{ranks}: {failure.detail}")


class Workers:
    """Every rank of `control`, a Gloo group or None for one process, must make the same calls."""

    def __init__(self, config: TrainConfig, control: ProcessGroup | None) -> None:
        self.config, self.control = config, control
        self.timeout = max(config.parallel.timeout, SHORTEST_TIMEOUT)
        self.rank, self.world = (control.rank(), control.size()) if control else (0, 1)
        self.process: _Process | None = None
        self.store: dist.Store | None = None

    @property
    def running(self) -> bool:
        return self.process is not None

    def start(self) -> list[Any]:
        """Returns what each rank's `Worker.join` does."""
        self.process = _Process()
        join = partial(
            Worker.join,
            device_name=self.config.device,
            tp=self.config.parallel.least_tp,
            pp=self.config.parallel.least_pp,
            seconds=self.timeout,
            place=self._meet(),
        )
        return self.ask(join, self.timeout)

    def ask(self, order: Callable[[Worker], Any], seconds: float) -> list[Any]:
        """Every rank's `order(worker)`, or else `Failed`."""
        assert self.process
        self.process.send(order)
        reply, end, is_last_round = None, time.monotonic() + seconds, False
        while True:
            reply = self.process.receive(TICK) if reply is None else reply
            if reply is None and time.monotonic() > end:
                reply = Failure("hung", f"no result in {seconds:.0f} s")
            replies = gather(reply, self.control)
            if is_last_round or all(each is not None for each in replies):
                break
            # One more round lets the news of a crash catch up with the errors that it causes on other ranks.
            is_last_round = any(isinstance(each, Failure) for each in replies)
        if failures := {rank: each for rank, each in enumerate(replies) if isinstance(each, Failure)}:
            self._fail(failures)
        return replies

    def close(self) -> None:
        if self.process:
            self.process.kill()
        self.process = self.store = None

    def _meet(self) -> tuple[str, int, int, int] | None:
        """Each set of workers meets at a new store, which knows no addresses of dead ones."""
        if self.world == 1:
            return None
        host, port = os.environ.get("MASTER_ADDR", "localhost"), None
        if self.rank == 0:
            self.store = store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
            port = store.port
        return host, gather(port, self.control)[0], self.rank, self.world  # type: ignore[return-value]

    def _fail(self, failures: dict[int, Failure]) -> None:
        assert self.process
        first = min(failures, key=lambda rank: KINDS.index(failures[rank].kind))
        alike = [rank for rank, each in failures.items() if each.kind == failures[first].kind]
        if self.rank == first:
            print(*self.process.output()[-LOG_LINES:], sep="\n", file=sys.stderr, flush=True)
        self.close()
        raise Failed(failures[first], name_ranks(alike, self.world))


def name_ranks(ranks: list[int], world: int) -> str:
    if len(ranks) == world:
        return " on all ranks" if world > 1 else ""
    more = f" and {len(ranks) - 1} more" if len(ranks) > 1 else ""
    return f" on rank {ranks[0]}{more}"


class _Process:
    """A new interpreter, because a fork of a process that has used CUDA or threads is not safe."""

    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115 (`kill` closes it)
        program = "from stretto.checking.worker import serve; serve()"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )

    def send(self, order: Callable[[Worker], Any]) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports how it died
            self.connection.send(order)

    def receive(self, seconds: float) -> Any:
        """The reply, a `Failure`, or None if the worker is still busy."""
        try:
            if not self.connection.poll(seconds):
                return None if self.process.poll() is None else self._crash()
            reply = self.connection.recv()
        except (EOFError, ConnectionError):
            return self._crash()
        if not isinstance(reply, Raised):
            return reply
        return Failure("raised", anonymous(reply.message))

    def output(self) -> list[str]:
        self.log.seek(0)
        return self.log.read().splitlines()

    def kill(self) -> None:
        """Returns once its memory is free, unless it is stuck in the driver."""
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.connection.close()
        self.log.close()

    def _crash(self) -> Failure:
        try:
            code = self.process.wait(10)
        except subprocess.TimeoutExpired:
            return Failure("crashed", "the process does not end")
        return Failure(
            "crashed", f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        )
