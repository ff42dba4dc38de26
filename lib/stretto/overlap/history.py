"""What the slices of a row leave for later ones: keys and values, and whatever else a sublayer extends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stretto.overlap.slices import Past, Slice
from stretto.runtime.private import is_tracing, is_transforming


class History:
    """For a pass that runs each step on all slices in turn. It is plain autograd."""

    def __init__(self, slices: Sequence[Slice]) -> None:
        self.longest = max((slice.earlier for slice in slices), default=0)
        self.past: Past = ()
        self.present: Past = ()
        self.buffers: list[Tensor] = []  # that `past` is the start of, if it has been joined

    def read(self, step: int, slice: Slice) -> Past:
        """The values of the `slice.earlier` tokens before the slice."""
        if not slice.earlier:
            self.past, self.buffers = (), []
        elif all(len(x) >= slice.earlier for x in self.present):
            self.past, self.buffers = tuple(x[-slice.earlier :] for x in self.present), []
        elif is_tracing() or is_transforming() or not torch.is_grad_enabled():
            self.past = tuple(torch.cat(pair) for pair in zip(self.past, self.present, strict=False))
        else:
            # Each slice keeps its past for backward. As copies they would grow with the square of the slices.
            self.buffers = self.buffers or [self._buffer_with(x) for x in self.past]
            self.past = tuple(map(_Append.apply, self.buffers, self.past, self.present))
        return self.past

    def write(self, step: int, slice: Slice, present: Past) -> None:
        self.present = present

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

    Values lie in one buffer for the whole chain, and their gradients are summed in another. The graphs must
    run backward from the last slice to the first, each with its `take_roots()` among its roots.
    """

    def __init__(self, slices: Sequence[Slice]) -> None:
        super().__init__(slices)
        self.starts: dict[Slice, int] = {}
        self.tokens = 0  # that later slices can read
        for slice in slices:
            self.starts[slice] = self.tokens
            self.tokens += len(slice) if slice.leaves_past else 0
        self.stores: dict[int, list[_Store]] = {}  # by step, then by call of the context
        self.roots: list[Tensor] = []

    def read(self, step: int, slice: Slice) -> Past:
        start = self.starts[slice]
        stores = self.stores.get(step, ()) if slice.earlier else ()
        return tuple(_Read.apply(store, start - slice.earlier, start, store.handle()) for store in stores)

    def write(self, step: int, slice: Slice, present: Past) -> None:
        stores = self.stores.setdefault(step, [])
        stores += [_Store(x, self.tokens) for x in present[len(stores) :]]
        for store, x in zip(stores, present, strict=False):
            written = _Write.apply(store, self.starts[slice], x)
            if written.requires_grad:
                store.written = written
                self.roots.append(written)

    def take_roots(self) -> list[Tensor]:
        """Ends a graph. Backward from these empty tensors brings in the gradients that later slices left."""
        roots, self.roots = self.roots, []
        for stores in self.stores.values():
            for store in stores:
                store.written = None
        return roots


class _Store:
    """One tensor of one step, for all tokens of a chain."""

    def __init__(self, like: Tensor, tokens: int) -> None:
        self.values = like.new_empty(tokens, *like.shape[1:])
        self.gradients: Tensor | None = None
        self.written: Tensor | None = None  # the last write's handle, if that is in the present graph

    def handle(self) -> Tensor:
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
        return None, None, ctx.store.summed_gradients()[ctx.tokens].to(handle.dtype, copy=True)
