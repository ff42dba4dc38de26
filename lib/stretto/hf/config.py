"""Between config.json and GPTConfig, in both directions."""

from stretto.errors import StrettoError
from stretto.hf.families import FAMILIES, Family
from stretto.hf.settings import Json, Key, Only, Setting, unsupported
from stretto.models.config import GPTConfig

_EVERY_FAMILY: tuple[Setting, ...] = (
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
        lost = _differences(config, written)
        if not lost:
            return family, json
        misses.append((family.model_type, lost))
    nearest, lost = min(misses, key=lambda miss: len(miss[1]))
    raise StrettoError(
        f"No transformers architecture computes this model. The nearest is {nearest}, "
        f"which needs {', '.join(lost)}. Only a model trained with such settings can be exported."
    )


def resized(original: Json, config: GPTConfig) -> Json:
    """A pretrained model's config.json, with the values of `config` that fine-tuning can change."""
    family, before = read_config(original)
    json = dict(original)
    for key in family.settings:
        if isinstance(key, Key) and key.fields in ("vocab_size", "max_positions", "tied"):
            value = getattr(config, key.fields)
            if value != getattr(before, key.fields):
                json |= dict.fromkeys([key.name, *({key.alias} & json.keys())], value)
    return json


def _write(family: Family, config: GPTConfig) -> Json:
    json: Json = {"model_type": family.model_type, "architectures": [family.architecture]}
    for setting in (*_EVERY_FAMILY, *family.settings):
        json |= setting.write(config)
    return json


def _differences(config: GPTConfig, written: GPTConfig) -> list[str]:
    """The fields of `written` that make it compute another function than `config`."""
    wanted, got = (c.to_dict() | {"rope_size": c.rope_size or c.head_size} for c in (config, written))
    both_rope = config.positions == written.positions == "rope"
    names = [name for name in wanted if name not in _TRAINING_ONLY and (both_rope or "rope" not in name)]
    return [f"{name}={got[name]!r} (not {wanted[name]!r})" for name in names if got[name] != wanted[name]]
