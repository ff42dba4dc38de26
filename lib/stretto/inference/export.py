"""`stretto.export`: a finished model as a Hugging Face folder."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stretto.config import ExportConfig
from stretto.data import DataConfig
from stretto.errors import StrettoError
from stretto.hf import export, files
from stretto.hf.carried import Carried
from stretto.inference.trained import Trained
from stretto.planning.blueprint import Blueprint
from stretto.planning.precision import weight_dtype
from stretto.training.checkpoint import Saved
from stretto.training.run_folder import names_of_a_run


def export_model(config: ExportConfig) -> None:
    """Write a Hugging Face folder. One process does it, whatever the layout of the run."""
    trained = Trained.open(config)
    blueprint, weights = trained.blueprint, trained.weights
    if blueprint.target:
        raise StrettoError(
            f"This run trained {blueprint.target}, for which transformers has no class. "
            "Read its weights with stretto.training.checkpoint.read_weights."
        )
    _require_unused(Path(config.out).expanduser().resolve(), config, trained)
    shape, metadata = blueprint.architecture, [trained.metadata]
    base = carried = None
    if isinstance(weights, Saved):
        if shape.positions == "rope":  # servers refuse a prompt that is longer than this
            shape = replace(
                shape, max_positions=max(shape.max_positions, weights.info["config"]["data"]["seq_len"])
            )
        if config.adapter and blueprint.lora and blueprint.pretrained:
            base = _unchanged_base(blueprint, weights)
        if digest := weights.info.get("carried"):
            carried = _carried(trained, digest)
            metadata = [carried.folder]
    else:
        metadata, carried = weights.metadata, weights.weights.carried()
    export(
        shape,
        weights.read,
        config.out,
        metadata=metadata,
        carried=carried,
        tokenizer=trained.tokenizer,
        foreign_tokenizer=blueprint.foreign_tokenizer,
        lora=blueprint.lora,
        adapter=config.adapter,
        base=base,
        dtype=weight_dtype(config.precision),
    )


def _require_unused(out: Path, config: ExportConfig, trained: Trained) -> None:
    """An earlier export may be replaced, but not one that this model was made from, nor part of its run."""
    sources = [trained.blueprint.pretrained]
    if isinstance(trained.weights, Saved):
        data = trained.weights.info["config"]["data"]
        sources += [data["tokenizer"], data.get("chat_template")]
    if sources[0] and (settings := Path(sources[0], files.ADAPTER_CONFIG).expanduser()).exists():
        sources.append(files.read_json(settings).get("base_model_name_or_path"))
    for source in filter(None, sources):
        if Path(source).expanduser().resolve().is_relative_to(out) and Path(source).expanduser().exists():
            raise StrettoError(
                f"out={config.out} would replace {source}, which this model is made from. Name a new folder."
            )
    if config.run_dir:
        run = Path(config.run_dir).expanduser().resolve()
        if run.is_relative_to(out) or any(out.is_relative_to(run / name) for name in names_of_a_run):
            raise StrettoError(
                f"out={config.out} would replace files of the run {config.run_dir}. Name a new folder."
            )


def _carried(trained: Trained, digest: str) -> Carried:
    """The run's own copy of the weights outside the text model or, if that is damaged, the original."""
    if carried := Carried.found_in(trained.metadata, digest):
        return carried
    with suppress(StrettoError):
        if (base := trained.blueprint.base()) and (original := base.weights.carried()).digest() == digest:
            return original
    raise StrettoError(
        f"{trained.metadata} is gone or damaged. It held the pretrained model's weights outside the text "
        f"model, and {trained.blueprint.pretrained} no longer has them either. Put one of the two back."
    )


def _unchanged_base(blueprint: Blueprint, saved: Saved) -> str:
    """An adapter only names its base, and on other weights it would load and compute something else."""
    remedy = "or export without adapter=true: the run has its own copy."
    try:
        base = blueprint.base()
        assert base is not None
        fingerprint = base.fingerprint(DataConfig(cache_dir=saved.info["config"]["data"]["cache_dir"]))
    except StrettoError as error:
        raise StrettoError(
            f"This adapter's base, {blueprint.pretrained}, cannot be read. Put it back, {remedy}\n{error}"
        ) from None
    if fingerprint != saved.info.get("base"):
        raise StrettoError(
            f"{base.path} no longer has the weights that this adapter was trained on. Put them back, {remedy}"
        )
    return base.base
