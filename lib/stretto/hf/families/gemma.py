"""Gemma 2, 3 and 4."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from stretto.hf.families.llama import ATTENTION_BIAS, LLAMA, POST_NORMS, QK_NORMS, llama_settings
from stretto.hf.rope import Rope, RopeByType
from stretto.hf.rules import FULL, SLIDING, AllButEvery, Always, Rule, Window, attentions, type_of
from stretto.hf.settings import (
    Activation,
    Json,
    Key,
    Only,
    Setting,
    WholeHeads,
    positive,
    unsupported,
    value_of,
)
from stretto.models.config import GPTConfig
from stretto.models.layer_spec import LayerSpec

_PER_LAYER_KEYS = {"head_dim": "head_size", "num_key_value_heads": "kv_heads"}
_PER_LAYER_VOCABULARY = "vocab_size_per_layer_input"
_GEMMA4_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class ScaledEmbedding:
    def read(self, json: Json, fields: Json) -> Json:
        return {"embedding_scale": abs(fields["hidden_size"]) ** 0.5}

    def write(self, config: GPTConfig) -> Json:
        return {}


class CausalText:
    """An image's tokens may see each other. Text has none."""

    def read(self, json: Json, fields: Json) -> Json:
        if (value := json.get("use_bidirectional_attention")) not in (None, False, "vision"):
            raise unsupported("use_bidirectional_attention", value, "only causal attention over text")
        return {}

    def write(self, config: GPTConfig) -> Json:
        return {}


@dataclass(frozen=True)
class Scores(Rule):
    """The scale and the soft cap of the attention's scores."""

    cap: float | None

    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        size = positive(json, "query_pre_attn_scalar", 256)
        scale = None if size == config.head_size else size**-0.5
        cap = value_of(json, "attn_logit_softcapping", self.cap, float | None)
        return (layer.with_attention(scale=scale, soft_cap=cap) for layer in config.all_layers())

    def write(self, config: GPTConfig) -> Json:
        return {
            key: value
            for each in attentions(config)[:1]
            for key, value in (
                ("query_pre_attn_scalar", round(each.scale**-2) if each.scale else each.head_size),
                ("attn_logit_softcapping", each.soft_cap and float(each.soft_cap)),
            )
        }


class HeadsByLayer(Rule):
    """The layers without a window have other heads, and may take their keys as values."""

    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        keys_as_values = value_of(json, "attention_k_eq_v", False, bool)
        full = {"head_size": value_of(json, "global_head_dim", 512, int)}
        if keys_as_values and (heads := value_of(json, "num_global_key_value_heads", None, int | None)):
            full["kv_heads"] = heads
        listed = self._listed(json, config.layers) if "per_layer_config" in json else None
        for index, layer in enumerate(config.all_layers()):
            is_full = layer.attention is not None and layer.attention.window is None
            sizes = listed.get(index, {}) if listed is not None else full if is_full else {}
            yield layer.with_attention(keys_as_values=keys_as_values and is_full, **sizes)

    def _listed(self, json: Json, layers: int) -> dict[int, Json]:
        listed = {}
        for index, own in (value_of(json, "per_layer_config", None, dict | None) or {}).items():
            is_layer = str(index).isdecimal() and int(index) < layers
            if not (is_layer and isinstance(own, dict) and own.keys() <= _PER_LAYER_KEYS.keys()):
                raise unsupported("per_layer_config", {index: own}, f"only {' and '.join(_PER_LAYER_KEYS)}")
            listed[int(index)] = {_PER_LAYER_KEYS[key]: value for key, value in own.items()}
        return listed

    def write(self, config: GPTConfig) -> Json:
        by_type = {type_of(each): each for each in attentions(config)}
        if FULL not in by_type:
            return {}
        full, sliding = by_type[FULL], by_type.get(SLIDING, by_type[FULL])
        return {key: getattr(sliding, name) for key, name in _PER_LAYER_KEYS.items()} | {
            "global_head_dim": full.head_size,
            "num_global_key_value_heads": full.kv_heads,
            "attention_k_eq_v": full.keys_as_values,
        }


class OnlyRopeParameters(RopeByType):
    """Gemma 4 came after the separate keys, and does not read them."""

    def parameters(self, json: Json, kind: str) -> Json:
        if json.get("rope_scaling"):
            raise unsupported("rope_scaling", json["rope_scaling"], "only rope_parameters in this family")
        return super().parameters({"rope_parameters": json.get("rope_parameters") or _GEMMA4_ROPE}, kind)

    def write(self, config: GPTConfig) -> Json:
        return {"rope_parameters": self.by_type(config)}


