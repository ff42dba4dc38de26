"""RoPE in config.json: `rope_parameters` (transformers 5), or the separate keys that came before it.

Stretto writes the separate keys, because every version reads them; version 4 ignores `rope_parameters`.
"""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from stretto.hf.rules import FULL, SLIDING, Rule, attentions, type_of
from stretto.hf.settings import Json, typed, unsupported, value_of
from stretto.models.config import GPTConfig
from stretto.models.layer_spec import AttentionSpec, LayerSpec, RopeSpec
from stretto.models.rope_scaling import (
    AnyScaling,
    LinearScaling,
    LongRopeScaling,
    ProportionalScaling,
    RopeScaling,
    YarnScaling,
    yarn_amplitude,
)
from stretto.runtime.options import Bounds

FRACTION, ORIGINAL = "partial_rotary_factor", "original_max_position_embeddings"
_SPELLINGS = {"kind": "rope_type", "original_positions": ORIGINAL, "fraction": FRACTION}


@dataclass(frozen=True)
class RopeParameters:
    """One mapping of RoPE's parameters, with the key that holds it."""

    key: str
    values: Json

    @property
    def kind(self) -> str:
        return str(self.values.get("rope_type", self.values.get("type", "default")))

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        value = self.values.get(name)
        return typed(f"{self.key}.{name}", default if value is None else value, kind)

    def spec(self, head_size: int, positions: int, partial: bool) -> RopeSpec:
        """`partial` says that the family can turn a part of each head."""
        fraction = 1.0 if self.kind == "proportional" else self.get(FRACTION, float, 1.0)
        if fraction != 1 and not partial:
            raise unsupported(FRACTION, fraction, "only 1.0 in this family")
        Bounds(above=0, most=1).require(FRACTION, fraction, whole=False)
        return RopeSpec(
            int(head_size * fraction), self.get("rope_theta", float), False, self._scaling(positions)
        )

    def _scaling(self, positions: int) -> AnyScaling | None:
        original = self.get(ORIGINAL, int, positions)
        implied = positions / max(original, 1)
        match self.kind:
            case "default":
                return None
            case "linear":
                return LinearScaling(self.get("factor", float))
            case "proportional":
                return ProportionalScaling(self.get(FRACTION, float, 1.0), self.get("factor", float, 1.0))
            case "llama3":
                factor, low, high = (self.get(f"{n}factor", float) for n in ("", "low_freq_", "high_freq_"))
                return RopeScaling(factor, low, high, original)
            case "yarn":
                return self._yarn(self.get("factor", float, implied), original)
            case "longrope":
                short, long = (self.get(name, list) for name in ("short_factor", "long_factor"))
                amplitude = self.get("attention_factor", float | None)
                return LongRopeScaling(short, long, original, self.get("factor", float, implied), amplitude)
        kinds = "'default', 'linear', 'llama3', 'yarn', 'longrope' and 'proportional'"
        raise unsupported(f"{self.key}.rope_type", self.kind, kinds)

    def _yarn(self, factor: float, original: int) -> YarnScaling:
        amplitude = self.get("attention_factor", float | None)
        above, below = (self.get(name, float, 0.0) for name in ("mscale", "mscale_all_dim"))
        if amplitude is None and above and below:
            amplitude = yarn_amplitude(factor, above) / yarn_amplitude(factor, below)
        fast, slow = self.get("beta_fast", float, 0.0) or 32.0, self.get("beta_slow", float, 0.0) or 1.0
        return YarnScaling(factor, original, fast, slow, amplitude, bool(self.values.get("truncate", True)))


def scaling_keys(scaling: AnyScaling | None) -> Json:
    if scaling is None:
        return {"rope_type": "default"}
    keys: Json = {}
    for name, value in ({"kind": scaling.kind} | asdict(scaling)).items():
        if isinstance(value, tuple):
            keys[name] = [float(each) for each in value]
        elif value is not None:
            is_number = name != "original_positions" and type(value) is int
            keys[_SPELLINGS.get(name, name)] = float(value) if is_number else value
    return keys


def ropes_of(config: GPTConfig) -> list[RopeSpec | None]:
    return [each.rope for each in attentions(config)]


