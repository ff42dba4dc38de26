"""Finding the GPUs, and saying why one that is there cannot be used."""

import os
import re
import warnings
from pathlib import Path

import torch

from stretto.errors import StrettoError

DEVICE_FILES = Path("/dev")


def count_gpus() -> int:
    """Those that this process may use. A GPU that CUDA cannot start is an error, and never counts as none."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")  # the error below says the same
        if torch.cuda.is_available():
            return torch.cuda.device_count()
        if not _is_gpu_present():
            return 0
    if not torch.backends.cuda.is_built():
        cause, remedy = "it was built without CUDA", "Install a CUDA build of PyTorch"
    else:
        cause = _why_cuda_fails()
        remedy = f"Install a driver for CUDA {torch.version.cuda}, or a PyTorch built for this driver's CUDA"
    raise StrettoError(
        f"This machine has a GPU, but PyTorch {torch.__version__} cannot use it: {cause}. "
        f"{remedy}. To run on the CPU instead, set device=cpu."
    )


def start_gpu(index: int) -> torch.device:
    """Make it the current device. Call this before NCCL's first collective."""
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        major, minor = torch.cuda.get_device_capability(device)
        raise StrettoError(
            f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} "
            f"(compute capability {major}.{minor}), only for {', '.join(torch.cuda.get_arch_list())}. "
            "Install a build for this card, such as that for CUDA 12.6 on a V100, or set device=cpu."
        ) from None
    # In a CUDA graph NCCL registers each buffer as part of one allocation. An expandable segment is many,
    # and a replay would hang or read the wrong memory.
    allocator = ",".join(os.environ.get(key, "") for key in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    if re.search(r"expandable_segments\s*:\s*True", allocator):
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    return device


def _is_gpu_present() -> bool:
    """Without CUDA's help. An empty or invalid CUDA_VISIBLE_DEVICES hides every card on purpose."""
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return False
    # torch counts through NVML, which fails too if the driver is half upgraded.
    files = DEVICE_FILES.glob("nvidia[0-9]*")
    return torch.cuda.device_count() > 0 or any(os.access(file, os.R_OK | os.W_OK) for file in files)


def _why_cuda_fails() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error).partition(" Please ")[0].strip().rstrip(".")
    return "CUDA finds no device"
