"""Registrations that the fused kernels share."""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.library import CustomOpDef

from stretto.runtime.private import default_kernel
from stretto.runtime.toolchain import missing_tool

_LIBRARY = torch.library.Library("stretto", "FRAGMENT")
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


class Fusion:
    """Whether a fused function runs, or its plain reference. For an op, `set_kernel_enabled` says that."""

    def __init__(self) -> None:
        self.on = True

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        """On every thread, so that a GPU's backward pass sees it too."""
        before, self.on = self.on, False
        try:
            yield
        finally:
            self.on = before


def on_cpu[Function: Callable[..., Any]](kernel: Callable[..., Any]) -> Callable[[Function], Function]:
    """Decorate a function, so that `kernel` takes the calls whose first argument is on a CPU.

    This is `register_kernel` for functions that are not ops, because the compiler should see into them
    or because they are too small to pay for the dispatcher.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def by_device(first: Tensor, *rest: Any, **options: Any) -> Any:
            return (kernel if first.is_cpu else function)(first, *rest, **options)

        return cast(Function, by_device)

    return decorate


def why_no_triton(capability: tuple[int, int], tool: str | None) -> str | None:
    """On a GPU of that compute capability, in a machine that lacks `tool`."""
    if capability < (8, 0):
        return "Triton needs compute capability 8.0"
    return tool and f"needs {tool}"


def on_cuda(op: CustomOpDef, module: str, function: str) -> None:
    """Serve `op` on CUDA by a function in `stretto.ops.triton`, which is imported on first use.

    Where Triton cannot run, the op's plain reference does.
    """

    @op.register_kernel("cuda")
    def launch(first: Tensor, *rest: Any) -> Any:
        if why_no_triton(torch.cuda.get_device_capability(first.device), missing_tool("cuda")):
            return default_kernel(op)(first, *rest)
        kernel = getattr(importlib.import_module(f"stretto.ops.triton.{module}"), function)
        with torch.cuda.device_of(first):  # Triton launches on the current device
            return kernel(first, *rest)


def autocast_like_linear(name: str) -> None:
    """Under autocast, give the op `stretto::name` its floating inputs in the autocast type.

    `torch.library.register_autocast` would fix one type for good, whatever the user asks for.
    """
    op = getattr(torch.ops.stretto, name)
    for device, key in _AUTOCAST_KEYS.items():

        def rule(*arguments: Any, device: str = device) -> Any:
            dtype = torch.get_autocast_dtype(device)
            with torch.autocast(device, enabled=False):
                return op(*(a.to(dtype) if _is_castable(a) else a for a in arguments))

        _LIBRARY.impl(name, rule, key)


def _is_castable(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point() and argument.dtype != torch.float64
