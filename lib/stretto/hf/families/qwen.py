"""Qwen2, Qwen3 and Qwen3.5."""

from collections.abc import Iterable
from dataclasses import replace

from stretto.hf.families.llama import ATTENTION_BIAS, LLAMA, QK_NORMS, llama_settings
from stretto.hf.rope import FRACTION, Rope
from stretto.hf.rules import FULL, AllButEvery, Always, Rule, Window, layer_types
from stretto.hf.settings import Json, Only, unsupported, value_of
from stretto.models.config import GPTConfig
from stretto.models.layer_spec import DeltaNetSpec, LayerSpec

_LINEAR = "linear_attention"
_DELTA_NET_KEYS = {
    "key_heads": ("linear_num_key_heads", 16),
    "value_heads": ("linear_num_value_heads", 32),
    "key_size": ("linear_key_head_dim", 128),
    "value_size": ("linear_value_head_dim", 128),
    "conv_size": ("linear_conv_kernel_dim", 4),
}
_WINDOW = Window(
    4096, lambda json, index: index >= value_of(json, "max_window_layers", 28, int), switched=True
)


class DeltaNets(Rule):
    """Gated DeltaNet in place of most layers' attention."""

    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        if config.activation != "silu":  # it is also the convolution's
            raise unsupported("hidden_act", json["hidden_act"], "only 'silu' in this family")
        sizes = {name: value_of(json, key, default, int) for name, (key, default) in _DELTA_NET_KEYS.items()}
        kinds = layer_types(json, config.layers, _LINEAR, AllButEvery(4, "full_attention_interval"))
        return (
            replace(layer, mixer=DeltaNetSpec(**sizes)) if kind == _LINEAR else layer
            for layer, kind in zip(config.all_layers(), kinds, strict=True)
        )

    def write(self, config: GPTConfig) -> Json:
        layers = config.all_layers()
        json: Json = {"layer_types": [FULL if layer.attention else _LINEAR for layer in layers]}
        if mixers := [layer.mixer for layer in layers if not layer.attention]:
            json |= {key: getattr(mixers[0], name) for name, (key, _) in _DELTA_NET_KEYS.items()}
        return json


QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    settings=llama_settings(vocab=151936, positions=32768, ffn=22016, kv_heads=32),
    rules=(_WINDOW, Rope()),
    fixed={**LLAMA.fixed, "qkv_bias": True},
)

QWEN3 = replace(
    LLAMA,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    settings=(
        *llama_settings(vocab=151936, positions=32768, ffn=22016, kv_heads=32, head=128),
        ATTENTION_BIAS,
    ),
    rules=(_WINDOW, Rope()),
    fixed={**LLAMA.fixed, "qk_norm": True},
    modules=LLAMA.modules | QK_NORMS,
)

QWEN3_5 = replace(
    QWEN3,
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    settings=(
        *llama_settings(vocab=248320, positions=32768, ffn=12288, kv_heads=4, head=256, heads=16),
        ATTENTION_BIAS,
        Only("attn_output_gate", True),
    ),
    rules=(Always(attention={"gated": True}), Rope(fraction_key=FRACTION, fraction=0.25), DeltaNets()),
    fixed={**QWEN3.fixed, "zero_centered": True},
    delta_net={
        "attention.inputs": " ".join(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")),
        "attention.conv": "linear_attn.conv1d",
        "attention.decay": "linear_attn",
        "attention.norm": "linear_attn.norm",
        "attention.out": "linear_attn.out_proj",
    },
)
