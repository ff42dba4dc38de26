"""The vocabulary-parallel head, fused with its loss.

Logits exist for one chunk of rows at a time. Each chunk is turned into its own gradient in place
and multiplied out at once, so the backward pass has only to scale what the forward pass left.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from stretto.errors import StrettoError
from stretto.ops import softmax
from stretto.ops.cpu import cross_entropy as cpu
from stretto.ops.derivatives import differentiate
from stretto.ops.dispatch import Fusion, autocast_like_linear, on_cpu
from stretto.ops.matmul import add_weight_gradient_, matmul
from stretto.ops.moves import SUM, move
from stretto.runtime.private import process_group_named

CUDA_ROWS = 4096  # in a chunk
_SMALL_VOCAB = 4096  # below this, a chunk takes more rows
CUDA_ALIGNMENT = 64  # cuBLAS is several times slower on a vocabulary such as 50257

_c10d = torch.ops._c10d_functional
fusion = Fusion()


class GradientSum(NamedTuple):
    """A promise of one backward pass that gives the loss the gradient `scale`, a scalar on the device.

    The forward pass can then add the weight's gradient to `total [v, hidden]`, and keep none.
    """

    total: Tensor
    scale: Tensor


class ExtraLogits(NamedTuple):
    """`values [..., columns]` to add to a few local logits, which lie in runs: [start, stop, start, ...]."""

    values: Tensor
    bounds: Sequence[int]

    def pairs(self, logits: Tensor, rows: slice = slice(None)) -> Iterator[tuple[Tensor, Tensor]]:
        """Each run's view of `logits`, with its view of these `rows` of the values."""
        runs = list(zip(self.bounds[::2], self.bounds[1::2], strict=True)) or [(0, 0)]
        values = self.values[rows].split([stop - start for start, stop in runs], -1)
        return ((logits[..., start:stop], own) for (start, stop), own in zip(runs, values, strict=True))

    def add_to_(self, logits: Tensor, rows: slice = slice(None)) -> None:
        for columns, values in self.pairs(logits, rows):
            columns.add_(values)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    first: int,
    group: ProcessGroup | None,
    into: GradientSum | None = None,
    extra: ExtraLogits | None = None,
    cap: float | None = None,
) -> Tensor:
    """The summed cross-entropy of `x @ weight.T + bias`: a scalar in at least fp32, equal on all ranks.

    x        [n, hidden], replicated, so its gradient is this rank's partial sum
    weight   [v, hidden], the local vocabulary, from id `first`; `v` may differ between ranks, or be 0
    bias     [v]
    targets  [n], ids in the whole vocabulary. Negative ones are ignored; too large ones cost infinity.
    extra    added to some logits. So a few rows of a frozen weight train without a gradient for all of it.
    cap      a soft cap: the logits z, with `extra`, become cap * tanh(z / cap)
    """
    if x.dim() != 2 or x.shape[1:] != weight.shape[1:] or targets.shape != x.shape[:1]:
        raise StrettoError(
            f"The head got input {list(x.shape)}, weight {list(weight.shape)} and targets "
            f"{list(targets.shape)}. Pass [tokens, hidden], [vocabulary, hidden] and [tokens]."
        )
    if not fusion.on:  # autograd then brings the weight's gradient to its sum
        return reference(x, weight, bias, targets, first, group, extra, cap)
    needs = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, weight, bias)]
    name = group.group_name if group is not None and group.size() > 1 else None
    if extra is not None:
        return _WithExtra.apply(x.to(weight.dtype), weight, bias, *extra, targets, first, name, needs, cap)
    if into is not None and needs[1]:
        return _Summing.apply(x, weight, bias, targets, first, name, [needs[0], False, needs[2]], cap, into)
    return _fused(x, weight, bias, targets, first, name, needs, cap)[0]


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    first: int,
    group: ProcessGroup | None,
    extra: ExtraLogits | None = None,
    cap: float | None = None,
) -> Tensor:
    """The same loss from all the logits at once, differentiable to any order."""
    logits = F.linear(x, weight, bias).to(softmax.wide(x.dtype))
    if extra:
        extra.add_to_(logits)
    # With one more column, an empty local vocabulary has a maximum.
    logits = F.pad(softmax.capped(logits, cap), (0, 1), value=-math.inf)
    peak = logits.detach().amax(1, keepdim=True)
    if group is not None:
        peak = _c10d.wait_tensor(_c10d.all_reduce(peak, "max", group.group_name))
    logits = logits - peak
    columns = _columns(targets, first, weight.shape[0])
    picked = logits.gather(1, columns.clamp(min=0)[:, None])[:, 0].where(columns >= 0, 0)
    total, picked = move(torch.stack([logits.exp().sum(1), picked]), SUM, group)
    return (total.log() - picked).where(targets >= 0, 0).sum()


