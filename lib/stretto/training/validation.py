"""The loss over every target of a data set, once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Event
from typing import Any

import torch
from torch import Tensor

from stretto.comm.mesh import Mesh, host_sum
from stretto.data import Batch, Rows, validation_batches
from stretto.ops.attention_cuda import kernel_of
from stretto.training.graphs import Graphs


class Interrupted(Exception):
    """Raised on every rank at once."""


@torch.no_grad()
def mean_loss(
    summed_loss: Callable[[Sequence[Batch]], Tensor],
    rows: Rows,
    micro_batch: int,
    mesh: Mesh,
    stop: Event | None = None,
    at_once: int = 1,
) -> float:
    """`summed_loss` is given up to `at_once` micro-batches, as many on every replica.

    Raises `Interrupted` within one of its calls of `stop` being set on any rank.
    """
    total = torch.zeros((), dtype=torch.float64, device=mesh.device)
    batches = validation_batches(rows, micro_batch, mesh.replica, mesh.replicas)
    for group in itertools.batched(batches, at_once):
        if stop and host_sum(mesh, stop.is_set())[0]:
            raise Interrupted
        total += summed_loss(group)
    return host_sum(mesh, total.item() / mesh.tp)[0] / rows.targets


@contextmanager
def scoring(model: Any, mesh: Mesh, graphs: bool) -> Iterator[Callable[[Batch], Tensor]]:
    """A function from a batch to its summed loss under the built-in model, which plans on the host."""
    kernels = (
        kernel_of(model.head.weight.new_empty(1, 1, attention.head_size), 0.0, attention.soft_cap)
        for layer in model.config.all_layers()
        if (attention := layer.attention)
    )
    if not (graphs and all(kernels)):  # other attention needs the host
        yield lambda batch: model.loss(batch.ids, batch.labels, offsets=batch.offsets, reduction="sum")
        return
    passes = Graphs(model, mesh)
    yield passes.evaluate
    passes.release()
