"""The loss over every target of a data set, once."""

from collections.abc import Callable

import torch
from torch import Tensor

from stretto.data import Batch, Rows, prepare, validation_batches
from stretto.errors import StrettoError
from stretto.training.config import EvaluateConfig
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


def evaluate(config: EvaluateConfig) -> float:
    """Report and return the loss on `data.valid`."""
    mesh = build_mesh(config.device, config.parallel)
    trained = Trained.open(config, config.data.tokenizer)
    trained.blueprint.check_fits(trained.tokenizer, config.data.seq_len)
    rows = prepare(config.data, trained.tokenizer, "valid")
    if rows is None:
        raise StrettoError("There is no data to evaluate on. Name some with data.valid=FILE.")
    model = trained.load(mesh, config.train, config.parallel, compiled=bool(config.train.compile))
    place = mesh.device if trained.blueprint.target else "cpu"  # GPT plans on the host, and then copies

    def summed_loss(batch: Batch) -> Tensor:
        return model(batch.ids.to(place), batch.labels.to(place), offsets=batch.offsets, reduction="sum")

    loss = mean_loss(summed_loss, rows, config.train.micro_batch, mesh)
    perplexity = torch.tensor(loss, dtype=torch.float64).exp()  # math.exp would raise where this gives inf
    announce(f"{rows.summary()}\nloss {loss:.6f}, perplexity {perplexity:.3f}")
    return loss
