"""The weight-gradient queue: the one route by which the trainer makes a weight's gradient.

Nothing in a backward pass waits for a weight's gradient, `grad.T @ x`. So a linear layer only hands the two
factors to the queue, which multiplies them into the fp32 sum when an exchange needs hiding.

Compiled code reuses the memory of whatever it does not return, so the factors must be its results. They are
returned as the gradients of two empty inputs, the slots, whose own backward puts them in the queue. That
is plain autograd, and works alike whether the step is compiled, recomputed or neither.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.ops.linear import linear
from stretto.ops.matmul import add_weight_gradient_
from stretto.runtime.private import labelled


class QueuedWeight(NamedTuple):
    """Stands in for a weight `[out, in]`, stacked from `parts`, in one matmul on one slice."""

    parts: tuple[Tensor, ...]
    grad_slot: Tensor  # [tokens, out]
    x_slot: Tensor  # [tokens, in]

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.parts[0] if len(self.parts) == 1 else torch.cat(self.parts)
        return _LinearIntoSlots.apply(x, weight, bias, self.grad_slot, self.x_slot)


class Task(NamedTuple):
    cost: float  # multiply-adds, over all ranks
    run: Callable[[], None]
    parameters: Sequence[Tensor] = ()  # whose sums it adds to


class WeightGradients:
    """Adds each parameter's gradients to its tensor in `sums`, and leaves `parameter.grad` empty.

    The gradient of a parameter that several ranks hold stays partial, for the owner of the sums to complete
    once a step. `scale` is the gradient that backward is going to give the summed loss. Unless it `defers`,
    autograd makes every gradient, and the queue only collects them.
    """

    def __init__(self, sums: dict[Tensor, Tensor], scale: Tensor, defers: bool = True) -> None:
        self.sums, self.scale, self.defers = sums, scale, defers
        self.carry = False  # whether another forward pass follows, to which some of the work may be left
        self.on_complete: Callable[[Tensor], None] | None = None  # told when a pass is all in a sum
        self.tasks: deque[Task] = deque()
        self.credit = 0.0
        self.hooks = [parameter.register_post_accumulate_grad_hook(self._collect) for parameter in sums]

    @property
    def backlog(self) -> float:
        return sum(task.cost for task in self.tasks)

    def stand_in(self, parts: Sequence[Tensor], tokens: int, size: int, defer: bool) -> QueuedWeight:
        """For a weight of `size` values over all ranks. Unless `defer`, its matmul follows the step."""

        def enqueue(grad: Tensor, x: Tensor) -> None:
            self.tasks.append(Task(tokens * size, partial(self._multiply, parts, grad, x), parts))
            if not defer:
                self.flush()

        return QueuedWeight(tuple(part.detach() for part in parts), *_Slots.apply(enqueue, tokens, *parts))

    def rows(self, table: Tensor, ids: Tensor) -> Tensor:
        """`table[ids]`, whose gradient goes to those rows of the sum. A dense one costs the whole table."""
        return _Rows.apply(table, ids, self.sums[table])

    def work(self, amount: float) -> None:
        """Run the oldest tasks, for about `amount`. The next call makes up for the difference."""
        self.credit += amount
        while self.tasks and self.tasks[0].cost <= 2 * max(self.credit, 0):
            self.credit -= self._run_next()

    def flush(self) -> None:
        while self.tasks:
            self._run_next()
        self.credit = 0.0

    def take(self) -> list[Task]:
        """Empty the queue, for a caller that runs the tasks when it sees fit."""
        tasks, self.tasks = list(self.tasks), deque()
        return tasks

    def close(self) -> None:
        """Give the gradients back to autograd. Until then the parameters keep the sums alive."""
        for hook in self.hooks:
            hook.remove()

    def _run_next(self) -> float:
        task = self.tasks.popleft()
        task.run()
        return task.cost

    @torch.no_grad()
    def _multiply(self, parts: Sequence[Tensor], grad: Tensor, x: Tensor) -> None:
        with labelled("weight gradient"):
            for part, columns in zip(parts, grad.split([len(part) for part in parts], 1), strict=True):
                add_weight_gradient_(self.sums[part], columns, x)

    def _collect(self, parameter: Tensor) -> None:
        """Autograd calls this once a pass, after all uses of the parameter, with or without a gradient."""
        grad, parameter.grad = parameter.grad, None
        if grad is not None:
            _add(self.sums[parameter], grad)
        if self.on_complete:  # its matmuls are ahead of this in the queue
            self.tasks.append(Task(0, partial(self.on_complete, parameter)))
            self.work(0)


class _Slots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, enqueue: Any, tokens: int, *parts: Tensor) -> tuple[Tensor, ...]:
        ctx.enqueue = enqueue
        widths = sum(len(part) for part in parts), parts[0].shape[1]
        return tuple(parts[0].new_empty_strided((tokens, width), (0, 0)) for width in widths)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, x: Tensor) -> tuple[None, ...]:
        ctx.enqueue(grad.detach(), x.detach())  # detached, so that the queue keeps no graph alive
        return (None,) * len(ctx.needs_input_grad)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, total: Tensor) -> Tensor:
        ctx.ids, ctx.total = ids, total
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        _add_rows(ctx.total, ctx.ids, grad)
        return None, None, None


class _LinearIntoSlots(torch.autograd.Function):
    """No op, so that the compiler still sees torch's own matmul and fuses around it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *slots: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        return dx, None, grad.sum(0) if ctx.needs_input_grad[2] else None, grad, x


def _add(total: Tensor, grad: Tensor) -> None:
    if grad.is_sparse:  # adding it as it is would coalesce it, and make the host wait for the number of rows
        _add_rows(total, grad._indices()[0], grad._values())
    else:
        total.add_(grad)


def _add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> None:
    """On each device, by the kernel that adds a repeated id's rows in a fixed order."""
    if total.is_cuda:
        total.index_put_((ids,), rows.to(total.dtype), accumulate=True)
    else:
        total.index_add_(0, ids, rows.to(total.dtype))
