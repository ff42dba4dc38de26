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

RECOMPUTE = ("none", "cheap", "full")


class Step(NamedTuple):
    """h <- h + dropout(update(norm(h)))"""

    norm: Callable[[Tensor], Tensor] | None
    update: Callable[[Tensor, Context], Partial]
    dropout: float
    sublayers: tuple[nn.Module, ...] = ()  # those that the update calls


Runner = Callable[[Step, Tensor, Slice, Past, bool], tuple[Tensor, Past]]


def run_plainly(step: Step, x: Tensor, slice: Slice, past: Past, whole: bool) -> tuple[Tensor, Past]:
    """The update's term, or with `whole` (one rank) the new h; and what later slices need."""
    context = slice.context(past)
    y = step.update(x if step.norm is None else step.norm(x), context).term
    if whole:
        y = x + (F.dropout(y, step.dropout) if step.dropout else y)
    return y, context.present


def _is_costly(context: Any, op: Any, *arguments: Any, **options: Any) -> bool:
    if op is torch.ops.stretto.attention.default:
        # Skipping attention that draws random numbers would shift the masks of all later dropout.
        return not arguments[-1]
    return op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten._scaled_mm.default)


_keep_products = functools.partial(create_selective_checkpoint_contexts, _is_costly)


def _run_cheap(*arguments: Any) -> tuple[Tensor, Past]:
    return checkpoint(run_plainly, *arguments, use_reentrant=False, context_fn=_keep_products)


def _run_full(*arguments: Any) -> tuple[Tensor, Past]:
    return checkpoint(run_plainly, *arguments, use_reentrant=False)


def _unbound(function: Any) -> Any:
    """torch 2.11 does not guard on which method it was given, and would run one step's code for another."""
    is_method = isinstance(function, MethodType)
    return functools.partial(function.__func__, function.__self__) if is_method else function


@functools.cache
def runner(recompute: str, backend: str | None) -> Runner:
    """Steps hold no collective, so recomputing one repeats none and the compiler never meets one."""
    run: Any = {"none": run_plainly, "cheap": _run_cheap, "full": _run_full}[recompute]
    if backend is None:
        return run
    # Weights are inputs of the compiled code, so all blocks of one kind share it.
    compiled = torch.compile(run, backend=backend, dynamic=False)

    def run_compiled(step: Step, x: Tensor, slice: Slice, past: Past, whole: bool) -> tuple[Tensor, Past]:
        step = step._replace(norm=_unbound(step.norm), update=_unbound(step.update))
        torch._dynamo.maybe_mark_dynamic(slice.offsets, 1)
        # One variant for each kind of step, size of slice and mode soon passes the default of 8.
        with torch._dynamo.config.patch(recompile_limit=128):
            return compiled(step, x, slice, past, whole)

    return run_compiled
