"""Between config.json and GPTConfig, in both directions."""

from dataclasses import fields

from stretto.errors import StrettoError
from stretto.hf.families import FAMILIES, Family
from stretto.hf.settings import Json, Key, Only, unsupported
from stretto.nn import GPTConfig

_EVERY_FAMILY = (
    Key("initializer_range", 0.02, "init_std"),
    Only("quantization_config"),
    Only("auto_map"),  # the model's own code, which is never run and may compute anything
    Only("is_causal", True),
    Only("per_layer_config"),
    Only("configuration_files"),
    Only("transformers_weights"),
)
# These shape a training run but not the function that the trained model computes.
_TRAINING_ONLY = {"dropout", "attention_dropout", "embedding_dropout", "init_std"}


def read_config(json: Json) -> tuple[Family, GPTConfig]:
    """Interpret a config.json as transformers does, or refuse it by the key that Stretto cannot honour."""
    family = FAMILIES.get(str(json.get("model_type")))
    if family is None:
        raise unsupported("model_type", json.get("model_type"), ", ".join(FAMILIES))
    values = dict(family.fixed)
    for setting in (*_EVERY_FAMILY, *family.settings):
        values |= setting.read(json, values)
    return family, GPTConfig(**values)


def write_config(config: GPTConfig, original: Json | None = None) -> tuple[Family, Json]:
    """Return a config.json that means exactly `config`: `original` if it does, else the first family's."""
    candidates = [original] if original else []
    candidates += [_write(family, config) for family in FAMILIES.values()]
    misses = []
    for json in candidates:
        try:
            family, written = read_config(json)
        except StrettoError:  # the family has no model of this shape
            continue
        wanted, got = _maths(config), _maths(written)
        lost = [
            f"{name}={got[name]!r} (not {value!r})" for name, value in wanted.items() if got[name] != value
        ]
        if not lost:
            return family, json
        misses.append((family.model_type, lost))
    nearest, lost = min(misses, key=lambda miss: len(miss[1]))
    raise StrettoError(
        f"No transformers architecture computes this model. The nearest is {nearest}, "
        f"which needs {', '.join(lost)}. Only a model trained with such settings can be exported."
    )


def _write(family: Family, config: GPTConfig) -> Json:
    json: Json = {"model_type": family.model_type, "architectures": [family.architecture]}
    for setting in (*_EVERY_FAMILY, *family.settings):
        json |= setting.write(config)
    return json


def _maths(config: GPTConfig) -> Json:
    """The fields that decide the model's function, in one spelling."""
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    values["rope_size"] = config.rope_size or config.head_size
    unused = {name for name in values if name.startswith("rope_") and config.positions != "rope"}
    return {name: value for name, value in values.items() if name not in _TRAINING_ONLY | unused}
