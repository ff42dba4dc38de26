"""Writing a Hugging Face model or a peft adapter, from logical tensors that arrive one at a time."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from stretto.data import Tokenizer
from stretto.errors import StrettoError
from stretto.hf import files
from stretto.hf.config import write_config
from stretto.hf.folder import publishing
from stretto.hf.layout import Stored, layout
from stretto.hf.settings import Json
from stretto.models.config import GPTConfig

Read = Callable[[str], Tensor]
StoredParts = dict[str, list[Stored]]  # for each logical tensor, the tensors that transformers stores of it

FILE_BYTES = 2 << 30  # one file's tensors are all that an export holds in memory
_ADAPTED = ("attention.qkv", "attention.out", "feed_forward.up", "feed_forward.down")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@torch.no_grad()
def export(
    config: GPTConfig,
    read: Read,
    out: str | os.PathLike[str],
    *,
    metadata: Path | None = None,
    tokenizer: Tokenizer | None = None,
    lora: tuple[int, float] | None = None,
    adapter: bool = False,
    base: str | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write the folder `out` for transformers, or with `adapter` for peft.

    Args:
        read: returns a whole logical tensor by its name.
        metadata: a folder whose config, generation config and tokenizer, where it has them, are carried over.
        tokenizer: written in place of the one in `metadata`; generation stops at its stop tokens.
        lora: rank and alpha, if `read` also has LoRA factors. They are merged, unless `adapter` is set.
        base: the hub id or folder of the model that an adapter belongs to.
    """
    if adapter and (lora is None or base is None):
        raise StrettoError(
            "Only LoRA on a pretrained model makes an adapter. Export the whole model instead."
        )
    if adapter and base and Path(base).resolve() == Path(out).expanduser().resolve():
        raise StrettoError(f"{out} holds the model that this adapter needs. Name another folder.")
    original = _read_optional(metadata, files.CONFIG)
    family, json = write_config(config, original)
    if json is not original:
        json |= dict.fromkeys(_TOKEN_IDS)  # left out, they would be those of the family's own tokenizer
    places = layout(family, config)
    with publishing(Path(out)) as folder:
        if adapter and lora:
            _write_adapter(folder, places, read, lora, base, dtype)
        else:
            _write_weights(folder, _weights(places, read, lora, dtype))
            _write_configs(folder, json, metadata, tokenizer, dtype)
        if tokenizer is not None:
            tokenizer.save(folder)
        elif metadata is not None:
            files.copy_files(metadata, files.TOKENIZER, folder)


def _read_optional(folder: Path | None, name: str) -> Json:
    return files.read_json(folder / name) if folder and (folder / name).exists() else {}


def _write_configs(
    folder: Path, json: Json, metadata: Path | None, tokenizer: Tokenizer | None, dtype: torch.dtype
) -> None:
    ids = {key: json[key] for key in _TOKEN_IDS if json.get(key) is not None}
    generation = _read_optional(metadata, files.GENERATION_CONFIG) or dict(ids)
    if tokenizer is not None:
        ids.setdefault("eos_token_id", tokenizer.eos_id)
        known = generation.get("eos_token_id")
        stops = [*(known if isinstance(known, list) else [known]), *tokenizer.stop_ids]
        stops = [stop for stop in dict.fromkeys(stops) if stop is not None]
        generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops
    name = str(dtype).removeprefix("torch.")
    files.write_json(folder / files.CONFIG, json | ids | {"dtype": name, "torch_dtype": name})
    files.write_json(folder / files.GENERATION_CONFIG, generation)


def _adapted(name: str) -> str | None:
    """The module's name, if this is the weight of one that LoRA adapts."""
    module = name.removesuffix(".weight")
    return module if module.endswith(_ADAPTED) else None


def _weights(
    places: StoredParts, read: Read, lora: tuple[int, float] | None, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    for name, parts in places.items():
        logical = read(name)
        if lora and (module := _adapted(name)):
            rank, alpha = lora
            precise = torch.promote_types(dtype, torch.float32)
            a, b = (read(f"{module}.lora_{factor}").to(precise) for factor in "ab")
            logical = torch.addmm(logical.to(precise), b, a, alpha=alpha / rank)
        logical = _convert(name, logical, dtype)
        for stored in parts:
            rows = stored.take_rows(logical)
            yield stored.name, rows.T.contiguous() if stored.transposed else rows


def _convert(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.to("cpu", dtype)
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise StrettoError(f"{name} is not finite in {dtype}. Use a wider dtype, or earlier weights.")
    return tensor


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


def _write_adapter(
    folder: Path,
    places: StoredParts,
    read: Read,
    lora: tuple[int, float],
    base: str | None,
    dtype: torch.dtype,
) -> None:
    """Each part of a fused matrix gets a copy of its A and its own rows of B, which is the same update."""
    tensors, targets, transposed = {}, set(), False
    for name, parts in places.items():
        if module := _adapted(name):
            a, b = (_convert(key, read(key), dtype) for key in (f"{module}.lora_a", f"{module}.lora_b"))
            for stored in parts:
                path = stored.name.removesuffix(".weight")
                tensors[f"base_model.model.{path}.lora_A.weight"] = a.clone()
                tensors[f"base_model.model.{path}.lora_B.weight"] = stored.take_rows(b)
                targets.add(path.rpartition(".")[2])
                transposed = stored.transposed
    _save(tensors, folder / "adapter_model.safetensors")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora[0],
        "lora_alpha": lora[1],
        "target_modules": sorted(targets),
        "fan_in_fan_out": transposed,
        "inference_mode": True,
    }
    files.write_json(folder / "adapter_config.json", settings)


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    file.touch()
    mode = file.stat().st_mode  # the library's own would keep everyone else out, whatever the umask
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:  # how the library reports a full disk
        raise OSError(str(error)) from error
    file.chmod(mode)