class RopeRule(Rule):
    """Fine-tuning may change RoPE, and then all of its keys are written anew."""

    def revise(self, json: Json, before: GPTConfig, config: GPTConfig) -> Json:
        # Some parameters follow max_position_embeddings where they are left out.
        if ropes_of(before) == ropes_of(config) and before.max_positions == config.max_positions:
            return json
        old = json.get("rope_scaling") or json.get("rope_parameters") or {}
        replaced = ("rope_scaling", "rope_parameters", ORIGINAL)
        json = {key: value for key, value in json.items() if key not in replaced} | self.write(config)
        # These deal frequencies to an image's axes. For text, all axes have the same position.
        if axes := {key: value for key, value in old.items() if key.startswith("mrope_")}:
            json["rope_scaling"] = json.get("rope_scaling", scaling_keys(None)) | axes
        return json


@dataclass(frozen=True)
class Rope(RopeRule):
    """One RoPE for all layers."""

    base: float = 10000.0
    base_key: str = "rope_theta"
    fraction_key: str | None = None  # None: the family rotates whole heads
    fraction: float = 1.0

    def parameters(self, json: Json) -> RopeParameters:
        key = "rope_scaling" if json.get("rope_scaling") else "rope_parameters"
        values = typed(key, json.get(key) or {}, dict)
        if any(isinstance(value, dict) for value in values.values()):
            raise unsupported(key, values, "one kind of RoPE for all layers in this family")
        defaults = {
            "rope_theta": value_of(json, self.base_key, self.base, float | None),
            FRACTION: json.get(self.fraction_key or FRACTION, self.fraction),
        }
        return RopeParameters(
            key, defaults | values | ({ORIGINAL: json[ORIGINAL]} if ORIGINAL in json else {})
        )

    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        assert config.head_size
        rope = self.parameters(json).spec(config.head_size, config.max_positions, bool(self.fraction_key))
        return (layer.with_attention(rope=rope) for layer in config.all_layers())

    def write(self, config: GPTConfig) -> Json:
        json: Json = {self.base_key: config.rope_base}
        if config.rope_scaling:
            json["rope_scaling"] = scaling_keys(config.rope_scaling)
        if self.fraction_key:
            assert config.head_size
            head, size = config.head_size, config.rope_size or config.head_size
            exact = int(head * (size / head)) == size  # readers round down
            json[self.fraction_key] = size / head if exact else math.nextafter(size / head, 1)
        return json


@dataclass(frozen=True)
class RopeByType(RopeRule):
    """One RoPE for the layers with a window, and one for the others, which the separate keys describe."""

    full_base: float
    sliding_base: float
    sliding_base_key: str = ""

    def parameters(self, json: Json, kind: str) -> Json:
        by_type = value_of(json, "rope_parameters", None, dict | None) or {}
        if unknown := by_type.keys() - {FULL, SLIDING}:
            raise unsupported("rope_parameters", min(unknown), f"only {FULL} and {SLIDING} as its keys")
        own = value_of(by_type, kind, None, dict | None) or {"rope_type": "default"}
        if kind == SLIDING:
            return {"rope_theta": json.get(self.sliding_base_key, self.sliding_base)} | own
        scaling = value_of(json, "rope_scaling", None, dict | None) or {}
        return {"rope_theta": json.get("rope_theta", self.full_base)} | own | scaling

    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        def rope(attention: AttentionSpec) -> RopeSpec:
            kind = type_of(attention)
            # Here transformers always truncates YaRN's ramp.
            values = {FRACTION: json.get(FRACTION)} | self.parameters(json, kind) | {"truncate": True}
            parameters = RopeParameters(f"rope_parameters.{kind}", values)
            return parameters.spec(attention.head_size, config.max_positions, partial=False)

        for layer in config.all_layers():
            yield layer.with_attention(rope=rope(layer.attention)) if layer.attention else layer

    def write(self, config: GPTConfig) -> Json:
        by_type = self.by_type(config)
        json: Json = {"rope_parameters": by_type}
        full = by_type[FULL]
        scaling = {key: value for key, value in full.items() if key != "rope_theta"}
        json |= {"rope_theta": full["rope_theta"]} | ({"rope_scaling": scaling} if len(scaling) > 1 else {})
        if self.sliding_base_key:
            json[self.sliding_base_key] = by_type[SLIDING]["rope_theta"]
        return json

    def by_type(self, config: GPTConfig) -> Json:
        bases = {FULL: self.full_base, SLIDING: self.sliding_base}
        ropes = {kind: RopeSpec(2, base) for kind, base in bases.items()}  # a type that no layer has
        ropes |= {type_of(each): each.rope for each in attentions(config) if each.rope}
        return {kind: scaling_keys(rope.scaling) | {"rope_theta": rope.base} for kind, rope in ropes.items()}
