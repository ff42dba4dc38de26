"""Stops replicas that take different paths through a model, before DeepSpeed pairs unlike collectives."""

import contextlib
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stretto.comm.mesh import gather
from stretto.errors import StrettoError
from stretto.runtime.modes import tensors_in


class Lockstep:
    """Replicas compare each event that may start a collective, just before DeepSpeed hears of it.

    DeepSpeed gathers weights as modules run and reduces gradients as they arrive. Where replicas differ, it
    adds up unrelated tensors, or aborts, or hangs, so a comparison at the end of the step would be too late.
    `replicas` is a Gloo group, which never waits for a GPU.
    """

    def __init__(self, replicas: ProcessGroup) -> None:
        self.replicas = replicas
        self.watching = False

    @torch.compiler.disable
    def agree(self, event: str) -> None:
        """During a watched pass, raise on every replica unless all of them have come to this event."""
        if not self.watching:
            return
        code = zlib.crc32(event.encode())
        extremes = torch.tensor([code, -code], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self.replicas)
        if extremes[0] == -extremes[1]:
            return
        events = gather(event, self.replicas)
        other = next(replica for replica, theirs in enumerate(events) if theirs != events[0])
        raise StrettoError(
            f"The replicas took different paths through the model: replica 0 came to {events[0]}, and "
            f"replica {other} to {events[other]}. DeepSpeed needs the same modules and parameters in the "
            "same order on all. Set parallel.zero=0 or 1, without offload."
        )

    @contextlib.contextmanager
    def watch(self, modules: dict[str, nn.Module]) -> Iterator[None]:
        """Compare events during one pass, and among them each forward and backward of `modules`."""

        def before_forward(name: str, *_: Any) -> None:
            self.agree(f"the forward of {name}")

        def after_forward(name: str, module: nn.Module, args: Any, output: Any) -> None:
            self.agree(f"the end of the forward of {name}")
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: self.agree(f"the backward of {name}"))

        with contextlib.ExitStack() as stack:
            # DeepSpeed's hooks lie between these two, so both directions meet a comparison first.
            for name, module in modules.items():
                stack.enter_context(
                    module.register_forward_pre_hook(partial(before_forward, name), prepend=True)
                )
                stack.enter_context(module.register_forward_hook(partial(after_forward, name)))
            self.watching = True
            try:
                yield
            finally:
                self.watching = False

    def end_of_backward(self, device: torch.device) -> Tensor:
        """A zero to make before forward and add to the loss. Its node is the oldest, and so runs last.

        A replica that has no gradients left then meets one that has, before it reduces its last bucket.
        """
        zero = torch.zeros((), device=device, requires_grad=True).clone()
        zero.register_hook(lambda _: self.agree("the end of backward"))
        return zero
