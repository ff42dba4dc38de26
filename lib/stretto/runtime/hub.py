"""Keeps the hub's timeouts within what its client can wait for."""

import os
import sys

LONGEST_WAIT = 2**31 // 1000  # seconds, about 25 days: `poll` counts milliseconds in 32 bits


def cap_hub_timeouts() -> None:
    """A mirror's users may set a timeout of decades, to mean none. httpcore2 then raises an OverflowError."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        seconds = os.environ.get(name, "")
        if seconds.isdecimal() and int(seconds) > LONGEST_WAIT:
            os.environ[name] = str(LONGEST_WAIT)
            if constants := sys.modules.get("huggingface_hub.constants"):  # it has read the variable already
                setattr(constants, name, LONGEST_WAIT)
