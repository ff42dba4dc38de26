"""One step of the residual stream on one slice: plain, recomputed or compiled."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stretto.comm import Partial
from stretto.overlap.gradients import QueuedWeight
from stretto.overlap.scope import Loan, step_scope
from stretto.overlap.slices import Context, Past, Slice
from stretto.runtime.private import expect_other_sizes

RECOMPUTE = ("none", "cheap", "full")
# Attention with dropout is not among them: to skip it would shift the masks of all later dropout.
_MATMULS = ("aten::mm", "aten::addmm", "aten::_scaled_mm", "stretto::matmul")
_COSTLY = (*_MATMULS, "stretto::attention", "stretto::attention_continued")


class Step(NamedTuple):
    """h <- h + dropout(update(norm(h)))"""

    norm: Callable[[Tensor], Tensor] | None
    update: Callable[[Tensor, Context], Partial]
    dropout: float
    modules: tuple[nn.Module, ...]  # all that the norm and the update call


class StepResult(NamedTuple):
    y: Tensor
    h: Any  # on one rank, the residual stream that y is to be added to
    present: Past  # this slice's part of what later slices need
    losses: tuple[Tensor, ...]  # auxiliary losses that every rank has computed
    loss_terms: tuple[Tensor, ...]  # and those of which each rank has a term


@dataclass(frozen=True)
class Runner:
    """Steps hold no collective, so recomputing one repeats none and the compiler never meets one."""

    recompute: str = "none"
    backend: str | None = None  # of torch.compile
    random: bool = True  # False promises that no step draws random numbers, which a CUDA graph needs

    def __call__(
        self, step: Step, x: Tensor, h: Tensor | None, slice: Slice, past: Past, loans: Sequence[Loan] = ()
    ) -> StepResult:
        """Takes x, or on one rank the previous y and the h to add it to."""
        if self.backend is None:
            # The scope lies within the checkpoint, so that a recomputation enters it again.
            update = functools.partial(_update_in_scope, loans)
            return StepResult(*_run(self.recompute, self.random, update, step, x, h, slice, past))
        step = step._replace(norm=_unbound(step.norm), update=_unbound(step.update))
        if h is not None and not h.dim():  # so that the first block needs no code of its own
            h = torch.zeros_like(x, requires_grad=x.requires_grad)
        queued = [loan.stand_in for loan in loans if isinstance(loan.stand_in, QueuedWeight)]
        _mark_lengths(slice, x, h, *past, *(slot for w in queued for slot in (w.grad_slot, w.x_slot)))
        with step_scope(step.modules, loans):
            return StepResult(
                *_compiled(self.backend)(self.recompute, True, _update, step, x, h, slice, past)
            )


def _run(
    recompute: str, random: bool, update: Any, step: Step, x: Tensor, h: Tensor | None, *rest: Any
) -> tuple[Any, ...]:
    # Adding here lets the compiler fuse the sum with the norm. A checkpoint keeps the sum alone.
    if h is not None:
        x = h = h + x
    if recompute == "none":
        y, *others = update(step, x, *rest)
    else:
        options: dict[str, Any] = {"context_fn": _keep_costly} if recompute == "cheap" else {}
        y, *others = checkpoint(
            update, step, x, *rest, use_reentrant=False, preserve_rng_state=random, **options
        )
    return y, h, *others


@functools.cache
def _compiled(backend: str) -> Callable[..., Any]:
    """Weights are inputs of the compiled code, so all blocks of one kind share it."""
    return torch.compile(_run, backend=backend, dynamic=False)


def _update(step: Step, x: Tensor, slice: Slice, past: Past) -> tuple[Any, ...]:
    context = slice.context(past)
    y = step.update(x if step.norm is None else step.norm(x), context).term
    y = F.dropout(y, step.dropout) if step.dropout else y
    # Compiled code would make and add a gradient of zeros for every result that nobody reads.
    # A step that leaves nothing never looks at `leaves_past`, and so is compiled once for both values.
    present = context.present if context.present and slice.leaves_past else ()
    return y, present, context.losses, context.loss_terms


def _update_in_scope(loans: Sequence[Loan], step: Step, *arguments: Any) -> tuple[Any, ...]:
    with step_scope(step.modules, loans):
        return _update(step, *arguments)


def _is_costly(context: Any, op: Any, *arguments: Any, **options: Any) -> bool:
    return op.name() in _COSTLY


_keep_costly = functools.partial(create_selective_checkpoint_contexts, _is_costly)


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
