"""The `model.*` and `lora.*` keys."""

import re
from dataclasses import MISSING, Field, dataclass, fields, make_dataclass
from typing import Any, get_type_hints

from stretto.config.checks import at_least
from stretto.data.config import Texts
from stretto.errors import StrettoError
from stretto.models.config import GPTConfig
from stretto.runtime.options import explanation_of, option


@dataclass
class PretrainedModelConfig:
    pretrained: str | None = option(
        None, "hub id or folder; brings weights, tokenizer and the values of the model keys that are null"
    )


def _nullable(argument: Field[Any]) -> tuple[str, Any, Any]:
    """The `model.*` key for an argument of GPTConfig."""
    explanation = explanation_of(argument)
    if argument.default not in (MISSING, None):
        explanation += f"; null is {str(argument.default).lower()}"
    hint = get_type_hints(GPTConfig)[argument.name]
    # A nested dataclass stays the plain mapping that a preset or the command line gives.
    kind = Any if argument.name in ("rope_scaling", "layer_specs") else hint | None
    return argument.name, kind, option(None, explanation)


# GPTConfig's arguments. One that is null takes the pretrained model's value, or GPTConfig's default.
ArchitectureConfig: Any = make_dataclass("ArchitectureConfig", map(_nullable, fields(GPTConfig)))


@dataclass
class ModelConfig(ArchitectureConfig, PretrainedModelConfig):
    _target_: str | None = option(None, "import path of your own model class")
    args: dict[str, Any] = option({}, "its further arguments, as +model.args.NAME=VALUE")

    def given(self) -> dict[str, Any]:
        """The arguments of GPTConfig that are not null."""
        values = {key.name: getattr(self, key.name) for key in fields(GPTConfig)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass
class LoraConfig:
    rank: int = option(
        0, "0 trains all weights; an adapter as model.pretrained is trained on at its rank", most=2**16
    )
    alpha: float | None = option(
        None, "the update is scaled by alpha / rank; null is twice the rank", above=0
    )
    targets: Texts = option(
        None, "the layers to adapt, as [q_proj,v_proj]; null: every linear layer in the blocks"
    )
    dropout: float | None = option(None, "dropout on the input of each update; null is none", below=1)
    also_train: Texts = option(None, "modules that are trained whole, as [lm_head,norm]")
    tokens: Texts = option(
        None,
        "tokens whose rows are trained, beside new ones; null: markers that the model never saw",
    )

    def __post_init__(self) -> None:
        at_least(0, "lora.", self, "rank")
        if self.alpha is not None and not (self.rank and self.alpha > 0):
            raise StrettoError(f"lora.alpha={self.alpha} must be positive, and needs lora.rank of 1 or more.")
        for key in ("targets", "dropout", "also_train", "tokens"):
            if getattr(self, key) and not self.rank:
                raise StrettoError(
                    f"lora.{key} needs lora.rank of 1 or more. Set that, or remove lora.{key}."
                )
        if self.listed("targets") == []:
            raise StrettoError("lora.targets is empty. Name some layers, or set it to null for all.")
        self.listed("also_train")

    def listed(self, key: str) -> list[str] | None:
        """The module names under `key`: sorted, and each once."""
        if (value := getattr(self, key)) is None:
            return None
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in names):
            raise StrettoError(
                f"lora.{key}={value} must be names of modules. Write it as lora.{key}=[NAME,NAME]."
            )
        # In a regular expression, a comma separates nothing.
        is_plain_list = isinstance(value, str) and re.fullmatch(r"[\w.,\s-]*", value)
        return sorted(set(value.replace(",", " ").split() if is_plain_list else names))