class SharedKeys(Rule):
    """The last layers read the keys and values of the last earlier layer of their type."""

    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        shared = value_of(json, "num_kv_shared_layers", 0, int)
        widening = 2 if json.get("use_double_wide_mlp") else 1
        sources: dict[str, int] = {}
        for index, (layer, attention) in enumerate(zip(config.all_layers(), attentions(config), strict=True)):
            kind = type_of(attention)
            if index < config.layers - shared:
                sources[kind] = index
                yield layer
            elif kind in sources:
                feed_forward = replace(layer.feed_forward, size=widening * layer.feed_forward.size)
                yield replace(layer, feed_forward=feed_forward).with_attention(kv_from=sources[kind])
            else:
                raise unsupported("num_kv_shared_layers", shared, f"only a model with its own {kind} keys")

    def write(self, config: GPTConfig) -> Json:
        first, last = (config.layer(index).feed_forward.size for index in (0, -1))
        return {
            "num_kv_shared_layers": sum(layer.kv_from is not None for layer in config.all_layers()),
            "use_double_wide_mlp": last != first,
        }


class LayerEmbeddings(Rule):
    def read(self, json: Json, config: GPTConfig) -> Iterable[LayerSpec]:
        size = value_of(json, "hidden_size_per_layer_input", 256, int | None) or 0
        if size and (rows := json.get(_PER_LAYER_VOCABULARY, 262144)) != config.vocab_size:
            raise unsupported(_PER_LAYER_VOCABULARY, rows, f"only vocab_size={config.vocab_size}")
        return (replace(layer, embedding_size=size) for layer in config.all_layers())

    def write(self, config: GPTConfig) -> Json:
        size = config.layer(0).embedding_size
        return {"hidden_size_per_layer_input": size, _PER_LAYER_VOCABULARY: config.vocab_size}

    def revise(self, json: Json, before: GPTConfig, config: GPTConfig) -> Json:
        return json if before.vocab_size == config.vocab_size else json | self.write(config)


def _settings(vocab: int, positions: int, layers: int, cap: float | None = None) -> tuple[Setting, ...]:
    sizes: dict[str, Any] = {"kv_heads": 4, "head": 256, "hidden": 2304, "layers": layers, "heads": 8}
    gelu = Activation("hidden_activation", "gelu_pytorch_tanh")
    return (
        *llama_settings(vocab, positions, ffn=9216, tied=True, activation=gelu, **sizes),
        ATTENTION_BIAS,
        Key("final_logit_softcapping", cap, "logit_cap"),
        ScaledEmbedding(),
        CausalText(),
    )


GEMMA2 = replace(
    LLAMA,
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    settings=(*_settings(vocab=256000, positions=8192, layers=26, cap=30.0), WholeHeads()),
    rules=(Always({"norms": "both"}), Window(4096, AllButEvery(2)), Scores(cap=50.0), Rope()),
    fixed={**LLAMA.fixed, "zero_centered": True},
    modules=LLAMA.modules | POST_NORMS | {"feed_forward_norm": "pre_feedforward_layernorm"},
    needs_bos=True,
)

GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    settings=(
        *_settings(vocab=262208, positions=131072, layers=26),
        WholeHeads(),
        Only("attn_logit_softcapping"),  # transformers would not apply it
    ),
    rules=(
        Always({"norms": "both"}),
        Window(4096, AllButEvery(6, "sliding_window_pattern")),
        Scores(cap=None),
        RopeByType(1e6, 1e4, "rope_local_base_freq"),
    ),
    fixed={**GEMMA2.fixed, "qk_norm": True},
    modules=GEMMA2.modules | QK_NORMS,
)


def _gemma4_rules(window: int) -> tuple[Rule, ...]:
    return (
        Always({"norms": "both", "has_output_scale": True}, {"scale": 1.0, "value_norm": True}),
        Window(window, AllButEvery(6), ends_full=True),
        HeadsByLayer(),
        OnlyRopeParameters(1e6, 1e4),
        SharedKeys(),
    )


GEMMA4_UNIFIED = replace(
    GEMMA3,
    model_type="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    settings=_settings(vocab=262144, positions=262144, layers=30),
    rules=_gemma4_rules(window=1024),
    fixed={**LLAMA.fixed, "qk_norm": True},
    tensors={"output_scale.weight": "layer_scalar"},
    known=("per_layer_config",),
)

GEMMA4 = replace(
    GEMMA4_UNIFIED,
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    settings=(*_settings(vocab=262144, positions=131072, layers=30), Only("enable_moe_block", False)),
    rules=(*_gemma4_rules(window=512), LayerEmbeddings()),
    modules=GEMMA3.modules
    | {
        "layer_embedding.gate": "per_layer_input_gate",
        "layer_embedding.out": "per_layer_projection",
        "layer_embedding_post_norm": "post_per_layer_input_norm",
    },
    joined={
        "layer_embedding.table.weight": ("embed_tokens_per_layer.weight", 1),
        "layer_embedding.projection.weight": ("per_layer_model_projection.weight", 0),
        "layer_embedding.norm_weight": ("per_layer_projection_norm.weight", 0),
    },
)
