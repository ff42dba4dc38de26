"""The entries of config.json, each able to read itself into GPTConfig fields and to write itself back."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, get_type_hints

from stretto.errors import StrettoError
from stretto.models.config import GPTConfig, RopeScaling

type Json = dict[str, Any]

_FIELD_TYPES = get_type_hints(GPTConfig)
# transformers has several spellings of each function; the first is the one that is written.
_ACTIVATIONS = {
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate", "gelu_python_tanh"),
    "gelu": ("gelu", "gelu_python"),
    "relu": ("relu",),
    "silu": ("silu", "swish"),
}
_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Setting(Protocol):
    def read(self, json: Json, fields: Json) -> Json:
        """Return the GPTConfig fields that this entry decides; `fields` holds those decided so far."""

    def write(self, config: GPTConfig) -> Json:
        """Return the keys for config.json. They may lose information: callers read them back to see."""


def unsupported(key: str, value: object, supported: str) -> StrettoError:
    return StrettoError(f"{key}={value!r} is not supported; Stretto supports {supported}.")


def _typed(key: str, value: Any, kind: Any) -> Any:
    if kind is float and type(value) is int:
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
        return {field: _typed(self.name, value, _FIELD_TYPES[field]) for field in self.fields.split()}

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


@dataclass(frozen=True)
class Rope:
    """RoPE, from `rope_parameters` (transformers 5) or from the separate keys that came before it."""

    base_key: str = "rope_theta"
    fraction_key: str | None = None  # None: the family rotates whole heads
    fraction: float = 1.0

    def read(self, json: Json, fields: Json) -> Json:
        key = "rope_scaling" if json.get("rope_scaling") else "rope_parameters"
        rope = _typed(key, json.get(key) or {}, dict)
        if any(isinstance(value, dict) for value in rope.values()):
            raise unsupported(key, rope, "one kind of RoPE for all layers")
        base = rope.get("rope_theta", json.get(self.base_key, 10000.0))
        return {
            "rope_base": _typed(self.base_key, base, float),
            "rope_size": self._read_size(rope, json, fields),
            "rope_scaling": self._read_scaling(key, rope, json, fields),
        }

    def _read_size(self, rope: Json, json: Json, fields: Json) -> int | None:
        key = "partial_rotary_factor"
        fraction = rope.get(key, json.get(self.fraction_key or key, self.fraction))
        if fraction in (1, None):
            return None
        if self.fraction_key is None:
            raise unsupported(key, fraction, "only 1.0 in this family")
        return int(fields["hidden_size"] // fields["heads"] * _typed(self.fraction_key, fraction, float))

    def _read_scaling(self, key: str, rope: Json, json: Json, fields: Json) -> RopeScaling | None:
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "default":
            return None
        if kind != "llama3":
            raise unsupported(f"{key}.rope_type", kind, "'default' and 'llama3'")
        *factors, length = _LLAMA3_KEYS
        factor, low, high = (_typed(f"{key}.{name}", rope.get(name), float) for name in factors)
        positions = json.get(length, rope.get(length, fields["max_positions"]))
        return RopeScaling(factor, low, high, _typed(length, positions, int))

    def write(self, config: GPTConfig) -> Json:
        # The separate keys, because every version reads them; version 4 ignores `rope_parameters` in silence.
        json: Json = {self.base_key: config.rope_base}
        if scaling := config.rope_scaling:
            values = (
                scaling.factor,
                scaling.low_freq_factor,
                scaling.high_freq_factor,
                scaling.original_positions,
            )
            json["rope_scaling"] = {"rope_type": "llama3", **dict(zip(_LLAMA3_KEYS, values, strict=True))}
        if self.fraction_key:
            head = config.hidden_size // config.heads
            size = config.rope_size or head
            exact = int(head * (size / head)) == size  # readers round down
            json[self.fraction_key] = size / head if exact else math.nextafter(size / head, 1)
        return json


@dataclass(frozen=True)
class Window:
    """The sliding window. Qwen has a switch for it, and starts it at layer `max_window_layers`."""

    switched: bool

    def read(self, json: Json, fields: Json) -> Json:
        window = _typed("sliding_window", json.get("sliding_window", 4096), int | None)
        if window is None or (self.switched and not json.get("use_sliding_window")):
            return {"window": None}
        first = _typed("max_window_layers", json.get("max_window_layers", 28), int) if self.switched else 0
        kinds = ["sliding_attention" if i >= first else "full_attention" for i in range(fields["layers"])]
        kinds = json.get("layer_types") or kinds
        if set(kinds) not in ({"sliding_attention"}, {"full_attention"}):
            key = "layer_types" if json.get("layer_types") else "max_window_layers"
            raise unsupported(key, json.get(key, first), "a sliding window in all layers or in none")
        return {"window": window if "sliding_attention" in kinds else None}

    def write(self, config: GPTConfig) -> Json:
        switch = {"use_sliding_window": config.window is not None, "max_window_layers": 0}
        return {"sliding_window": config.window, **(switch if self.switched else {})}