def _columns(targets: Tensor, first: int, local_vocab: int) -> Tensor:
    """Each target's column among this rank's logits, or -1."""
    columns = targets.long() - first
    return columns.where((columns >= 0) & (columns < local_vocab), -1)


@torch.library.custom_op("stretto::linear_cross_entropy", mutates_args=())
def _fused(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    first: int,
    group: str | None,
    needs: Sequence[bool],
    cap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and its gradients for x, weight and bias; those that `needs` leaves out are empty."""
    return _by_chunks(x, weight, bias, targets, first, group, needs, cap, None)


def _by_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    first: int,
    group: str | None,
    needs: Sequence[bool],
    cap: float | None,
    into: GradientSum | None,
    extra: ExtraLogits | None = None,
    grad_extra: ExtraLogits | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    local_vocab = len(weight)
    columns = _columns(targets, first, local_vocab)
    weight, bias = _padded(weight, bias)
    loss, grad_x, grad_weight, grad_bias = _empty_results(x, weight, bias, targets, first, group, needs)
    for total in (loss, grad_bias) if len(x) else (loss, grad_bias, grad_weight):
        total.zero_()
    for rows, logits, (log_sums, picked) in _chunks(x, weight, bias, local_vocab, columns, group, extra, cap):
        counted = targets[rows] >= 0
        loss += (log_sums - picked).where(counted, 0).sum()
        if into or grad_extra or any(needs):  # an infinite sum leaves a row no gradient
            softmax.gradient_(logits, columns[rows], log_sums.where(counted, math.inf), cap)
        for own, grad in grad_extra.pairs(logits, rows) if grad_extra else ():
            grad.copy_(own)
        if needs[0]:
            matmul(logits, weight.T, out=grad_x[rows])
        if needs[1]:
            add_weight_gradient_(grad_weight, logits, x[rows], overwrite=rows.start == 0)
        if into:
            scaled = _times(x[rows], into.scale, x.dtype)
            # The sum has no rows for the padding. Its last few go apart, so that the rest keep a round size.
            round_size = local_vocab - local_vocab % _alignment(weight)
            for part in (slice(0, round_size), slice(round_size, local_vocab)):
                if part.stop > part.start:
                    add_weight_gradient_(into.total[part], logits[:, part], scaled)
        if needs[2]:
            grad_bias += logits.sum(0, dtype=grad_bias.dtype)
    return loss, grad_x, grad_weight[:local_vocab], grad_bias[:local_vocab]


@_fused.register_fake
def _empty_results(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    first: int,
    group: str | None,
    needs: Sequence[bool],
    cap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    wide = softmax.wide(x.dtype)
    return (
        x.new_empty((), dtype=wide),
        x.new_empty(x.shape if needs[0] else 0),
        x.new_empty(weight.shape if needs[1] else 0, dtype=wide),
        x.new_empty(weight.shape[0] if needs[2] else 0, dtype=wide),
    )


def _alignment(weight: Tensor) -> int:
    return CUDA_ALIGNMENT if weight.is_cuda else 1


def _padding(weight: Tensor) -> int:
    """Rows to add to the local vocabulary, so that it is not empty and its size suits the matmul."""
    alignment = _alignment(weight)
    return -len(weight) % alignment if len(weight) else alignment


def _padded(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    extra = _padding(weight)
    if not extra:
        return weight, bias
    return F.pad(weight, (0, 0, 0, extra)), None if bias is None else F.pad(bias, (0, extra))


def chunk_rows(cuda: bool, vocab_size: int | None) -> int:
    """The rows in a chunk. A group passes no size: its local vocabularies differ, and all must cut alike."""
    rows = CUDA_ROWS if cuda else cpu.CHUNK_ROWS
    return rows * max(1, _SMALL_VOCAB // vocab_size) if vocab_size else rows


def _chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    local_vocab: int,
    columns: Tensor,
    group: str | None,
    extra: ExtraLogits | None,
    cap: float | None,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's rows, its logits (in a buffer that is reused) and its statistics over all ranks."""
    size = chunk_rows(x.is_cuda, None if group else len(weight))
    starts = range(0, len(x), size)
    # In a group, stay one chunk ahead, so that its matmul hides the previous chunk's collective.
    buffers = [x.new_empty(min(size, len(x)), len(weight)) for _ in starts[: 2 if group else 1]]
    started: deque[tuple[slice, Tensor, Tensor]] = deque()
    for index, start in enumerate(starts):
        rows = slice(start, start + size)
        logits = matmul(x[rows], weight, bias, out=buffers[index % len(buffers)][: len(x) - start])
        if extra:
            extra.add_to_(logits, rows)
        logits[:, local_vocab:].fill_(-math.inf)
        found = softmax.statistics(logits, columns[rows], cap)
        if group:
            found = _start_gathering(found, group)
        started.append((rows, logits, found))
        while len(started) >= (1 if start == starts[-1] else len(buffers)):
            rows, logits, found = started.popleft()
            # Only one rank has the target's logit, so log-sum-exp merges that too.
            yield rows, logits, _c10d.wait_tensor(found).logsumexp(0) if group else found


def _start_gathering(x: Tensor, name: str) -> Tensor:
    """Every rank's `x`, stacked, as a sum with zeros.

    Two functional all-gathers in flight can corrupt the heap: Gloo's threads each store the finished
    collective's name without a lock, and only a name as short as an all-reduce's needs no allocation.
    """
    group = process_group_named(name)
    stacked = x.new_zeros(group.size(), *x.shape)
    stacked[group.rank()] = x
    return _c10d.all_reduce(stacked, "sum", name)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.first, ctx.group, ctx.computed, ctx.cap = inputs
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    x, weight, bias, targets, *gradients = ctx.saved_tensors
    needs = ctx.needs_input_grad[:3]
    found: list[Tensor | None]
    if grad is None:
        found = [None] * 3
    elif torch.is_grad_enabled() or any(n and not c for n, c in zip(needs, ctx.computed, strict=True)):
        group = process_group_named(ctx.group) if ctx.group else None
        loss = partial(reference, targets=targets, first=ctx.first, group=group, cap=ctx.cap)
        found = differentiate(loss, (x, weight, bias), grad, needs)
    else:
        found = [_scaled(g, grad, x.dtype) if n else None for g, n in zip(gradients, needs, strict=True)]
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


@on_cpu(cpu.scaled)
def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Scale a saved gradient in the backward pass. A kernel may overwrite it, if nothing needs it again."""
    return _times(gradient, scale, dtype)


def _times(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    # With a dimension the scale takes part in type promotion; without, CUDA would round it to bf16.
    return torch.mul(x, scale[None], out=torch.empty_like(x, dtype=dtype))


class _Summing(torch.autograd.Function):
    """Right only for the backward pass that `GradientSum` promises.

    The weight is an input all the same, so that its hooks tell when its gradient is complete.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        loss, grad_x, _, grad_bias = _by_chunks(x, *arguments)
        ctx.save_for_backward(grad_x, grad_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (grad_x, grad_bias), (for_x, _, for_bias, *rest) = ctx.saved_tensors, ctx.needs_input_grad
        dx = _scaled(grad_x, grad, grad_x.dtype) if for_x else None
        return dx, None, _scaled(grad_bias, grad, grad_x.dtype) if for_bias else None, *[None] * len(rest)


class _WithExtra(torch.autograd.Function):
    """The loss with `ExtraLogits`. It has a first derivative only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        weight, bias, values, bounds, targets, first, group, needs, cap = arguments
        extra, grad_extra = ExtraLogits(values, bounds), ExtraLogits(torch.empty_like(values), bounds)
        wanted = grad_extra if ctx.needs_input_grad[3] else None
        with torch.autocast(x.device.type, enabled=False):
            loss, *gradients = _by_chunks(
                x, weight, bias, targets, first, group, needs, cap, None, extra, wanted
            )
        ctx.save_for_backward(*gradients, grad_extra.values)
        ctx.dtypes = x.dtype, x.dtype, x.dtype, values.dtype
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.saved_tensors, ctx.dtypes, ctx.needs_input_grad[:4], strict=True)
        found = [_times(saved, grad, dtype) if needed else None for saved, dtype, needed in wanted]
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


_fused.register_autograd(_backward, setup_context=_save)
autocast_like_linear("linear_cross_entropy")
