"""Summing the gradients of parameters that several ranks hold, where autograd makes them.

Within a block each rank sees only its share of the work, so a norm's weight, a LoRA factor or a
shared KV head gets a partial gradient. For one forward pass, such a parameter is replaced by an
alias whose backward sums over the group. The sum is inside autograd, so hooks, DDP and ZeRO see
it complete, and all aliases made together share one collective among their holders.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stretto.comm import Group
from stretto.comm.holders import Holders, sum_over
from stretto.nn.sharding import placements_of
from stretto.overlap.scope import Loan, lent
from stretto.runtime.private import labelled, own_parameters


class _Copy(NamedTuple):
    """A module's tensor that other ranks hold too."""

    module: nn.Module
    name: str
    holders: Holders


@contextmanager
def summed_gradients(roots: Iterable[nn.Module], group: Group) -> Iterator[set[nn.Module]]:
    """Within this context, the replicated parameters under `roots` get summed gradients.

    FSDP2 and ZeRO-3 lend parameters only for one module's call, so theirs are replaced for that
    call. Yields the modules that own such borrowed parameters.
    """
    if group.size == 1:
        yield set()
        return
    by_lender: dict[nn.Module | None, list[_Copy]] = {}
    for root in roots:
        for lender, copy in _copies(root, None, Holders(range(group.size))):
            by_lender.setdefault(lender, []).append(copy)
    with ExitStack() as stack:
        stack.enter_context(lent(_aliases(by_lender.pop(None, []), group)))
        for lender, copies in by_lender.items():
            assert lender is not None
            _alias_during_calls(lender, copies, group, stack)
        yield {copy.module for copies in by_lender.values() for copy in copies}


def is_alias(node: Any) -> bool:
    """Whether this autograd node is that of an alias."""
    return isinstance(getattr(node, "bucket", None), _Bucket)


def _copies(
    module: nn.Module, lender: nn.Module | None, everyone: Holders
) -> Iterator[tuple[nn.Module | None, _Copy]]:
    """Each copy under `module`, with the module during whose call alone it is there, if any."""
    if hasattr(type(module), "unshard"):  # a unit of FSDP2
        lender = module
    placements = placements_of(module)
    for name, parameter in own_parameters(module).items():
        holders = placements[name].holders if name in placements else everyone
        if parameter is not None and holders:
            whole = parameter.shape == getattr(parameter, "ds_shape", parameter.shape)
            resident = whole and getattr(parameter, "ds_persist", True)
            yield lender if resident else module, _Copy(module, name, holders)
    if torch.is_grad_enabled():  # a tensor set from outside, such as an encoder's output, is replicated too
        given = [name for name, value in vars(module).items() if isinstance(value, Tensor)]
        yield from ((None, _Copy(module, name, everyone)) for name in given)
    for child in module.children():
        yield from _copies(child, lender, everyone)


def _alias_during_calls(lender: nn.Module, copies: list[_Copy], group: Group, outer: ExitStack) -> None:
    call = outer.enter_context(ExitStack())
    # Last in and first out, so that these run within the lender's own hooks.
    before = lender.register_forward_pre_hook(lambda *_: call.enter_context(lent(_aliases(copies, group))))
    after = lender.register_forward_hook(lambda *_: call.close(), prepend=True)
    outer.callback(before.remove)
    outer.callback(after.remove)


def _aliases(copies: list[_Copy], group: Group) -> list[Loan]:
    if not torch.is_grad_enabled():
        return []
    copies = [copy for copy in dict.fromkeys(copies) if getattr(copy.module, copy.name).requires_grad]
    bucket = _Bucket(group)
    # Autograd runs later nodes first, so every deposit is made before the first withdrawal.
    withdrawn = [_Withdraw.apply(getattr(copy.module, copy.name), bucket, i) for i, copy in enumerate(copies)]
    return [
        Loan(copy.module, copy.name, _Deposit.apply(withdrawn[i], bucket, i, copy.holders))
        for i, copy in enumerate(copies)
    ]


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
        assert self.group.process_group is not None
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
