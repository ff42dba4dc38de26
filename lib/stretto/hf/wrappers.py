"""The class that a config.json names: a family's text model, by itself or within a multimodal model."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from stretto.errors import StrettoError
from stretto.hf import quantization
from stretto.hf.config import read_config, resized, write_config
from stretto.hf.families import FAMILIES, Family
from stretto.hf.settings import Json, unsupported
from stretto.models.config import GPTConfig

TEXT = "text_config"

_TIED = "tie_word_embeddings"
_BODY = "model.language_model"  # the text model's path in every wrapper
_TEXT_PREFIX = re.compile(r"(model\.)?language_model\.(model\.)?")
_UNWRAPPED_TEXT = re.compile(r"lm_head\.|model\.(embed_tokens|layers|norm)\.")
_EXTRAS = re.compile(r"(model\.)?(mtp|mtp_layers|visual)\.")  # which transformers' text models skip
_SHARED_KEYS = re.compile(r".*\blayers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


@dataclass(frozen=True)
class Wrapper:
    model_type: str
    architecture: str
    texts: tuple[str, ...]  # the `model_type`s of its text model; the first is the default
    tied: bool = True  # its default
    ignored: tuple[str, ...] = ()  # keys of the text config that have no effect within it
    has_older_names: bool = False  # published files start with "language_model.model."


WRAPPERS = {
    wrapper.model_type: wrapper
    for wrapper in (
        Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", ("qwen3_5_text",), tied=False),
        Wrapper("gemma4", "Gemma4ForConditionalGeneration", ("gemma4_text",)),
        Wrapper("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", ("gemma4_unified_text",)),
        Wrapper(
            "gemma3",
            "Gemma3ForConditionalGeneration",
            ("gemma3_text",),
            ignored=("final_logit_softcapping",),
            has_older_names=True,
        ),
        Wrapper(
            "mistral3",
            "Mistral3ForConditionalGeneration",
            ("mistral", "ministral", "ministral3"),
            has_older_names=True,
        ),
    )
}


@dataclass(frozen=True)
class ModelClass:
    """`json` is the whole config.json. `family` has the modules' paths in the whole model."""

    json: Json
    family: Family
    config: GPTConfig
    wrapper: Wrapper | None = None

    @classmethod
    def read(cls, json: Json, stored_keys: Callable[[], Collection[str]] = tuple) -> Self:
        """`stored_keys` lists the tensors in the files, as far as is known without fetching them."""
        quantization.declared_blocks(_quantization(json))
        model_type = json.get("model_type")
        wrapper = WRAPPERS.get(str(model_type))
        if wrapper is None:
            if str(model_type) not in FAMILIES:
                raise unsupported("model_type", model_type, ", ".join([*FAMILIES, *WRAPPERS]))
            return cls(json, *read_config(_without(json, quantization.KEY)))
        if not isinstance(json.get(TEXT), dict):
            raise StrettoError(f"model_type={model_type!r} needs a {TEXT} that describes the text model.")
        try:
            family, config = read_config(_text_config(wrapper, json))
        except StrettoError as error:
            raise StrettoError(f"in {TEXT}, {error}") from error
        tied = bool(json.get(_TIED, wrapper.tied))
        # Published configs often disagree with themselves here, and transformers then goes by the files.
        if tied != config.tied and (keys := stored_keys()):
            tied = not any(key.endswith("lm_head.weight") for key in keys)
        elif _TIED not in json:
            tied = config.tied
        family = replace(family, body=_BODY, architecture=wrapper.architecture)
        return cls(json, family, replace(config, tied=tied), wrapper)

    @classmethod
    def expressing(cls, config: GPTConfig, original: Json) -> tuple[Self, bool]:
        """The class to export `config` as, and whether its config.json is still the `original` one."""
        before = cls.read(original) if original else None
        if before is None or before.wrapper is None:
            kept = resized(_without(original, quantization.KEY), config) if original else None
            family, json = write_config(config, kept)
            return cls(json, family, config), json is kept
        text = _text_config(before.wrapper, original)
        kept = resized(text, config)
        if write_config(config, kept)[1] is not kept:
            raise StrettoError(
                f"The {TEXT} of this {before.wrapper.architecture} does not describe the model. Restore the "
                "config.json that it was loaded with."
            )
        changed = {key: value for key, value in kept.items() if key not in text or text[key] != value}
        if config.tied:
            changed.pop(_TIED, None)  # the files said so, and they will again
        inner = _without(original[TEXT], quantization.KEY, *(text.keys() - kept.keys())) | changed
        json = _without(original, quantization.KEY) | {TEXT: inner}
        if not config.tied and json.get(_TIED, before.wrapper.tied):
            json[_TIED] = False
        return replace(before, json=json, config=config), True

    def dequantized(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor | quantization.Dequantized]:
        settings = _quantization(self.json)
        return quantization.dequantized(stored, quantization.declared_blocks(settings), bool(settings))

    def setting(self, key: str) -> Any:
        """A key that a wrapper may leave to its text config, such as `eos_token_id`."""
        value = self.json.get(key)
        return self.json[TEXT].get(key) if value is None and self.wrapper else value

    def with_settings(self, settings: Json) -> Self:
        """The same with these keys, in the text config too."""
        inner = {TEXT: self.json[TEXT] | settings} if self.wrapper else {}
        return replace(self, json=self.json | settings | inner)

    def usual_name(self, key: str) -> str:
        """The path of a module or a tensor of the text model, from any name that files give it."""
        if prefix := _TEXT_PREFIX.match(key):
            key = key[prefix.end() :]
        return self.family.usual_name(key.removeprefix("model.") if self.wrapper else key)

    def name_beside(self, name: str, carried: Collection[str]) -> str:
        """What to store a tensor of the text model as, so that it matches the `carried` tensors' names."""
        if not (self.wrapper and self.wrapper.has_older_names) or any(
            k.startswith("model.") for k in carried
        ):
            return name
        return "language_model." + name.replace(_BODY, "model")

    def is_carried(self, key: str) -> bool:
        """Whether a stored tensor is no part of the text model, and passes through training untouched."""
        if self.wrapper and not (_TEXT_PREFIX.match(key) or _UNWRAPPED_TEXT.match(key)):
            return True
        if _EXTRAS.match(_TEXT_PREFIX.sub("", key)):
            return True
        shared = _SHARED_KEYS.match(key)
        return shared is not None and int(shared[1]) in self._readers

    @cached_property
    def _readers(self) -> set[int]:
        """The layers that read another's keys. Files may hold their own projections, which nothing uses."""
        return {index for index, layer in enumerate(self.config.all_layers()) if layer.kv_from is not None}


def _text_config(wrapper: Wrapper, json: Json) -> Json:
    text = json[TEXT]
    # A wrapper with one kind of text model builds that, whatever the text config calls itself.
    model_type = text.get("model_type", wrapper.texts[0]) if len(wrapper.texts) > 1 else wrapper.texts[0]
    if model_type not in wrapper.texts:
        raise unsupported("model_type", model_type, ", ".join(wrapper.texts))
    return _without(text, quantization.KEY, *wrapper.ignored) | {"model_type": model_type}


def _quantization(json: Json) -> Json | None:
    text = json.get(TEXT)
    return json.get(quantization.KEY) or (text.get(quantization.KEY) if isinstance(text, dict) else None)


def _without(json: Json, *keys: str) -> Json:
    return {key: value for key, value in json.items() if key not in keys}
