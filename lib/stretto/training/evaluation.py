"""The loss over every target of a data set, once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from stretto.data import Batch, Rows, prepare, validation_batches
from stretto.errors import StrettoError
from stretto.training.config import EvaluateConfig
from stretto.training.graphs import GraphedPasses, can_capture_forward
from stretto.training.mesh import Mesh
from stretto.training.progress import announce
from stretto.training.weights import Trained
from stretto.training.world import build_mesh, host_sum


@torch.no_grad()
def mean_loss(summed_loss: Callable[[Batch], Tensor], rows: Rows, micro_batch: int, mesh: Mesh) -> float:
    total = torch.zeros((), dtype=torch.float64, device=mesh.device)
    for batch in validation_batches(rows, micro_batch, mesh.replica, mesh.replicas):
        total += summed_loss(batch)
    return host_sum(mesh, total.item() / mesh.tp)[0] / rows.targets


@contextmanager
def scoring(model: Any, graphs: bool) -> Iterator[Callable[[Batch], Tensor]]:
    """A function from a batch to its summed loss under the built-in model, which plans on the host."""
    if not (graphs and can_capture_forward(model.config, model.device, model.head.weight.dtype)):
        yield lambda batch: model.loss(batch.ids, batch.labels, offsets=batch.offsets, reduction="sum")
        return
    passes = GraphedPasses(model)
    yield lambda batch: passes.evaluate(batch.ids, batch.labels, batch.offsets)
    passes.release()


def evaluate(config: EvaluateConfig) -> float:
    """Report and return the loss on `data.valid`."""
    mesh = build_mesh(config.device, config.parallel)
    trained = Trained.open(config, config.data.tokenizer)
    trained.blueprint.check_fits(trained.tokenizer, config.data.seq_len)
    rows = prepare(config.data, trained.tokenizer, "valid")
    if rows is None:
        raise StrettoError("There is no data to evaluate on. Name some with data.valid=FILE.")
    model = trained.load(mesh, config.train, config.parallel, compiled=bool(config.train.compile))

    def of_own_class(batch: Batch) -> Tensor:
        ids, labels = batch.ids.to(mesh.device), batch.labels.to(mesh.device)
        return model(ids, labels, offsets=batch.offsets, reduction="sum")

    with (
        nullcontext(of_own_class)
        if trained.blueprint.target
        else scoring(model, config.train.graphs) as score
    ):
        loss = mean_loss(score, rows, config.train.micro_batch, mesh)
    perplexity = torch.tensor(loss, dtype=torch.float64).exp()  # math.exp would raise where this gives inf
    announce(f"{rows.summary()}\nloss {loss:.6f}, perplexity {perplexity:.3f}")
    return loss
