"""`stretto.export`: a finished model as a Hugging Face folder."""

from stretto.config import ExportConfig
from stretto.data import DataConfig
from stretto.errors import StrettoError
from stretto.hf import GPT, Pretrained, export
from stretto.inference.trained import Trained
from stretto.planning.plan import weight_dtype
from stretto.training.checkpoint import Saved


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
