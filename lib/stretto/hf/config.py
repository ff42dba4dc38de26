"""Between config.json and GPTConfig, in both directions."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from typing import Any

from stretto.errors import StrettoError
from stretto.hf.families import FAMILIES, Family
from stretto.hf.rules import Rule
from stretto.hf.settings import Json, Key, Only, Setting, unsupported
from stretto.models.config import ROPE_KEYS, GPTConfig
from stretto.models.rope_scaling import ProportionalScaling

_EVERY_FAMILY: tuple[Setting, ...] = (
    Key("initializer_range", 0.02, "init_std"),
    Only("quantization_config"),
    Only("is_causal", True),
    Only("configuration_files"),
    Only("transformers_weights"),
)
# These are refused unless the family lists them as `known`.
_SOME_FAMILIES = (
    Only("auto_map"),  # the model's own code, which is never run and may compute anything
    Only("per_layer_config"),
)
DROPOUT_KEYS = ("dropout", "attention_dropout", "embedding_dropout")
CONTEXT_KEYS = (*ROPE_KEYS, "max_positions")
# These shape a training run but not the function that the trained model computes.
_TRAINING_ONLY = {*DROPOUT_KEYS, "init_std"}


def read_config(json: Json) -> tuple[Family, GPTConfig]:
    """Interpret a config.json as transformers does, or refuse it by the key that Stretto cannot honour."""
    family = FAMILIES.get(str(json.get("model_type")))
    if family is None:
        raise unsupported("model_type", json.get("model_type"), ", ".join(FAMILIES))
    values = dict(family.fixed)
    unknown = (key for key in _SOME_FAMILIES if key.name not in family.known)
    for setting in (*_EVERY_FAMILY, *unknown, *family.settings):
        values |= setting.read(json, values)
    config = GPTConfig(**values)
    for rule in family.rules:
        config = config.with_layers(rule.read(json, config))
    return family, config


def write_config(config: GPTConfig, original: Json | None = None) -> tuple[Family, Json]:
    """Return a config.json that means exactly `config`: `original` if it does, else the first family's."""
    misses = []
    for json in chain([original] if original else [], (_write(each, config) for each in FAMILIES.values())):
        try:
            family, written = read_config(json)
        except StrettoError:  # the family has no model of this shape
            continue
        lost = _differences(config, written)
        if not lost:
            return family, json
        misses.append((family.model_type, lost))
    message = "No transformers architecture computes this model."
    if misses:
        nearest, lost = min(misses, key=lambda miss: len(miss[1]))
        message += (
            f" The nearest is {nearest}, which needs {', '.join(lost)}. "
            "Only a model trained with such settings can be exported."
        )
    raise StrettoError(message)


def resized(original: Json, config: GPTConfig) -> Json:
    """A pretrained model's config.json, with the values of `config` that fine-tuning can change."""
    family, before = read_config(original)
    json = dict(original)
    for key in family.settings:
        if isinstance(key, Key) and key.fields in ("vocab_size", "max_positions", "tied"):
            value = getattr(config, key.fields)
            if value != getattr(before, key.fields):
                json |= dict.fromkeys([key.name, *({key.alias} & json.keys())], value)
    for rule in family.rules:
        json = rule.revise(json, before, config)
    return json


def overridden(family: Family, config: GPTConfig, keys: Json, prefix: str = "") -> GPTConfig:
    """A pretrained model's config with other dropout, or another context that its family can express.

    `prefix` goes before the keys in messages.
    """
    allowed = (*DROPOUT_KEYS, *(CONTEXT_KEYS if config.positions == "rope" else ()))
    if fixed := [name for name in keys if name not in allowed]:
        source = f"{prefix}pretrained" if prefix else "A pretrained model"
        raise StrettoError(
            f"{source} brings its architecture, so {prefix}{fixed[0]} cannot be set. "
            "Remove that key, or the preset that sets it."
        )
    changed = config.overridden(**keys)
    own = config.rope_scaling
    if isinstance(own, ProportionalScaling) and not isinstance(changed.rope_scaling, ProportionalScaling):
        raise StrettoError(
            f"This {prefix}rope_scaling would turn dimensions that the model was trained not to turn. For "
            f"four times the context, give it kind: proportional, fraction: {own.fraction}, factor: "
            f"{4 * own.factor:g}."
        )
    if names := " and ".join(prefix + name for name in ROPE_KEYS if name in keys):
        try:
            lost = _differences(changed, read_config(_write(family, changed))[1])
        except StrettoError as error:
            raise StrettoError(f"No {family.model_type} model can have this {names}: {error}") from error
        if lost:
            raise StrettoError(f"No {family.model_type} model can have this {names}. It needs {lost[0]}.")
    return changed


def _write(family: Family, config: GPTConfig) -> Json:
    json: Json = {"model_type": family.model_type, "architectures": [family.architecture]}
    entries: tuple[Setting | Rule, ...] = (*_EVERY_FAMILY, *family.settings, *family.rules)
    for entry in entries:
        json |= entry.write(config)
    return json


def _differences(config: GPTConfig, written: GPTConfig) -> list[str]:
    """The fields of `written` that make it compute another function than `config`."""
    wanted, got = (c.to_dict() | {"rope_size": c.rope_size or c.head_size} for c in (config, written))
    both_rope = config.positions == written.positions == "rope"
    ignored = {*_TRAINING_ONLY, "layer_specs"}
    names = [name for name in wanted if name not in ignored and (both_rope or "rope" not in name)]
    lost = [line for name in names for line in _unequal(name, wanted[name], got[name])]
    if config.layer_specs or written.layer_specs:
        pairs = enumerate(zip(_layers(config), _layers(written), strict=True))
        by_layer = (list(_unequal(f"layer_specs[{index}]", *pair)) for index, pair in pairs)
        lost += next(filter(None, by_layer), [])
    return lost


def _layers(config: GPTConfig) -> Iterator[Json]:
    for layer in config.all_layers():
        if attention := layer.attention:
            layer = layer.with_attention(scale=attention.scale or attention.head_size**-0.5)
        yield asdict(layer)


def _unequal(name: str, wanted: Any, got: Any) -> Iterator[str]:
    if isinstance(wanted, dict) and isinstance(got, dict) and wanted.keys() == got.keys():
        for key in wanted:
            yield from _unequal(f"{name}.{key}", wanted[key], got[key])
    elif not (
        math.isclose(wanted, got, rel_tol=1e-12) if type(wanted) is type(got) is float else wanted == got
    ):
        yield f"{name}={got!r} (not {wanted!r})"
