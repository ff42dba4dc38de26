"""`stretto.evaluate`: a finished model's loss on some data."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from stretto.comm.mesh import Mesh, build_mesh
from stretto.config import EvaluateConfig
from stretto.config.execution import ForwardConfig
from stretto.data import Batch, DataConfig, Rows, Tokenizer, load_tokenizer, prepare
from stretto.errors import StrettoError
from stretto.hf import Pretrained
from stretto.inference.loading import ModelLoader
from stretto.inference.trained import Trained
from stretto.models.pipeline import Pipeline
from stretto.nn.builtin import is_builtin
from stretto.planning.kernels import kernels_for_inference
from stretto.planning.vocabulary import own_tokenizer, require_own_vocabulary
from stretto.runtime.progress import announce
from stretto.training.checkpoint import Saved
from stretto.training.validation import mean_loss, scoring


def evaluate(config: EvaluateConfig) -> float:
    """Report and return the loss on `data.valid`."""
    parallel = config.parallel
    with (
        build_mesh(config.device, parallel.least_tp, parallel.timeout, parallel.least_pp) as mesh,
        kernels_for_inference(mesh.device, config.train),
    ):
        return _evaluate(config, mesh)


def _evaluate(config: EvaluateConfig, mesh: Mesh) -> float:
    trained = Trained.open(config, mesh.control)
    stored = trained.weights.info if isinstance(trained.weights, Saved) else {}
    tokenizer = trained.suited(_tokenizer(trained, config.data, stored))
    rows = _rows(config.data, tokenizer, trained.blueprint.architecture.max_positions, stored)
    trained.blueprint.check_fits(tokenizer, rows.seq_len)
    loader = ModelLoader(trained, mesh, config.train, config.parallel, bool(config.train.compile))
    in_slices = bool(stored) and stored["config"]["train"]["recompute"] == "slice"
    plan = loader.plan(
        lambda planner: planner.for_evaluation(rows.seq_len, config.train.micro_batch, in_slices)
    )
    if plan:
        loss = _loss_in_stages(loader.load_stages(plan), rows, plan.micro_batch, mesh)
    else:
        loss = _loss_of_whole(loader.load(), rows, config.train, mesh)
    perplexity = torch.tensor(loss, dtype=torch.float64).exp()  # math.exp would raise where this gives inf
    if isinstance(trained.weights, Saved):
        announce(f"{config.run_dir} at step {trained.weights.step}")
    announce(f"{rows.summary()}\nloss {loss:.6f}, perplexity {perplexity:.3f}")
    return loss


def _loss_in_stages(pipeline: Pipeline, rows: Rows, micro_batch: int, mesh: Mesh) -> float:
    def score(batches: Sequence[Batch]) -> Tensor:
        return pipeline.loss([pipeline.model.prepare(b.ids, b.labels, b.offsets) for b in batches])

    return mean_loss(score, rows, micro_batch, mesh, at_once=pipeline.batches_to_fill())


def _loss_of_whole(model: nn.Module, rows: Rows, train: ForwardConfig, mesh: Mesh) -> float:
    def of_own_class(batch: Batch) -> Tensor:
        ids, labels = batch.ids.to(mesh.device), batch.labels.to(mesh.device)
        return model(ids, labels, offsets=batch.offsets, reduction="sum")

    graphs = train.graphs and train.fused_attention
    with scoring(model, mesh, graphs) if is_builtin(model) else nullcontext(of_own_class) as score:
        return mean_loss(lambda batches: score(batches[0]), rows, train.micro_batch, mesh)


def _is_the_runs(data: DataConfig, stored: dict[str, Any], *keys: str) -> bool:
    return bool(stored) and all(stored["config"]["data"].get(key) == getattr(data, key) for key in keys)


def _tokenizer(trained: Trained, data: DataConfig, stored: dict[str, Any]) -> Tokenizer:
    if _is_the_runs(data, stored, "chat_template", "new_tokens") and (
        not data.tokenizer or _is_the_runs(data, stored, "tokenizer")
    ):
        return trained.tokenizer  # which has them, even if the template's file is gone
    if data.tokenizer:
        tokenizer = load_tokenizer(data.tokenizer, data.chat_template, data.new_tokens)
        own = own_tokenizer(trained.weights) if isinstance(trained.weights, Pretrained) else trained.tokenizer
        require_own_vocabulary(tokenizer, own, data)
        return tokenizer
    return load_tokenizer(trained.tokenizer_source, data.chat_template, data.new_tokens)


def _rows(data: DataConfig, tokenizer: Tokenizer, limit: int, stored: dict[str, Any]) -> Rows:
    rows = prepare(data, tokenizer, "valid", limit=limit, origin=stored.get("origin"))
    if rows is None:
        raise StrettoError("There is no data to evaluate on. Name some with data.valid=FILE.")
    keys = ("train", "valid", "valid_fraction", "seq_len", "chat_template")
    held_out = data.valid is None and data.valid_fraction and _is_the_runs(data, stored, *keys)
    if held_out and rows.fingerprint != stored["valid"]:
        raise StrettoError(
            "data.train no longer gives the records that the run held out, so the loss might be of records "
            "that it was trained on. Put its files and keys back, or name other data with data.valid=FILE."
        )
    return rows
