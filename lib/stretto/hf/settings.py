"""The entries of config.json, each able to read itself into GPTConfig fields and to write itself back."""

from dataclasses import dataclass
from typing import Any, Protocol, get_type_hints

from stretto.errors import StrettoError
from stretto.models.config import GPTConfig

type Json = dict[str, Any]

_FIELD_TYPES = get_type_hints(GPTConfig)
# transformers has several spellings of each function; the first is the one that is written.
_ACTIVATIONS = {
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate", "gelu_python_tanh"),
    "gelu": ("gelu", "gelu_python"),
    "relu": ("relu",),
    "silu": ("silu", "swish"),
}


class Setting(Protocol):
    def read(self, json: Json, fields: Json) -> Json:
        """Return the GPTConfig fields that this entry decides; `fields` holds those decided so far."""

    def write(self, config: GPTConfig) -> Json:
        """Return the keys for config.json. They may lose information: callers read them back to see."""


def unsupported(key: str, value: object, supported: str) -> StrettoError:
    return StrettoError(f"{key}={value!r} is not supported; Stretto supports {supported}.")


def typed(key: str, value: Any, kind: Any) -> Any:
    if kind in (float, float | None) and type(value) is int:
        return float(value)
    if not isinstance(value, kind):
        raise StrettoError(f"{key}={value!r} must be of type {getattr(kind, '__name__', kind)}.")
    return value


@dataclass(frozen=True)
class Key:
    """One key that holds the value of one or more fields, with transformers' default."""

    name: str
    default: Any
    fields: str  # separated by spaces
    alias: str = ""  # another spelling, which transformers lets win

    def read(self, json: Json, fields: Json) -> Json:
        value = json.get(self.alias, json.get(self.name, self.default))
        return {field: typed(self.name, value, _FIELD_TYPES[field]) for field in self.fields.split()}

    def write(self, config: GPTConfig) -> Json:
        return {self.name: getattr(config, self.fields.split()[0])}


@dataclass(frozen=True)
class RotaryDim(Key):
    """GPT-J's count of rotated dimensions, which has no spelling for "all"."""

    def write(self, config: GPTConfig) -> Json:
        return {self.name: config.rope_size or config.head_size}


@dataclass(frozen=True)
class Only:
    """A key that changes the maths, and of which Stretto implements only the default."""

    name: str
    default: Any = None

    def read(self, json: Json, fields: Json) -> Json:
        if json.get(self.name, self.default) != self.default:
            supported = "only models without it" if self.default is None else f"only {self.default!r}"
            raise unsupported(self.name, json[self.name], supported)
        return {}

    def write(self, config: GPTConfig) -> Json:
        return {}


@dataclass(frozen=True)
class Activation:
    name: str
    default: str

    def read(self, json: Json, fields: Json) -> Json:
        spelling = json.get(self.name, self.default)
        for activation, spellings in _ACTIVATIONS.items():
            if spelling in spellings:
                return {"activation": activation}
        raise unsupported(self.name, spelling, ", ".join(sum(_ACTIVATIONS.values(), ())))

    def write(self, config: GPTConfig) -> Json:
        return {self.name: _ACTIVATIONS[config.activation][0]}


class ParallelResidual:
    def read(self, json: Json, fields: Json) -> Json:
        return {"block": "parallel" if json.get("use_parallel_residual", True) else "sequential"}

    def write(self, config: GPTConfig) -> Json:
        return {"use_parallel_residual": config.block != "sequential"}


class WholeHeads:
    """transformers refuses these families when the heads do not divide the width, whatever the head size."""

    def read(self, json: Json, fields: Json) -> Json:
        if fields["heads"] < 1 or fields["hidden_size"] % fields["heads"]:
            raise StrettoError(f"heads={fields['heads']} must divide hidden_size={fields['hidden_size']}.")
        return {}

    def write(self, config: GPTConfig) -> Json:
        return {}


def value_of(json: Json, key: str, default: Any, kind: Any) -> Any:
    return typed(key, json.get(key, default), kind)


def positive(json: Json, key: str, default: float) -> float:
    if (value := value_of(json, key, default, float)) <= 0:
        raise StrettoError(f"{key}={value} must be more than 0.")
    return value
