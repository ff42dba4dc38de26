"""Summing the gradients of parameters that several ranks hold.

Within a block each rank sees only its share of the work, so a norm's weight, a LoRA factor or a
shared KV head gets a partial gradient. For one forward pass, such a parameter is replaced by an
alias whose backward sums over the group. The sum is inside autograd, so hooks, DDP and ZeRO see
it complete, and all aliases made together share one all-reduce.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stretto.comm import Group
from stretto.comm.holders import Holders, sum_over
from stretto.nn.sharding import is_foreign, placements_of
from stretto.runtime.private import labelled

Slot = tuple[nn.Module, str, Holders]  # a parameter's module, its key and its holders
_EVERYONE = Holders(range(0))


@contextmanager
def summed_gradients(roots: Iterable[nn.Module], group: Group) -> Iterator[set[nn.Module]]:
    """Within this context, the replicated parameters under `roots` get summed gradients.

    FSDP2 and ZeRO-3 lend parameters only for one module's call, so theirs are replaced for that
    call. Yields the modules that own such borrowed parameters.
    """
    scopes: dict[nn.Module | None, list[Slot]] = {}
    for root in roots if group.size > 1 else ():
        _collect(root, None, scopes)
    with ExitStack() as stack:
        stack.enter_context(_aliased(scopes.pop(None, []), group))
        for lender, slots in scopes.items():
            _alias_during_calls(lender, slots, group, stack)  # type: ignore[arg-type]
        yield {module for slots in scopes.values() for module, *_ in slots}


def _collect(module: nn.Module, lender: nn.Module | None, scopes: dict[nn.Module | None, list[Slot]]) -> None:
    if hasattr(type(module), "unshard"):  # a unit of FSDP2
        lender = module
    placements = placements_of(module)
    for key, parameter in module._parameters.items():
        holders = placements[key].holders if key in placements else _EVERYONE
        if parameter is not None and holders:
            resident = getattr(parameter, "ds_persist", True) and parameter.shape == getattr(
                parameter, "ds_shape", parameter.shape
            )
            scopes.setdefault(lender if resident else module, []).append((module, key, holders))
    if is_foreign(module):  # a tensor set from outside, such as an encoder's output, is replicated too
        given = [(module, key, _EVERYONE) for key, value in vars(module).items() if isinstance(value, Tensor)]
        scopes.setdefault(None, []).extend(given)
    for child in module.children():
        _collect(child, lender, scopes)


def _alias_during_calls(lender: nn.Module, slots: list[Slot], group: Group, outer: ExitStack) -> None:
    call = outer.enter_context(ExitStack())
    # Last in and first out, so that these run within the lender's own hooks.
    before = lender.register_forward_pre_hook(lambda *_: call.enter_context(_aliased(slots, group)))
    after = lender.register_forward_hook(lambda *_: call.close(), prepend=True)
    outer.callback(before.remove)
    outer.callback(after.remove)


@contextmanager
def _aliased(slots: list[Slot], group: Group) -> Iterator[None]:
    slots = [
        (module, key, holders)
        for module, key, holders in dict.fromkeys(slots)
        if torch.is_grad_enabled() and getattr(module, key).requires_grad
    ]
    bucket = _Bucket(group)
    originals = [getattr(module, key) for module, key, _ in slots]
    # Autograd runs later nodes first, so every deposit is made before the first withdrawal.
    aliases = [_Withdraw.apply(x, bucket, i) for i, x in enumerate(originals)]
    for i, (module, key, holders) in enumerate(slots):
        # An attribute hides the parameter, and ZeRO-3 still finds the real one in `named_parameters()`.
        vars(module)[key] = aliases[i] = _Deposit.apply(aliases[i], bucket, i, holders)
    try:
        yield
    finally:
        for (module, key, _), original, alias in zip(slots, originals, aliases, strict=True):
            if key in module._parameters:
                del vars(module)[key]
            elif vars(module).get(key) is alias:
                vars(module)[key] = original


class _Bucket:
    """Partial gradients that wait to be summed in one message."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.partial: dict[int, tuple[Tensor, Holders]] = {}
        self.summed: dict[int, Tensor] = {}

    def withdraw(self, index: int) -> Tensor:
        if index in self.partial:
            self._sum()
        return self.summed.pop(index)

    def _sum(self) -> None:
        for sets in sorted({holders.sets for _, holders in self.partial.values()}):
            grads = {i: grad for i, (grad, holders) in self.partial.items() if holders.sets == sets}
            message = torch.cat([grad.flatten() for grad in grads.values()])
            message = message.to(torch.promote_types(message.dtype, torch.float32))
            with labelled("replicated gradients: sum"):
                total = sum_over(self.partial[next(iter(grads))][1], message, self.group.process_group)
            parts = total.split([grad.numel() for grad in grads.values()])
            for (index, grad), part in zip(grads.items(), parts, strict=True):
                self.summed[index] = part.view_as(grad).clone()
        self.partial.clear()


class _Deposit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bucket: _Bucket, index: int, holders: Holders) -> Tensor:
        ctx.bucket, ctx.index, ctx.holders = bucket, index, holders
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.bucket.partial[ctx.index] = grad, ctx.holders
        return grad, None, None, None


class _Withdraw(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bucket: _Bucket, index: int) -> Tensor:
        ctx.bucket, ctx.index = bucket, index
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.bucket.withdraw(ctx.index), None, None
