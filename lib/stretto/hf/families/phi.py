"""Phi-3, which is also the architecture of Phi-3.5 and Phi-4."""

from dataclasses import replace

from stretto.hf.families.llama import LLAMA, llama_settings
from stretto.hf.rope import FRACTION, ORIGINAL, Rope, RopeParameters
from stretto.hf.rules import Window
from stretto.hf.settings import Json, Key, Only, unsupported
from stretto.models.config import GPTConfig


class OnlyLongRope(Rope):
    """The length of the original context is a key of its own, and LongRoPE has had other names."""

    def parameters(self, json: Json) -> RopeParameters:
        found = super().parameters({ORIGINAL: 4096} | json)
        if found.kind not in ("default", "longrope", "su", "yarn"):
            raise unsupported(f"{found.key}.rope_type", found.kind, "'default' and 'longrope' in this family")
        kind = "default" if found.kind == "default" else "longrope"
        return replace(found, values=found.values | {"rope_type": kind})

    def write(self, config: GPTConfig) -> Json:
        original = getattr(config.rope_scaling, "original_positions", config.max_positions)
        return super().write(config) | {ORIGINAL: original}


PHI3 = replace(
    LLAMA,
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    settings=(
        *llama_settings(vocab=32064, positions=4096, ffn=8192, hidden=3072, eps=1e-5),
        Key("resid_pdrop", 0.0, "dropout"),
        Only("layer_types"),
    ),
    rules=(Window(None), OnlyLongRope(fraction_key=FRACTION)),
    modules=LLAMA.modules | {"attention.qkv": "self_attn.qkv_proj", "feed_forward.up": "mlp.gate_up_proj"},
    known=("auto_map",),  # published configs still name the code that transformers has taken over
)
