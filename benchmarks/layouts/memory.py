"""The bytes of a process's live tensors, as `torch.cuda.memory_allocated` has them for a GPU."""

import ctypes
from pathlib import Path

from benchmarks.layouts import native


class Memory:
    """Make it once, before the first kernel runs, from the `folder` of `native.build`."""

    def __init__(self, folder: Path) -> None:
        self.library = ctypes.CDLL(str(folder / native.ALLOCATOR))
        self.library.live_bytes.restype = self.library.take_peak.restype = ctypes.c_int64
        self.library.install()

    def live(self) -> int:
        return self.library.live_bytes()

    def take_peak(self) -> int:
        """The most that was live since the last call."""
        return self.library.take_peak()
