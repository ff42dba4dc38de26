"""A finished model, from a run's latest checkpoint or from Hugging Face files."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from stretto.comm.mesh import Mesh
from stretto.config import PrecisionConfig, TensorParallelConfig, TrainedModelConfig
from stretto.data import Tokenizer, load_tokenizer
from stretto.errors import StrettoError
from stretto.hf import Pretrained
from stretto.nn import materialize
from stretto.ops import fp8
from stretto.planning.blueprint import Blueprint
from stretto.planning.plan import choose_precision, choose_slices, weight_dtype
from stretto.training.checkpoint import Saved, read_weights
from stretto.training.run_folder import BASE, TOKENIZER


@dataclass
class Trained:
    blueprint: Blueprint
    tokenizer: Tokenizer
    weights: Saved | Pretrained
    metadata: Path  # where a pretrained model's config files are, if it had any

    @classmethod
    def open(cls, config: TrainedModelConfig, tokenizer: str | None = None) -> "Trained":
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
        self, mesh: Mesh, train: PrecisionConfig, parallel: TensorParallelConfig, compiled: bool = False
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
