"""How a job ends early: on request, after an error, or because another rank is gone."""

import atexit
import errno
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from stretto.errors import StrettoError

OUT_OF_MEMORY = (
    "The GPU ran out of memory. See that nothing else is using it. Otherwise add the keys in the summary's "
    "line `chosen`, so that the planner does not spend what you save, and then save some. "
    "Lower train.micro_batch, set train.recompute=cheap or full, or raise parallel.pp or parallel.tp; "
    "the model and the batch stay the same."
)
LOST_CONTACT = (
    "Lost contact with another rank: it died, its link is down, or it took longer than parallel.timeout. "
    "If it reported an error, that is the cause. The same command resumes from the last checkpoint."
)
_reporting = threading.Lock()


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turn SIGTERM, SIGUSR1 and the first Ctrl-C into an event, so that the run can save before it ends."""
    requested = threading.Event()

    def request(number: int, frame: object) -> None:
        if number == signal.SIGINT and requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    numbers = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def explain(error: BaseException) -> tuple[str, float]:
    """What to print about `error`, and how many seconds to let other ranks speak first."""
    if isinstance(error, StrettoError):
        # All ranks usually have this same message. Once the first has left, the launcher stops the rest.
        return f"Error: {error}", 0 if os.environ.get("LOCAL_RANK", "0") == "0" else 5
    import torch  # only now: a mistake in a config is reported without it

    heading = f"Error on rank {os.environ['RANK']}:" if "RANK" in os.environ else "Error:"
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", 0
    if isinstance(error, torch.OutOfMemoryError):
        return f"{heading} {OUT_OF_MEMORY}\n({error})", 0
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{heading} {error}. Free some space, and run the same command again.", 0
    # Gloo raises plain RuntimeErrors. They start with the path of its source file, except on the
    # other waiters of a connection that one waiter's timeout has closed.
    from_gloo = "gloo/transport/" in str(error) or "timeout caused pair closure" in str(error)
    if isinstance(error, torch.distributed.DistError) or from_gloo:
        return f"{heading} {LOST_CONTACT}\n({str(error).splitlines()[0]})", 1
    return f"{heading}\n{''.join(traceback.format_exception(error))}", 0


def leave() -> NoReturn:
    """End a rank that has succeeded, without finalising the interpreter.

    Gloo's threads outlive `destroy_process_group` while anything refers to their group. One that lets go of
    its last tensor during finalisation asks for the GIL, and that aborts the process.
    """
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def abort(error: BaseException) -> NoReturn:
    """Report `error` and leave at once; a normal exit would wait for the collectives in flight."""
    _reporting.acquire()  # never released: the first thread to fail speaks for the process
    try:
        message, delay = explain(error)
        time.sleep(delay)
        print(message, file=sys.stderr, flush=True)
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun ends with the earliest of these
            details = {"py_callstack": message, "timestamp": str(int(time.time()))}
            Path(path).write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
    finally:
        os._exit(1)
