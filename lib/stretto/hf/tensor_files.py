"""A model's safetensors files: mapping them into memory, and writing them a few tensors at a time."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from stretto.errors import StrettoError
from stretto.hf import files

FILE_BYTES = 2 << 30  # one file's tensors are all that an export holds in memory


def file_names(folder: Path) -> list[str]:
    """The names of the weight files, which may still have to be fetched."""
    return sorted(set(_index(folder).values())) or [files.WEIGHTS]


def stored_keys(folder: Path) -> list[str]:
    """The names of the tensors; none if the folder has neither weights nor their index."""
    if (folder / files.WEIGHTS).exists():
        return list(_open(folder / files.WEIGHTS).keys())
    return list(_index(folder))


def map_tensors(folder: Path) -> dict[str, Tensor]:
    """Views of the mapped files, so nothing is read yet."""
    opened = (_open(folder / name) for name in file_names(folder))
    return {key: file.get_tensor(key) for file in opened for key in file.keys()}  # noqa: SIM118


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Files are written under their number, since their names need the final count."""
    numbers: dict[str, int] = {}
    held: dict[str, Tensor] = {}
    number, total, size = 1, 0, 0
    for name, tensor in tensors:
        if held and size + tensor.nbytes > FILE_BYTES:
            save(held, folder / str(number))
            held, number, size = {}, number + 1, 0
        held[name], numbers[name] = tensor, number
        total, size = total + tensor.nbytes, size + tensor.nbytes
    if number == 1:
        save(held, folder / files.WEIGHTS)
        return
    save(held, folder / str(number))
    names = {i: f"model-{i:05}-of-{number:05}.safetensors" for i in range(1, number + 1)}
    for i, name in names.items():
        (folder / str(i)).rename(folder / name)
    weight_map = {name: names[i] for name, i in numbers.items()}
    files.write_json(
        folder / files.WEIGHTS_INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map}
    )


def save(tensors: dict[str, Tensor], file: Path) -> None:
    file.touch()
    mode = file.stat().st_mode  # the library's own would keep everyone else out, whatever the umask
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:  # how the library reports a full disk
        raise OSError(str(error)) from error
    file.chmod(mode)


def _index(folder: Path) -> dict[str, str]:
    """The file of each tensor. As in transformers, a single file wins over an index."""
    if (folder / files.WEIGHTS).exists() or not (folder / files.WEIGHTS_INDEX).exists():
        return {}
    return files.read_json(folder / files.WEIGHTS_INDEX).get("weight_map", {})


def _open(file: Path) -> safe_open:
    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise StrettoError(f"Cannot read {file}: {error}. Fetch the file again.") from error
