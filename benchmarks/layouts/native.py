"""The two small libraries in C++ that the ranks load."""

import subprocess
from pathlib import Path

import torch

ALLOCATOR, BACKOFF = "allocator.so", "backoff.so"


def build(folder: Path) -> None:
    root = Path(torch.__file__).parent
    with_torch = [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10"]
    for library, flags in ((ALLOCATOR, with_torch), (BACKOFF, [])):
        source = Path(__file__).with_name(library).with_suffix(".cpp")
        command = ["g++", "-std=c++20", "-O2", "-shared", "-fPIC", source, *flags, "-o", folder / library]
        subprocess.run(command, check=True)
