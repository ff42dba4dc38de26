"""Lets ZeRO-3 really free a gathered weight between forward and backward."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def regathering(units: dict[nn.Module, list[nn.Parameter]]) -> Iterator[None]:
    """Save a view of a weight, such as the transpose in a linear layer, as a way to make that view again.

    ZeRO-3 frees a weight by emptying its parameter. A saved view would keep the memory, and the whole model
    would pile up by the end of forward. `units` has the weights that are gathered around each module's
    forward, and again around its backward.
    """
    running: dict[int, nn.Parameter] = {}  # by the address of their memory

    def enter(module: nn.Module, *_: Any) -> None:
        running.update({w.untyped_storage().data_ptr(): w for w in units[module] if w.numel()})

    def leave(module: nn.Module, *_: Any) -> None:
        for address in [a for a, w in running.items() if any(w is own for own in units[module])]:
            del running[address]

    def pack(x: Tensor) -> Any:
        if isinstance(x, nn.Parameter):
            return x
        weight = (
            running.get(x.untyped_storage().data_ptr()) if type(x) is Tensor and not x.is_sparse else None
        )
        if weight is None or weight.dtype != x.dtype:
            return x.detach()  # an output that held its own node would never be freed
        return weight, x.shape, x.stride(), x.storage_offset() - weight.storage_offset()

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        weight, shape, stride, offset = saved
        return weight.detach().as_strided(shape, stride, weight.storage_offset() + offset)

    with contextlib.ExitStack() as stack:
        for module in units:  # these come after DeepSpeed's hooks, so the weights are there
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
        yield
