"""The entries of config.json that shape single layers. They apply in turn, after the settings."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from stretto.errors import StrettoError
from stretto.hf.settings import Json, unsupported, value_of
from stretto.models.config import GPTConfig
from stretto.models.layer_spec import AttentionSpec, LayerSpec

FULL, SLIDING = "full_attention", "sliding_attention"

type Pattern = Callable[[Json, int], bool]  # whether a layer is of the other type than FULL


class Rule:
    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        """Return the layers of `config`, which holds what is decided so far, with this entry applied."""
        raise NotImplementedError

    def write(self, config: GPTConfig) -> Json:
        """Return the keys for config.json. They may lose information: callers read them back to see."""
        return {}

    def revise(self, json: Json, before: GPTConfig, config: GPTConfig) -> Json:
        """Return `json`, which meant `before`, with what fine-tuning has changed in `config`."""
        return json


def attentions(config: GPTConfig) -> list[AttentionSpec]:
    return [layer.attention for layer in config.all_layers() if layer.attention]


def type_of(attention: AttentionSpec) -> str:
    return FULL if attention.window is None else SLIDING


def layer_types(json: Json, layers: int, other: str, pattern: Pattern) -> list[str]:
    """The type of each layer: FULL or `other`."""
    listed = value_of(json, "layer_types", None, list | None)
    if listed is None:
        return [other if pattern(json, index) else FULL for index in range(layers)]
    if len(listed) != layers:
        raise StrettoError(f"layer_types has {len(listed)} entries, and the model {layers} layers.")
    if unknown := [kind for kind in listed if kind not in (FULL, other)]:
        raise unsupported("layer_types", unknown[0], f"{FULL!r} and {other!r} in this family")
    return list(listed)


@dataclass(frozen=True)
class AllButEvery:
    """The pattern in which each `period`th layer is FULL. `key` may set the period."""

    period: int
    key: str = ""

    def __call__(self, json: Json, index: int) -> bool:
        if (period := value_of(json, self.key, self.period, int)) < 1:
            raise StrettoError(f"{self.key}={period} must be 1 or more.")
        return (index + 1) % period != 0


@dataclass(frozen=True)
class Always(Rule):
    """What the architecture itself decides of every layer, and of its attention."""

    layer: Json = field(default_factory=dict)
    attention: Json = field(default_factory=dict)

    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        return (
            replace(layer, **self.layer).with_attention(**self.attention) for layer in config.all_layers()
        )


@dataclass(frozen=True)
class Window(Rule):
    """The sliding window, in the layers that `layer_types` names, or else those of the `pattern`."""

    default: int | None
    pattern: Pattern = lambda json, index: True
    switched: bool = False  # by use_sliding_window
    ends_full: bool = False  # the last layer has none, whatever is listed

    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        window = value_of(json, "sliding_window", self.default, int | None)
        if self.switched and not json.get("use_sliding_window"):
            window = None
        kinds = layer_types(json, config.layers, SLIDING, self.pattern)
        if window is None and json.get("layer_types") and SLIDING in kinds:
            raise StrettoError(f"layer_types has {SLIDING!r}, but no sliding_window is in use.")
        if self.ends_full:
            kinds[-1] = FULL
        return (
            layer.with_attention(window=window if kind == SLIDING else None)
            for layer, kind in zip(config.all_layers(), kinds, strict=True)
        )

    def write(self, config: GPTConfig) -> Json:
        window = next((each.window for each in attentions(config) if each.window), None)
        json: Json = {"sliding_window": window}
        if self.switched:
            json |= {"use_sliding_window": window is not None, "max_window_layers": 0}
        kinds = [type_of(each) for each in attentions(config)]
        if window is None and isinstance(self.pattern, AllButEvery):  # these families need a number
            return {"sliding_window": self.default, "layer_types": kinds}
        is_implied = window is None or kinds == layer_types(json, config.layers, SLIDING, self.pattern)
        return json if is_implied else json | {"layer_types": kinds}
