"""Writing a Hugging Face model or a peft adapter, from logical tensors that arrive one at a time."""

import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import torch

from stretto.data import Tokenizer
from stretto.errors import StrettoError
from stretto.hf import files, tensor_files
from stretto.hf.carried import Carried
from stretto.hf.folder import publishing
from stretto.hf.rope import ropes_of
from stretto.hf.settings import Json
from stretto.hf.tensors import ExportedTensors, Read
from stretto.hf.wrappers import TEXT, ModelClass
from stretto.models.config import GPTConfig
from stretto.nn.lora import Lora

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@torch.no_grad()
def export(
    config: GPTConfig,
    read: Read,
    out: str | os.PathLike[str],
    *,
    metadata: Path | Sequence[Path] = (),
    carried: Carried | None = None,
    tokenizer: Tokenizer | None = None,
    foreign_tokenizer: bool = False,
    lora: Lora | None = None,
    adapter: bool = False,
    base: str | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write the folder `out` for transformers, or with `adapter` for peft.

    Args:
        read: returns a whole logical tensor by its name.
        metadata: a folder whose configs, tokenizer and processor files, where it has them, are copied.
            Of several, the first gives the config, and the last that has them the others.
        carried: the pretrained model's weights that are no part of the text model.
        tokenizer: written in place of the one in `metadata`; generation stops at its stop tokens.
        foreign_tokenizer: the token ids in `metadata` mean other tokens now, and are left out.
        lora: if `read` also has its factors. They are merged, unless `adapter` is set.
        base: the hub id or folder of the model that an adapter belongs to.
    """
    if adapter and (lora is None or base is None):
        raise StrettoError(
            "Only LoRA on a pretrained model makes an adapter. Export the whole model instead."
        )
    if adapter and base and Path(base).resolve() == Path(out).expanduser().resolve():
        raise StrettoError(f"{out} holds the model that this adapter needs. Name another folder.")
    folders = [metadata] if isinstance(metadata, Path) else metadata
    original = _read_last(folders[:1], files.CONFIG)
    if adapter and original and ropes_of(config) != ropes_of(ModelClass.read(original).config):
        raise StrettoError(
            "This model's RoPE differs from its base's, and peft would use the base's. Export the merged "
            "model instead of an adapter."
        )
    model, is_original = ModelClass.expressing(config, original)
    generation = _read_last(folders, files.GENERATION_CONFIG)
    if not is_original or foreign_tokenizer:
        # Left out, they would be those of the family's own tokenizer.
        model = model.with_settings(dict.fromkeys(_TOKEN_IDS))
    if foreign_tokenizer:
        generation = {
            key: value
            for key, value in generation.items()
            if not key.endswith(("_id", "_ids", "suppress_tokens"))
        }
    tensors = ExportedTensors(model.family, config, read, lora, dtype)
    with publishing(Path(out)) as folder:
        if adapter:
            settings, values = tensors.adapter(model.wrapper is not None)
            tensor_files.save(values, folder / files.ADAPTER_WEIGHTS)
            if model.wrapper:
                settings |= _wrapped_adapter(model)
            files.write_json(folder / files.ADAPTER_CONFIG, settings | {"base_model_name_or_path": base})
        else:
            others = carried.tensors if carried else {}
            text = ((model.name_beside(name, others), tensor) for name, tensor in tensors.merged())
            tensor_files.write_tensors(folder, chain(text, carried.exported(dtype) if carried else ()))
            files.write_json(folder / files.CONFIG, _model_config(model, tokenizer, dtype))
        files.write_json(folder / files.GENERATION_CONFIG, _generation_config(generation, model, tokenizer))
        if tokenizer is not None:
            tokenizer.save(folder)
        elif sources := [source for source in folders if files.has_tokenizer(source)]:
            files.copy_files(sources[-1], files.TOKENIZER, folder)
        for source in folders:
            files.copy_files(source, files.PROCESSOR, folder)
        _drop_stale_template(folder)


def _wrapped_adapter(model: ModelClass) -> Json:
    """Without a task, peft's auto classes load this class. With one they might load only its text model."""
    mapping = {"base_model_class": model.family.architecture, "parent_library": "transformers"}
    return {"task_type": None, "auto_mapping": mapping}


def _drop_stale_template(folder: Path) -> None:
    """A processor prefers its own file to the tokenizer's template, which is the one that was trained."""
    own, trained = folder / files.PROCESSOR_TEMPLATE, folder / files.CHAT_TEMPLATE
    if not (own.exists() and trained.exists()):
        return
    if files.read_json(own).get("chat_template") != trained.read_text("utf-8"):
        own.unlink()


def _read_last(folders: Sequence[Path], name: str) -> Json:
    found = [folder / name for folder in folders if (folder / name).exists()]
    return files.read_json(found[-1]) if found else {}


def _model_config(model: ModelClass, tokenizer: Tokenizer | None, dtype: torch.dtype) -> Json:
    dtypes = dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    json: Json = {**model.json, **dtypes}
    json.pop("auto_map", None)  # it names the source's own code, which is not copied
    if model.wrapper:
        json[TEXT] = json[TEXT] | {key: name for key, name in dtypes.items() if json[TEXT].get(key)}
    if tokenizer and model.setting("eos_token_id") is None:
        json["eos_token_id"] = tokenizer.eos_id
    return json


def _generation_config(original: Json, model: ModelClass, tokenizer: Tokenizer | None) -> Json:
    generation = original or {key: ids for key in _TOKEN_IDS if (ids := model.setting(key)) is not None}
    if tokenizer is None:
        return generation
    known = generation.get("eos_token_id")
    stops = [*(known if isinstance(known, list) else [known]), *tokenizer.stop_ids]
    stops = [stop for stop in dict.fromkeys(stops) if stop is not None]
    return generation | {"eos_token_id": stops[0] if len(stops) == 1 else stops}
