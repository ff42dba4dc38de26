"""A finished model, from a run's latest checkpoint or from Hugging Face files."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from stretto.data import DataConfig, Tokenizer, load_tokenizer
from stretto.errors import StrettoError
from stretto.hf import GPT, Pretrained, export
from stretto.nn import materialize
from stretto.ops import fp8
from stretto.training.blueprint import Blueprint
from stretto.training.checkpoint import Saved, read_weights
from stretto.training.config import ExportConfig, Precision, TensorParallel, Weights
from stretto.training.layout import choose_precision, choose_slices, weight_dtype
from stretto.training.mesh import Mesh
from stretto.training.run_folder import BASE, TOKENIZER


@dataclass
class Trained:
    blueprint: Blueprint
    tokenizer: Tokenizer
    weights: Saved | Pretrained
    metadata: Path  # where a pretrained model's config files are, if it had any

    @classmethod
    def open(cls, config: Weights, tokenizer: str | None = None) -> "Trained":
        run_dir, pretrained = config.run_dir, config.model.pretrained
        if run_dir and not pretrained:
            saved, folder = read_weights(run_dir), Path(run_dir)
            blueprint = Blueprint.from_json(saved.info["blueprint"])
            return cls(blueprint, load_tokenizer(tokenizer or folder / TOKENIZER), saved, folder / BASE)
        if pretrained and not run_dir:
            base = Pretrained(pretrained)
            return cls(
                Blueprint(base.config, pretrained), load_tokenizer(tokenizer or pretrained), base, base.folder
            )
        raise StrettoError("Name one model: either run_dir=FOLDER or model.pretrained=ID_OR_FOLDER.")

    def load(
        self, mesh: Mesh, train: Precision, parallel: TensorParallel, compiled: bool = False
    ) -> nn.Module:
        """This rank's share of the model, ready for inference."""
        precision = choose_precision(train, mesh.device.type)
        if precision == "fp8":
            fp8.require(mesh.device)
        options = {"slices": choose_slices(parallel), "wire": parallel.wire, "fp8": precision == "fp8"}
        model = self.blueprint.build(mesh.tp_group, compiled=compiled, **options)
        for parameter in model.parameters():  # buffers keep their dtype, as they do in training
            parameter.data = parameter.data.to(weight_dtype(precision))
        materialize(model, self.weights.fill, mesh.device)
        if isinstance(self.weights, Saved):
            self.weights.load_buffers(model)
        return model.to(mesh.device).eval()


def export_model(config: ExportConfig) -> None:
    """Write a Hugging Face folder. One process does it, whatever the layout of the run."""
    trained = Trained.open(config)
    blueprint, weights = trained.blueprint, trained.weights
    if blueprint.target:
        raise StrettoError(
            f"This run trained {blueprint.target}, for which transformers has no class. "
            "Read its weights with stretto.training.checkpoint.read_weights."
        )
    if config.adapter and isinstance(weights, Saved) and blueprint.lora and blueprint.pretrained:
        _require_same_base(blueprint.pretrained, weights)
    read = weights.read if isinstance(weights, Saved) else GPT.from_pretrained(weights.path).get_parameter
    export(
        blueprint.architecture,
        read,
        config.out,
        metadata=trained.metadata,
        tokenizer=trained.tokenizer,
        lora=blueprint.lora,
        adapter=config.adapter,
        base=blueprint.pretrained,
        dtype=weight_dtype(config.precision),
    )


def _require_same_base(base: str, saved: Saved) -> None:
    """An adapter only names its base, and on other weights it would load and compute something else."""
    data = DataConfig(cache_dir=saved.info["config"]["data"]["cache_dir"])
    if Pretrained(base).fingerprint(data) != saved.info.get("base"):
        raise StrettoError(
            f"{base} no longer has the weights that this adapter was trained on. Put them back, or export "
            "without adapter=true: the run has its own copy."
        )
