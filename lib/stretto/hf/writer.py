"""Writing a Hugging Face model or a peft adapter, from logical tensors that arrive one at a time."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from stretto.data import Tokenizer
from stretto.errors import StrettoError
from stretto.hf import files
from stretto.hf.config import resized, write_config
from stretto.hf.folder import publishing
from stretto.hf.settings import Json
from stretto.hf.tensors import ExportedTensors, Read
from stretto.models.config import GPTConfig
from stretto.nn.lora import Lora

FILE_BYTES = 2 << 30  # one file's tensors are all that an export holds in memory
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@torch.no_grad()
def export(
    config: GPTConfig,
    read: Read,
    out: str | os.PathLike[str],
    *,
    metadata: Path | Sequence[Path] = (),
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
        metadata: a folder whose config, generation config and tokenizer, where it has them, are carried over.
            Of several, the first gives the config, and the last that has them the others.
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
    original = original and resized(original, config)
    family, json = write_config(config, original)
    generation = _read_last(folders, files.GENERATION_CONFIG)
    if json is not original or foreign_tokenizer:
        json |= dict.fromkeys(_TOKEN_IDS)  # left out, they would be those of the family's own tokenizer
    if foreign_tokenizer:
        generation = {
            key: value
            for key, value in generation.items()
            if not key.endswith(("_id", "_ids", "suppress_tokens"))
        }
    tensors = ExportedTensors(family, config, read, lora, dtype)
    with publishing(Path(out)) as folder:
        if adapter:
            settings, values = tensors.adapter()
            _save(values, folder / files.ADAPTER_WEIGHTS)
            files.write_json(folder / files.ADAPTER_CONFIG, settings | {"base_model_name_or_path": base})
        else:
            _write_weights(folder, tensors.merged())
            files.write_json(folder / files.CONFIG, _model_config(json, tokenizer, dtype))
        files.write_json(folder / files.GENERATION_CONFIG, _generation_config(generation, json, tokenizer))
        if tokenizer is not None:
            tokenizer.save(folder)
        elif sources := [source for source in folders if files.has_tokenizer(source)]:
            files.copy_files(sources[-1], files.TOKENIZER, folder)


def _read_last(folders: Sequence[Path], name: str) -> Json:
    found = [folder / name for folder in folders if (folder / name).exists()]
    return files.read_json(found[-1]) if found else {}


def _model_config(json: Json, tokenizer: Tokenizer | None, dtype: torch.dtype) -> Json:
    name = str(dtype).removeprefix("torch.")
    end = {"eos_token_id": tokenizer.eos_id} if tokenizer and json.get("eos_token_id") is None else {}
    return json | end | {"dtype": name, "torch_dtype": name}


def _generation_config(original: Json, json: Json, tokenizer: Tokenizer | None) -> Json:
    generation = original or {key: json[key] for key in _TOKEN_IDS if json.get(key) is not None}
    if tokenizer is None:
        return generation
    known = generation.get("eos_token_id")
    stops = [*(known if isinstance(known, list) else [known]), *tokenizer.stop_ids]
    stops = [stop for stop in dict.fromkeys(stops) if stop is not None]
    return generation | {"eos_token_id": stops[0] if len(stops) == 1 else stops}


def _write_weights(folder: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
    """Files are written under their number, since their names need the final count."""
    numbers: dict[str, int] = {}
    held: dict[str, Tensor] = {}
    number, total = 1, 0
    for name, tensor in tensors:
        if held and tensor.nbytes + sum(other.nbytes for other in held.values()) > FILE_BYTES:
            _save(held, folder / str(number))
            held, number = {}, number + 1
        held[name], numbers[name] = tensor, number
        total += tensor.nbytes
    if number == 1:
        _save(held, folder / files.WEIGHTS)
        return
    _save(held, folder / str(number))
    names = {i: f"model-{i:05}-of-{number:05}.safetensors" for i in range(1, number + 1)}
    for i, name in names.items():
        (folder / str(i)).rename(folder / name)
    weight_map = {name: names[i] for name, i in numbers.items()}
    files.write_json(
        folder / files.WEIGHTS_INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map}
    )


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    file.touch()
    mode = file.stat().st_mode  # the library's own would keep everyone else out, whatever the umask
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:  # how the library reports a full disk
        raise OSError(str(error)) from error
    file.chmod(mode)
