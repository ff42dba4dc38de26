"""What the slices of a row leave for later ones: keys, values, what a sublayer extends, and scans' states."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stretto.overlap.slices import Past, Slice, State, by_token, states_in
from stretto.runtime.private import is_tracing, is_transforming


class History:
    """For a pass that runs each step on all slices in turn. It is plain autograd."""

    def __init__(self, slices: Sequence[Slice]) -> None:
        self.longest = max((slice.earlier for slice in slices), default=0)
        self.past: tuple[Tensor, ...] = ()
        self.present: tuple[Tensor, ...] = ()
        self.states: tuple[State, ...] = ()
        self.buffers: list[Tensor] = []  # that `past` is the start of, if it has been joined

    def read(self, step: int, slice: Slice) -> Past:
        """The values of the `slice.earlier` tokens before the slice, and the states after them."""
        if not slice.earlier:
            self.past, self.states, self.buffers = (), (), []
        elif all(len(x) >= slice.earlier for x in self.present):
            self.past, self.buffers = tuple(x[-slice.earlier :] for x in self.present), []
        elif is_tracing() or is_transforming() or not torch.is_grad_enabled():
            self.past = tuple(torch.cat(pair) for pair in zip(self.past, self.present, strict=False))
        else:
            # Each slice keeps its past for backward. As copies they would grow with the square of the slices.
            self.buffers = self.buffers or [self._buffer_with(x) for x in self.past]
            self.past = tuple(map(_Append.apply, self.buffers, self.past, self.present))
        return *self.past, *self.states

    def write(self, step: int, slice: Slice, present: Past) -> None:
        self.present, self.states = by_token(present), states_in(present)

    def _buffer_with(self, start: Tensor) -> Tensor:
        buffer = start.new_empty(self.longest, *start.shape[1:])
        buffer[: len(start)] = start.detach()
        return buffer


class _Append(torch.autograd.Function):
    """`cat([past, present])` in a buffer that starts with the values of `past`."""

    @staticmethod
    def forward(ctx: Any, buffer: Tensor, past: Tensor, present: Tensor) -> Tensor:
        ctx.lengths = [len(past), len(present)]
        buffer[len(past) : sum(ctx.lengths)] = present
        return _unversioned(buffer[: sum(ctx.lengths)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.split(ctx.lengths)


def _unversioned(x: Tensor) -> Tensor:
    """The same memory with a version of its own, so that writing later tokens does not count as a change."""
    return x.data


class StoredHistory(History):
    """For a chain of `slices` that each go through all steps, and back, in an autograd graph of their own.

    Values lie in one buffer for the whole chain, and their gradients are summed in another. A state has a
    store of its own at each cut. The graphs must run backward from the last slice to the first, each with its
    `take_roots()` among its roots.
    """

    def __init__(self, slices: Sequence[Slice]) -> None:
        super().__init__(slices)
        self.starts: dict[Slice, int] = {}
        self.tokens = 0  # that later slices can read
        for slice in slices:
            self.starts[slice] = self.tokens
            self.tokens += len(slice) if slice.leaves_past else 0
        self.stores: dict[int, list[_Store]] = {}  # by step, then by call of the context
        self.state_stores: dict[tuple[int, int], list[_Store]] = {}  # by step and cut, then by call
        self.roots: list[tuple[_Store, Tensor]] = []

    def read(self, step: int, slice: Slice) -> Past:
        if not slice.earlier:
            return ()
        start = self.starts[slice]
        values = [store.read(start - slice.earlier, start) for store in self.stores.get(step, ())]
        return *values, *(State(store.read(0, 1)) for store in self.state_stores.get((step, start), ()))

    def write(self, step: int, slice: Slice, present: Past) -> None:
        start = self.starts[slice]
        self._write(self.stores.setdefault(step, []), self.tokens, start, by_token(present))
        if states := [state.values for state in states_in(present)]:
            self._write(self.state_stores.setdefault((step, start + len(slice)), []), 1, 0, states)

    def take_roots(self) -> list[Tensor]:
        """Ends a graph. Backward from these empty tensors brings in the gradients that later slices left."""
        roots, self.roots = self.roots, []
        for store, _ in roots:
            store.written = None
        return [root for _, root in roots]

    def _write(self, stores: "list[_Store]", length: int, start: int, values: Sequence[Tensor]) -> None:
        stores += [_Store(x, length) for x in values[len(stores) :]]
        for store, x in zip(stores, values, strict=False):
            written = _Write.apply(store, start, x)
            if written.requires_grad:
                store.written = written
                self.roots.append((store, written))


class _Store:
    """One tensor of one step: its values for all tokens of a chain, or its state at one cut."""

    def __init__(self, like: Tensor, tokens: int) -> None:
        self.values = like.new_empty(tokens, *like.shape[1:])
        self.gradients: Tensor | None = None
        self.written: Tensor | None = None  # the last write's handle, if that is in the present graph

    def read(self, start: int, stop: int) -> Tensor:
        return _Read.apply(self, start, stop, self._handle())

    def _handle(self) -> Tensor:
        """An autograd edge that makes that write's backward wait for a read's."""
        if self.written is not None:
            return self.written
        return self.values.new_empty(0).requires_grad_(self.values.is_floating_point())

    def summed_gradients(self) -> Tensor:
        if self.gradients is None:  # hundreds of slices may add to them, too many for bf16
            wide = torch.promote_types(self.values.dtype, torch.float32)
            self.gradients = torch.zeros_like(self.values, dtype=wide)
        return self.gradients


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, store: _Store, start: int, stop: int, handle: Tensor) -> Tensor:
        ctx.store, ctx.tokens = store, slice(start, stop)
        return _unversioned(store.values[start:stop])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.store.summed_gradients()[ctx.tokens].add_(grad)
        return None, None, None, None


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, store: _Store, start: int, x: Tensor) -> Tensor:
        ctx.store, ctx.tokens = store, slice(start, start + len(x))
        store.values[ctx.tokens] = x
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, handle: Tensor) -> tuple[None, None, Tensor]:
        grad = ctx.store.summed_gradients()[ctx.tokens].to(handle.dtype, copy=True)
        if len(grad) == len(ctx.store.values):  # as for a state: no other slice has a part in them
            ctx.store.gradients = None
        return None, None, grad
