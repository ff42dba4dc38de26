"""SmolLM3. The earlier ones are Llamas."""

from collections.abc import Iterable
from dataclasses import replace

from stretto.errors import StrettoError
from stretto.hf.families.llama import ATTENTION_BIAS, LLAMA, MLP_BIAS, llama_settings
from stretto.hf.rope import Rope
from stretto.hf.rules import AllButEvery, Rule, Window, attentions, type_of
from stretto.hf.settings import Json, value_of
from stretto.models.config import GPTConfig
from stretto.models.layer_spec import LayerSpec


def _has_rope(json: Json, index: int) -> bool:
    listed = value_of(json, "no_rope_layers", None, list | None)  # despite its name, 1 is a layer with RoPE
    if listed is None:
        return AllButEvery(4, "no_rope_layer_interval")(json, index)
    if index >= len(listed):
        raise StrettoError(f"no_rope_layers has no entry for layer {index}.")
    return bool(listed[index])


class NoPositions(Rule):
    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        for index, layer in enumerate(config.all_layers()):
            yield layer if _has_rope(json, index) else layer.with_attention(rope=None)

    def write(self, config: GPTConfig) -> Json:
        kinds = [type_of(each) for each in attentions(config)]
        # The types are spelled out, since their default follows this list.
        return {"no_rope_layers": [int(bool(each.rope)) for each in attentions(config)], "layer_types": kinds}


SMOLLM3 = replace(
    LLAMA,
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    settings=(
        *llama_settings(
            128256, positions=32768, ffn=11008, kv_heads=4, hidden=2048, layers=36, heads=16, tied=True
        ),
        ATTENTION_BIAS,
        MLP_BIAS,
    ),
    rules=(
        Window(None, lambda json, index: not _has_rope(json, index), switched=True),
        Rope(2e6),
        NoPositions(),
    ),
)
