"""Arrays in files that are checked a page at a time, as they are read, so that no start has to read all."""

import zlib
from pathlib import Path

import numpy as np

from stretto.errors import StrettoError

PAGE = 4096  # bytes; the system reads no less, so checking adds no reads of the array
CHECKSUM = np.dtype("<u4")
CHECKED_WHOLE = 2**24  # bytes; a larger file is only sampled when it is opened
SAMPLES = 64


def unusable(folder: Path, cause: object) -> StrettoError:
    return StrettoError(
        f"The data cache {folder} is unusable: {cause}. Delete that folder and it will be rebuilt."
    )


def write_checksums(path: Path, folder: Path) -> None:
    """Writes the CRC-32 of each page of NAME.bin to NAME.crc in `folder`."""
    with path.open("rb") as file, (folder / f"{path.stem}.crc").open("wb") as checksums:
        while block := memoryview(file.read(64 * PAGE)):
            pages = (block[start : start + PAGE] for start in range(0, len(block), PAGE))
            checksums.write(np.fromiter(map(zlib.crc32, pages), CHECKSUM).tobytes())


class CheckedArray:
    """A memory-mapped array that hands out only what matches its checksums."""

    def __init__(self, path: Path, dtype: np.dtype, checksums: Path) -> None:
        self.path = path
        self._array = np.asarray(np.memmap(path, dtype, "r"))
        self._bytes = self._array.view(np.uint8).data
        self._checksums = np.asarray(np.memmap(checksums, CHECKSUM, "r"))

    def __len__(self) -> int:
        return len(self._array)

    def read(self, start: int, stop: int) -> np.ndarray:
        values, size = self._array[start:stop], self._array.itemsize
        for page in range(start * size // PAGE, ((start + len(values)) * size - 1) // PAGE + 1):
            self._check(page)
        return values

    def spot_check(self) -> None:
        """Finds most damage before a job starts: any in a small file, and long stretches in a large one."""
        pages = len(self._checksums)
        count = pages if self._array.nbytes <= CHECKED_WHOLE else min(pages, SAMPLES)
        for page in np.linspace(0, pages - 1, count).round():
            self._check(int(page))

    def _check(self, page: int) -> None:
        if zlib.crc32(self._bytes[page * PAGE : (page + 1) * PAGE]) != self._checksums[page]:
            cause = f"{self.path.name} does not match its checksum from byte {page * PAGE:,}"
            raise unusable(self.path.parent, cause)
