"""Llama, whose settings and names most later families keep."""

from stretto.hf.families.family import Family, size_settings
from stretto.hf.rope import Rope
from stretto.hf.settings import Activation, Key, Setting, WholeHeads

ATTENTION_BIAS = Key("attention_bias", False, "qkv_bias out_bias")
MLP_BIAS = Key("mlp_bias", False, "ffn_bias")
QK_NORMS = {"attention.query_norm": "self_attn.q_norm", "attention.key_norm": "self_attn.k_norm"}
POST_NORMS = {
    "attention_post_norm": "post_attention_layernorm",
    "feed_forward_post_norm": "post_feedforward_layernorm",
}
_SILU = Activation("hidden_act", "silu")


def llama_settings(
    vocab: int,
    positions: int,
    ffn: int,
    kv_heads: int | None = None,
    head: int | None = None,
    *,
    hidden: int = 4096,
    layers: int = 32,
    heads: int = 32,
    eps: float = 1e-6,
    tied: bool = False,
    activation: Activation = _SILU,
) -> tuple[Setting, ...]:
    """The arguments are a family's defaults."""
    return (
        *size_settings(vocab, positions, hidden, layers, heads, ffn, tied),
        Key("num_key_value_heads", kv_heads, "kv_heads"),
        Key("head_dim", head, "head_size"),
        activation,
        Key("rms_norm_eps", eps, "norm_eps"),
    )


LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    settings=(
        *llama_settings(vocab=32000, positions=2048, ffn=11008),
        WholeHeads(),
        ATTENTION_BIAS,
        MLP_BIAS,
    ),
    rules=(Rope(),),
    fixed={
        "norm": "rms",
        "gated": True,
        "positions": "none",  # until the rule has been read
        "qkv_bias": False,
        "out_bias": False,
        "ffn_bias": False,
    },
    body="model",
    blocks="layers",
    modules={
        "embedding": "embed_tokens",
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "attention.out": "self_attn.o_proj",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.up": "mlp.gate_proj mlp.up_proj",
        "feed_forward.down": "mlp.down_proj",
        "decoder.norm": "norm",
    },
)
