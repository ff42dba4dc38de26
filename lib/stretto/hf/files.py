"""The files of a Hugging Face model folder: their names, and fetching only those that are needed."""

import json
import shutil
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

from stretto.data.tokens.loading import PROCESSOR_TEMPLATE
from stretto.errors import StrettoError
from stretto.hf.settings import Json

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CHAT_TEMPLATE = "chat_template.jinja"
TOKENIZER = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    CHAT_TEMPLATE,
    "additional_chat_templates/*.jinja",
)
PROCESSOR = ("*processor_config.json", PROCESSOR_TEMPLATE)


def fetch(path: str, patterns: Iterable[str], revision: str | None = None, progress: bool = True) -> Path:
    """Return `path` if it is a folder, else the hub model's cached folder with the matching files in it."""
    if Path(path).is_dir():
        return Path(path)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if progress else disable_progress_bars():
            return Path(snapshot_download(path, revision=revision, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        raise StrettoError(
            f"{path!r} is not a folder, and fetching it from the Hugging Face hub failed. Check the name, "
            f"the connection and, for a gated model, `hf auth login`. The hub client said: {error}"
        ) from error


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def read_json(file: Path) -> Json:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise StrettoError(f"Cannot read {file}: {error}. Restore the file.") from error
    if not isinstance(content, dict):
        raise StrettoError(f"{file} does not hold a JSON object. Restore the file.")
    return content


def write_json(file: Path, content: Json) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def copy_files(source: Path, patterns: Iterable[str], target: Path) -> None:
    """Copy the contents of those files that exist; the hub's cache holds only links."""
    for pattern in patterns:
        for file in source.glob(pattern):
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
