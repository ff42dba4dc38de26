"""Granite: a Llama with four multipliers."""

from collections.abc import Iterable
from dataclasses import replace

from stretto.hf.families.llama import ATTENTION_BIAS, LLAMA, MLP_BIAS, llama_settings
from stretto.hf.rope import Rope
from stretto.hf.rules import Rule, attentions
from stretto.hf.settings import Json, Key, positive
from stretto.models.config import GPTConfig
from stretto.models.layer_spec import LayerSpec


class LogitDivisor:
    def read(self, json: Json, fields: Json) -> Json:
        return {"logit_scale": 1 / positive(json, "logits_scaling", 1.0)}

    def write(self, config: GPTConfig) -> Json:
        return {"logits_scaling": 1 / config.logit_scale}


class Multipliers(Rule):
    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        residual, scale = (positive(json, f"{name}_multiplier", 1.0) for name in ("residual", "attention"))
        for layer in config.all_layers():
            yield replace(layer, residual_scale=residual).with_attention(scale=scale)

    def write(self, config: GPTConfig) -> Json:
        scales = [each.scale or each.head_size**-0.5 for each in attentions(config)]
        residual = config.layer(0).residual_scale
        return {"residual_multiplier": residual, "attention_multiplier": scales[0] if scales else 1.0}


GRANITE = replace(
    LLAMA,
    model_type="granite",
    architecture="GraniteForCausalLM",
    settings=(
        *llama_settings(vocab=32000, positions=2048, ffn=11008),
        ATTENTION_BIAS,
        MLP_BIAS,
        Key("embedding_multiplier", 1.0, "embedding_scale"),
        LogitDivisor(),
    ),
    rules=(Multipliers(), Rope()),
)
