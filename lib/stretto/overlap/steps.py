"""One step of the residual stream on one slice: plain, recomputed or compiled."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stretto.comm import Partial
from stretto.overlap.carried import Carried, Tensors, attended_among
from stretto.overlap.gradients import QueuedWeight
from stretto.overlap.scope import Loan, step_scope
from stretto.overlap.slices import Context, Past, Slice
from stretto.runtime.private import expect_other_sizes

RECOMPUTE = ("none", "cheap", "full")
# Attention with dropout is not among them: to skip it would shift the masks of all later dropout.
_MATMULS = ("aten::mm", "aten::addmm", "aten::_scaled_mm", "stretto::matmul")
_COSTLY = (*_MATMULS, "stretto::attention", "stretto::attention_continued", "stretto::delta_rule")


type Update = Callable[[Tensor, Context], Partial]


class Step(NamedTuple):
    """h <- stream_scale(h + dropout(scale * post_norm(update(norm(h)))))"""

    norm: Callable[[Tensor], Tensor] | None
    update: Update
    dropout: float
    modules: tuple[nn.Module, ...]  # all that its functions call
    post_norm: Callable[[Tensor], Tensor] | None = None
    scale: float = 1.0
    stream_scale: Callable[[Tensor], Tensor] | None = None
    reads: tuple[Carried, ...] = ()  # what the update finds in `context.received`
    writes: tuple[Carried, ...] = ()  # and what it gives to `context.hand_on`
    # The part of the update before a sum over the ranks. It returns this rank's terms, `[tokens, n]`.
    before_sum: Update | None = None

    @property
    def attended(self) -> str | None:
        """The name of its keys and values, if it shares them with other steps."""
        return attended_among(self.reads + self.writes)


class Given(NamedTuple):
    """What a step gets for its context, beside the past."""

    received: Tensors = ()
    summed: Tensors = ()  # if `before_sum` has run: the sum, and what it has handed on


NOTHING = Given()


class StepResult(NamedTuple):
    y: Tensor  # with a `stream_scale`, the whole residual stream
    h: Any  # on one rank, the residual stream that the step has read, if it has had to add that up
    present: Past  # this slice's part of what later slices need
    losses: tuple[Tensor, ...]  # auxiliary losses that every rank has computed
    loss_terms: tuple[Tensor, ...]  # and those of which each rank has a term
    handed: Tensors = ()  # to later steps


@dataclass(frozen=True)
class Runner:
    """Steps hold no collective, so recomputing one repeats none and the compiler never meets one."""

    recompute: str = "none"
    backend: str | None = None  # of torch.compile
    random: bool = True  # False promises that no step draws random numbers, which a CUDA graph needs

    def __call__(
        self,
        step: Step,
        x: Tensor,
        h: Tensor | None,
        slice: Slice,
        past: Past,
        loans: Sequence[Loan] = (),
        given: Given = NOTHING,
    ) -> StepResult:
        """Takes x, or on one rank the previous y and the h to add it to."""
        if self.backend is None:
            # The scope lies within the checkpoint, so that a recomputation enters it again.
            update = functools.partial(_update_in_scope, loans)
            with _casting_anew(x) if self.recompute == "cheap" else nullcontext():
                return StepResult(*_run(self.recompute, self.random, update, step, x, h, slice, past, given))
        # What only a schedule reads is left out: the names of carried values differ from block to block.
        step = Step(*map(_unbound, step._replace(reads=(), writes=(), before_sum=None)))
        if h is not None and not h.dim():  # so that the first block needs no code of its own
            h = torch.zeros_like(x, requires_grad=x.requires_grad)
        lent = (x for loan in loans for x in _by_token(loan.stand_in))
        _mark_lengths(slice, x, h, *past, *given.received, *given.summed, *lent)
        with step_scope(step.modules, loans):
            return StepResult(
                *_compiled(self.backend)(self.recompute, True, _update, step, x, h, slice, past, given)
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


def _update(step: Step, x: Tensor, slice: Slice, past: Past, given: Given) -> tuple[Any, ...]:
    context = slice.context(past)
    context.received, context.summed = given
    y = result_of(step, x, context)
    y = y if step.scale == 1 else y * step.scale
    y = F.dropout(y, step.dropout) if step.dropout else y
    y = y if step.stream_scale is None else step.stream_scale(x + y)
    # Compiled code would make and add a gradient of zeros for every result that nobody reads.
    # A step that leaves nothing never looks at `leaves_past`, and so is compiled once for both values.
    present = context.present if context.present and slice.leaves_past else ()
    return y, present, context.losses, context.loss_terms, context.handed


def result_of(step: Step, x: Tensor, context: Context) -> Tensor:
    """The update between its two norms."""
    y = step.update(x if step.norm is None else step.norm(x), context).term
    return y if step.post_norm is None else step.post_norm(y)


def _update_in_scope(loans: Sequence[Loan], step: Step, *arguments: Any) -> tuple[Any, ...]:
    with step_scope(step.modules, loans):
        return _update(step, *arguments)


def _is_costly(context: Any, op: Any, *arguments: Any, **options: Any) -> bool:
    return op.name() in _COSTLY


_keep_costly = functools.partial(create_selective_checkpoint_contexts, _is_costly)


def _casting_anew(x: Tensor) -> AbstractContextManager[Any]:
    """A selective recomputation must repeat each op, but autocast casts a weight for its first slice only."""
    device = x.device.type
    if x.is_meta or not torch.is_autocast_enabled(device):
        return nullcontext()
    return torch.autocast(device, torch.get_autocast_dtype(device), cache_enabled=False)


def _unbound(function: Any) -> Any:
    """torch 2.11 does not guard on which method it was given, and would run one step's code for another."""
    is_method = isinstance(function, MethodType)
    return functools.partial(function.__func__, function.__self__) if is_method else function


def _by_token(stand_in: Any) -> tuple[Any, ...]:
    return (stand_in.grad_slot, stand_in.x_slot) if isinstance(stand_in, QueuedWeight) else (stand_in,)


def _mark_lengths(slice: Slice, *by_token: Any) -> None:
    """Tell the compiler which sizes will change."""
    expect_other_sizes(slice.offsets, 1)
    if slice.varies:
        for table in slice.tables.values():
            expect_other_sizes(table, 1)
        for x in (slice.positions, *by_token):
            if isinstance(x, Tensor):
                expect_other_sizes(x, 0)
