"""Mistral, Ministral and Ministral 3."""

from collections.abc import Iterable
from dataclasses import replace

from stretto.hf.families.llama import LLAMA, llama_settings
from stretto.hf.rope import ORIGINAL, Rope, RopeParameters, scaling_keys
from stretto.hf.rules import Window, attentions
from stretto.hf.settings import Json, Only
from stretto.models.config import GPTConfig
from stretto.models.layer_spec import LayerSpec, QueryGrowth

_RATE = "llama_4_scaling_beta"
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "attention_factor": 1.0,
    ORIGINAL: 16384,
    _RATE: 0.1,
}


class RopeWithGrowth(Rope):
    """The growth of queries with their position is among RoPE's parameters."""

    def parameters(self, json: Json) -> RopeParameters:
        return super().parameters(json | {"rope_parameters": json.get("rope_parameters") or _DEFAULT_ROPE})

    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        values = self.parameters(json)
        growth = QueryGrowth(values.get(_RATE, float), values.get(ORIGINAL, int, config.max_positions))
        return (layer.with_attention(query_growth=growth) for layer in super().read(json, config))

    def write(self, config: GPTConfig) -> Json:
        growths = [each.query_growth for each in attentions(config) if each.query_growth]
        growth = {_RATE: float(growths[0].rate), ORIGINAL: growths[0].period} if growths else {}
        return {
            "rope_parameters": growth | scaling_keys(config.rope_scaling) | {"rope_theta": config.rope_base}
        }


MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    settings=llama_settings(vocab=32000, positions=131072, ffn=14336, kv_heads=8),
    rules=(Window(4096), Rope()),
)

MINISTRAL = replace(MISTRAL, model_type="ministral", architecture="MinistralForCausalLM")

MINISTRAL3 = replace(
    LLAMA,
    model_type="ministral3",
    architecture="Ministral3ForCausalLM",
    settings=(
        *llama_settings(vocab=131072, positions=262144, ffn=14336, kv_heads=8, head=128, layers=34, eps=1e-5),
        Only("layer_types"),
    ),
    rules=(Window(None), RopeWithGrowth()),
)
