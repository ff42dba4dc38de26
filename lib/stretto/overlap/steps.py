"""One step of the residual stream on one slice: plain, recomputed or compiled."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stretto.comm import Partial
from stretto.overlap.slices import Context, Past, Slice
from stretto.runtime.private import expect_other_sizes

RECOMPUTE = ("none", "cheap", "full")
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::_scaled_mm", "stretto::product")


class Step(NamedTuple):
    """h <- h + dropout(update(norm(h)))"""

    norm: Callable[[Tensor], Tensor] | None
    update: Callable[[Tensor, Context], Partial]
    dropout: float
    sublayers: tuple[nn.Module, ...] = ()  # those that the update calls


# Takes x, or on one rank the previous y and the h to add it to. Returns y, that sum or None, and what later
# slices need.
Runner = Callable[[Step, Tensor, Tensor | None, Slice, Past], tuple[Tensor, Any, Past]]


def _update(step: Step, x: Tensor, slice: Slice, past: Past) -> tuple[Tensor, Past]:
    context = slice.context(past)
    y = step.update(x if step.norm is None else step.norm(x), context).term
    y = F.dropout(y, step.dropout) if step.dropout else y
    # Compiled code would make and add a gradient of zeros for every result that nobody reads.
    return y, context.present if slice.leaves_past else ()


def _is_costly(context: Any, op: Any, *arguments: Any, **options: Any) -> bool:
    if op is torch.ops.stretto.attention.default:
        # Skipping attention that draws random numbers would shift the masks of all later dropout.
        return not arguments[-1]
    return op.name() in _PRODUCTS


_keep_products = functools.partial(create_selective_checkpoint_contexts, _is_costly)


def _update_cheap(*arguments: Any) -> tuple[Tensor, Past]:
    return checkpoint(_update, *arguments, use_reentrant=False, context_fn=_keep_products)


def _update_full(*arguments: Any) -> tuple[Tensor, Past]:
    return checkpoint(_update, *arguments, use_reentrant=False)


def _unbound(function: Any) -> Any:
    """torch 2.11 does not guard on which method it was given, and would run one step's code for another."""
    is_method = isinstance(function, MethodType)
    return functools.partial(function.__func__, function.__self__) if is_method else function


def _mark_lengths(slice: Slice, *by_token: Tensor | None) -> None:
    """Tell the compiler which sizes will change."""
    expect_other_sizes(slice.offsets, 1)
    if slice.varies:
        for table in slice.tables.values():
            expect_other_sizes(table, 1)
        for x in (slice.positions, *by_token):
            if x is not None:
                expect_other_sizes(x, 0)


@functools.cache
def runner(recompute: str, backend: str | None) -> Runner:
    """Steps hold no collective, so recomputing one repeats none and the compiler never meets one."""
    update: Any = {"none": _update, "cheap": _update_cheap, "full": _update_full}[recompute]

    def run(step: Step, x: Tensor, h: Tensor | None, slice: Slice, past: Past) -> Any:
        # Adding here lets the compiler fuse the sum with the norm. A checkpoint keeps the sum alone.
        h = None if h is None else h + x
        y, present = update(step, x if h is None else h, slice, past)
        return y, h, present

    if backend is None:
        return run
    # Weights are inputs of the compiled code, so all blocks of one kind share it.
    compiled = torch.compile(run, backend=backend, dynamic=False)

    def run_compiled(step: Step, x: Tensor, h: Tensor | None, slice: Slice, past: Past) -> Any:
        step = step._replace(norm=_unbound(step.norm), update=_unbound(step.update))
        if h is not None and not h.dim():  # so that the first block needs no code of its own
            h = torch.zeros_like(x, requires_grad=x.requires_grad)
        _mark_lengths(slice, x, h, *past)
        return compiled(step, x, h, slice, past)

    return run_compiled


run_plainly = runner("none", None)
