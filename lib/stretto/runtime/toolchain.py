"""Whether this machine can build kernels. Triton and torch.compile find out only when they first run."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path


@functools.cache
def missing_tool(device: str) -> str | None:
    """What to install before kernels can be built for "cuda" or "cpu", if anything.

    Triton builds a Python extension in C to launch its kernels. For a CPU, torch.compile writes one in C++.
    """
    if device == "cuda":
        if importlib.util.find_spec("triton") is None:
            return "Triton (pip install triton)"
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            return "a C compiler (install gcc, or set CC to one)"
    elif not shutil.which(os.environ.get("CXX", "g++")):
        return "a C++ compiler (install g++, or set CXX to one)"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return f"Python.h (install python{sysconfig.get_python_version()}-dev)"
    return None
