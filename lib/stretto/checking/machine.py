"""The software and the devices of one rank, as lines by their headings. None names a user, host or path."""

import contextlib
import importlib.metadata
import itertools
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

from stretto.checking.privacy import anonymous
from stretto.planning.hardware import GIB

PACKAGES = ("stretto", "triton", "deepspeed")
_DRIVER = Path("/proc/driver/nvidia/version")
# The variables that change which kernels and transports run, but not those that name a place.
_SETTING = re.compile(
    r"(NCCL|TORCH_NCCL|TORCHINDUCTOR|TORCHDYNAMO|TRITON|CUBLAS|PYTORCH)_|NVIDIA_TF32|CUDA_LAUNCH"
)
_PLACE = re.compile(r"DIR|FILE|PATH|HOME|HOST|ADDR|_ID$|TOKEN|KEY|VERSION|DEBUG")


def software() -> dict[str, str]:
    """It does not start CUDA, so it is known even if that fails."""
    versions = [f"torch {torch.__version__}", f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    driver = re.search(r"\b\d+\.\d+[\d.]*", _DRIVER.read_text()) if _DRIVER.exists() else None
    settings = [key for key in sorted(os.environ) if _SETTING.match(key) and not _PLACE.search(key)]
    return {
        "versions": ", ".join(versions),
        "system": " ".join([platform.system(), platform.machine(), *platform.libc_ver()]),
        "driver": driver[0] if driver else "none found",
        "compiler": _compiler(),
        "settings": " ".join(anonymous(f"{key}={os.environ[key]}") for key in settings) or "none",
    }


def _compiler() -> str:
    """The one that Triton would take."""
    for name in [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            version = subprocess.run([name, "--version"], capture_output=True, text=True, timeout=30).stdout
            return anonymous(version.partition("\n")[0])
    return "none found"


def devices(device: torch.device) -> dict[str, str]:
    if device.type != "cuda":
        cpu = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
        return {"device": f"{cpu}, {torch.backends.cpu.get_cpu_capability()}"}
    card, nccl = torch.cuda.get_device_properties(device), ".".join(map(str, torch.cuda.nccl.version()))
    pairs = list(itertools.permutations(range(torch.cuda.device_count()), 2))
    direct = sum(torch.cuda.can_device_access_peer(*pair) for pair in pairs) // 2
    return {
        "device": f"{card.name}, {card.total_memory / GIB:.0f} GiB, capability {card.major}.{card.minor}",
        "libraries": f"CUDA {torch.version.cuda}, cuDNN {_cudnn()}, NCCL {nccl}",
        "peer access": f"{direct} of a node's {len(pairs) // 2} pairs of cards" if pairs else "one card",
    }


def _cudnn() -> str:
    try:
        return str(torch.backends.cudnn.version())
    except RuntimeError:  # as when LD_LIBRARY_PATH leads to an older one
        return "is not the version that torch was built for"
