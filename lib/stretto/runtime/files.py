"""Files go onto the disk before a rename publishes them, or a power cut could keep only the rename."""

import os
from pathlib import Path


def sync(*paths: Path) -> None:
    """Return once these files, and these folders' lists of names, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
