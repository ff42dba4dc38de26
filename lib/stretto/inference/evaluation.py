"""`stretto.evaluate`: a finished model's loss on some data."""

from contextlib import nullcontext

import torch
from torch import Tensor

from stretto.comm.mesh import Mesh, build_mesh
from stretto.config import EvaluateConfig
from stretto.data import Batch, prepare
from stretto.errors import StrettoError
from stretto.inference.trained import Trained
from stretto.nn.builtin import is_builtin
from stretto.runtime.progress import announce
from stretto.training.validation import mean_loss, scoring


def evaluate(config: EvaluateConfig) -> float:
    """Report and return the loss on `data.valid`."""
    with build_mesh(config.device, config.parallel.tp, config.parallel.timeout) as mesh:
        return _evaluate(config, mesh)


def _evaluate(config: EvaluateConfig, mesh: Mesh) -> float:
    trained = Trained.open(config, config.data.tokenizer)
    trained.blueprint.check_fits(trained.tokenizer, config.data.seq_len)
    rows = prepare(config.data, trained.tokenizer, "valid")
    if rows is None:
        raise StrettoError("There is no data to evaluate on. Name some with data.valid=FILE.")
    model = trained.load(mesh, config.train, config.parallel, compiled=bool(config.train.compile))

    def of_own_class(batch: Batch) -> Tensor:
        ids, labels = batch.ids.to(mesh.device), batch.labels.to(mesh.device)
        return model(ids, labels, offsets=batch.offsets, reduction="sum")

    scorer = scoring(model, mesh, config.train.graphs) if is_builtin(model) else nullcontext(of_own_class)
    with scorer as score:
        loss = mean_loss(score, rows, config.train.micro_batch, mesh)
    perplexity = torch.tensor(loss, dtype=torch.float64).exp()  # math.exp would raise where this gives inf
    announce(f"{rows.summary()}\nloss {loss:.6f}, perplexity {perplexity:.3f}")
    return loss
