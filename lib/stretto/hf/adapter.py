"""Reading a peft LoRA adapter. Modules have transformers' names here."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from stretto.errors import StrettoError
from stretto.hf import files
from stretto.hf.wrappers import ModelClass

PREFIX = "base_model.model."
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # whole rows, despite the name

# Each of these settings makes an adapter compute something other than `weight + scale * B @ A`.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
    "megatron_config",
)
# With any other start, such as PiSSA's, peft changes the base's weights as it loads the adapter.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")
_KEY = re.compile(
    rf"(.+?)(?:\.token_adapter)?(?:\.(base_layer|modules_to_save|original_module))?"
    rf"\.(lora_A\.weight|lora_B\.weight|weight|bias|A_log|dt_bias|{TOKEN_ROWS})"
)


class Update(NamedTuple):
    """`alpha / rank * b @ a`. Rank-stabilised scaling is part of `alpha`."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.a)


class Adapter:
    """`updates` and `rows` are by module. `replaced` holds whole tensors, by their names in the base."""

    def __init__(self, path: str, folder: Path) -> None:
        self.path, self.folder = path, folder
        self.settings = settings = files.read_json(folder / files.ADAPTER_CONFIG)
        supported: dict[str, tuple[object, ...]] = {
            "peft_type": ("LORA",),
            "task_type": (None, "CAUSAL_LM"),
            "bias": (None, "none"),
            "init_lora_weights": (None, *_PLAIN_STARTS),
            **dict.fromkeys(_VARIANTS, (None, False, [], {})),
        }
        for key, allowed in supported.items():
            if settings.get(key) not in allowed:
                raise self.unsupported(f"{key}={settings.get(key)!r}")
        self.rank: int = settings.get("r", 8)
        self.alpha: float = settings.get("lora_alpha", 8)
        self.dropout: float = settings.get("lora_dropout", 0.0)
        self.updates: dict[str, Update] = {}
        self.rows: dict[str, tuple[list[int], Tensor]] = {}
        self.replaced: dict[str, Tensor] = {}
        self._whole: list[str] = []

    def load(self, base: ModelClass) -> None:
        """Read the tensors, once the base has told what their names mean."""
        factors: dict[str, dict[str, Tensor]] = {}
        whole = self.settings.get("modules_to_save") or ()
        self._whole = [*whole, *map(base.usual_name, whole)]
        for key, tensor in self._tensors().items():
            if base.is_carried(key.removeprefix(PREFIX)):
                # A target such as q_proj also matches in a vision tower, where text leaves B at zero.
                if not (".lora_A." in key or (".lora_B." in key and not tensor.any())):
                    raise self.unsupported(f"trained weights outside the text model ({key})")
                continue
            if not (match := _KEY.fullmatch(key.removeprefix(PREFIX))):
                raise self.unsupported(f"the tensor {key}")
            module, wrapper, kind = base.usual_name(match[1]), match[2], match[3]
            if kind.startswith("lora_"):
                factors.setdefault(match[1], {})[kind] = tensor
            elif kind == TOKEN_ROWS:
                self.rows[module] = self._token_ids(match[1], len(tensor)), tensor
            elif wrapper != "original_module":
                self.replaced[f"{module}.{kind}"] = tensor
        for module, pair in factors.items():
            if len(pair) < 2:
                raise self.misfit(f"{module} has only one of its two factors")
            a, b = pair["lora_A.weight"], pair["lora_B.weight"]
            self.updates[base.usual_name(module)] = Update(a, b, self._alpha(module, len(a)))
        if not self.updates:
            raise self.misfit("it has no LoRA factors")

    def trains_whole(self, module: str) -> bool:
        """Whether `module` is within one of `modules_to_save`."""
        return any(f".{name}." in f".{module}." for name in self._whole)

    def unties(self, embedding: str, head: str) -> bool:
        """Whether a tied base's head and embedding differ under this adapter: peft trains a copy of each."""
        if self.settings.get("ensure_weight_tying") or not any(map(self.trains_whole, (embedding, head))):
            return False
        one, other = (self.replaced.get(f"{module}.weight") for module in (embedding, head))
        return one is None or other is None or not torch.equal(one, other)

    def vocab_size(self, ends: tuple[str, str], before: int) -> int:
        """That of the model with this adapter, whose base has `before` tokens."""
        sizes = [len(self.replaced[name]) for end in ends if (name := f"{end}.weight") in self.replaced]
        return max([*(sizes or [before]), *(max(ids) + 1 for ids, _ in self.rows.values())])

    def unsupported(self, what: str) -> StrettoError:
        return StrettoError(
            f"The adapter {self.path} has {what}, which Stretto does not support. Merge it in peft, with "
            f'AutoPeftModelForCausalLM.from_pretrained("{self.path}").merge_and_unload()'
            '.save_pretrained("merged"), save its tokenizer there too, and name that folder.'
        )

    def misfit(self, cause: str) -> StrettoError:
        return StrettoError(
            f"The adapter {self.path} does not fit its base model: {cause}. Restore its files, or set "
            f"base_model_name_or_path in its {files.ADAPTER_CONFIG} to the model that it was trained on."
        )

    def _tensors(self) -> dict[str, Tensor]:
        file = self.folder / files.ADAPTER_WEIGHTS
        if not file.exists():
            files.fetch(self.path, [files.ADAPTER_WEIGHTS], revision=self.folder.name)
        if not file.exists():
            raise StrettoError(
                f"{self.path} has no {files.ADAPTER_WEIGHTS}. Stretto never unpickles weights (.bin, .pt): "
                "if you trust them, load them in peft and call save_pretrained."
            )
        try:
            return load_file(file)
        except (OSError, SafetensorError) as error:
            raise StrettoError(f"Cannot read {file}: {error}. Fetch the file again.") from error

    def _alpha(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        matching = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        return float(next(matching, self.alpha)) * (math.sqrt(rank) if self.settings.get("use_rslora") else 1)

    def _token_ids(self, module: str, count: int) -> list[int]:
        ids = self.settings.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((own for name, own in ids.items() if f".{module}".endswith(f".{name}")), None)
        if not ids or len(ids) != count:
            raise self.misfit(f"trainable_token_indices does not list the {count} rows of {module}")
        return ids
