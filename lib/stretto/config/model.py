"""The `model.*` and `lora.*` keys."""

from dataclasses import MISSING, Field, dataclass, fields, is_dataclass, make_dataclass
from typing import Any, get_args, get_type_hints

from stretto.config.checks import at_least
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
    kind = Any if any(map(is_dataclass, get_args(hint))) else hint | None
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
    rank: int = option(0, "0 trains all weights")
    alpha: float | None = option(None, "the update is scaled by alpha / rank; null is twice the rank")

    def __post_init__(self) -> None:
        at_least(0, "lora.", self, "rank")
        if self.alpha is not None and not (self.rank and self.alpha > 0):
            raise StrettoError(f"lora.alpha={self.alpha} must be positive, and needs lora.rank of 1 or more.")
