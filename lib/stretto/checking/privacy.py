"""A library's error message, made fit for a public bug report."""

import contextlib
import getpass
import os
import re
import socket
from pathlib import Path

LONGEST = 400  # characters

_PATH = re.compile(r"""[^\s'"(\[=]*/[^\s'",:)\]]+""")
# IPv4, IPv6, and NCCL's "host<port>".
_ADDRESS = re.compile(r"\b\d{1,3}(\.\d{1,3}){3}\b|\[[\da-f]*:[\da-f]*:[\w:.%]*\]|[\w.:%-]+<\d+>")


def anonymous(message: str) -> str:
    """On one line, and without paths, addresses, or the names of this host and its user."""
    names = [socket.gethostname(), socket.gethostname().split(".")[0], os.environ.get("MASTER_ADDR")]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    for folder in (str(Path.cwd()), os.environ.get("HOME", "")):  # these may have spaces in them
        message = message.replace(folder, "/folder") if " " in folder else message
    message = _ADDRESS.sub("<address>", _PATH.sub("<path>", " ".join(message.split())))
    for name in filter(None, names):
        message = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", message)
    return message if len(message) <= LONGEST else f"{message[:LONGEST]}..."
