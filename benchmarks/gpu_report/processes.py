"""Running a command for a limited time, and leaving none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Any

import psutil

GRACE = 8.0  # seconds after an interrupt, in which pytest prints the failures that it has met


def run_for(seconds: float, arguments: Sequence[str], **options: Any) -> int | None:
    """The exit status, or None if the time ran out. `options` are Popen's."""
    process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    root = psutil.Process(process.pid)
    # torchrun's ranks have sessions of their own, and nothing leads to them once it has died.
    family: set[psutil.Process] = set()

    def wait(seconds: float) -> int | None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            with contextlib.suppress(psutil.NoSuchProcess):
                family.update(root.children(recursive=True))
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(min(left, 1))
        return None

    try:
        status = wait(seconds)
        if status is None:
            process.send_signal(signal.SIGINT)
            wait(GRACE)
        return status
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
