"""The supported model families. Each declaration serves import and export alike."""

from dataclasses import dataclass, replace

from stretto.hf.settings import (
    Activation,
    Json,
    Key,
    Only,
    ParallelResidual,
    Rope,
    RotaryDim,
    Setting,
    WholeHeads,
    Window,
)


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    settings: tuple[Setting, ...]  # read in this order
    fixed: Json  # the GPTConfig fields that the architecture itself decides
    body: str  # the prefix of everything but the head; files saved from the bare model lack it
    blocks: str
    # Stretto's module to transformers' within the body or a block; a fused one may have several, by rows.
    modules: dict[str, str]
    head: str = "lm_head"
    transposed: bool = False  # the blocks' matrices are stored [in, out]
    qkv_by_head: bool = False  # fused rows go q, k, v of head 0, then q, k, v of head 1, ...

    @property
    def embedding(self) -> str:
        return f"{self.body}.{self.modules['embedding']}"

    def usual_name(self, name: str) -> str:
        """A module's or a tensor's name as a whole model's files have it."""
        first, dot, rest = name.partition(".")
        if first in ("lm_head", self.head):
            return self.head + dot + rest
        return name if first == self.body else f"{self.body}.{name}"


def _gpt_settings(
    vocab: int, positions: int, hidden: int, layers: int, heads: int, drop: float
) -> tuple[Setting, ...]:
    return (
        Key("vocab_size", vocab, "vocab_size"),
        Key("n_positions", positions, "max_positions", alias="max_position_embeddings"),
        Key("n_embd", hidden, "hidden_size", alias="hidden_size"),
        Key("n_layer", layers, "layers", alias="num_hidden_layers"),
        Key("n_head", heads, "heads", alias="num_attention_heads"),
        WholeHeads(),
        Key("n_inner", None, "ffn_size"),
        Activation("activation_function", "gelu_new"),
        Key("layer_norm_epsilon", 1e-5, "norm_eps"),
        Key("resid_pdrop", drop, "dropout"),
        Key("embd_pdrop", drop, "embedding_dropout"),
        Key("attn_pdrop", drop, "attention_dropout"),
    )


def _rope_settings(
    vocab: int, positions: int, hidden: int, layers: int, heads: int, ffn: int
) -> tuple[Setting, ...]:
    return (
        Key("vocab_size", vocab, "vocab_size"),
        Key("max_position_embeddings", positions, "max_positions"),
        Key("hidden_size", hidden, "hidden_size"),
        Key("num_hidden_layers", layers, "layers"),
        Key("num_attention_heads", heads, "heads"),
        Key("intermediate_size", ffn, "ffn_size"),
        Key("attention_dropout", 0.0, "attention_dropout"),
        Key("tie_word_embeddings", False, "tied"),
    )


def _llama_settings(
    vocab: int, positions: int, ffn: int, kv_heads: int | None, head: int | None
) -> tuple[Setting, ...]:
    return (
        *_rope_settings(vocab, positions, hidden=4096, layers=32, heads=32, ffn=ffn),
        Key("num_key_value_heads", kv_heads, "kv_heads"),
        Key("head_dim", head, "head_size"),
        Activation("hidden_act", "silu"),
        Key("rms_norm_eps", 1e-6, "norm_eps"),
        Rope(),
    )


GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    settings=(
        *_gpt_settings(vocab=50257, positions=1024, hidden=768, layers=12, heads=12, drop=0.1),
        Key("tie_word_embeddings", True, "tied"),
        Only("scale_attn_weights", True),
        Only("scale_attn_by_inverse_layer_idx", False),
        Only("add_cross_attention", False),
    ),
    fixed={},  # GPTConfig's defaults are GPT-2's
    body="transformer",
    blocks="h",
    modules={
        "embedding": "wte",
        "positions": "wpe",
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "feed_forward_norm": "ln_2",
        "feed_forward.up": "mlp.c_fc",
        "feed_forward.down": "mlp.c_proj",
        "decoder.norm": "ln_f",
    },
    transposed=True,
)

GPTJ = Family(
    "gptj",
    "GPTJForCausalLM",
    settings=(
        *_gpt_settings(vocab=50400, positions=2048, hidden=4096, layers=28, heads=16, drop=0.0),
        Key("tie_word_embeddings", False, "tied"),
        RotaryDim("rotary_dim", 64, "rope_size"),
    ),
    fixed={
        "block": "parallel_one_norm",
        "positions": "rope",
        "rope_interleaved": True,
        "qkv_bias": False,
        "out_bias": False,
        "head_bias": True,
    },
    body="transformer",
    blocks="h",
    modules={
        "embedding": "wte",
        "attention_norm": "ln_1",
        "attention.qkv": "attn.q_proj attn.k_proj attn.v_proj",
        "attention.out": "attn.out_proj",
        "feed_forward.up": "mlp.fc_in",
        "feed_forward.down": "mlp.fc_out",
        "decoder.norm": "ln_f",
    },
)

NEOX = Family(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    settings=(
        *_rope_settings(vocab=50432, positions=2048, hidden=6144, layers=44, heads=64, ffn=24576),
        WholeHeads(),
        Only("head_dim"),
        Activation("hidden_act", "gelu"),
        Key("layer_norm_eps", 1e-5, "norm_eps"),
        Key("hidden_dropout", 0.0, "dropout embedding_dropout"),
        Key("attention_bias", True, "qkv_bias out_bias"),
        ParallelResidual(),
        Rope(base_key="rotary_emb_base", fraction_key="rotary_pct", fraction=0.25),
    ),
    fixed={"positions": "rope"},
    body="gpt_neox",
    blocks="layers",
    modules={
        "embedding": "embed_in",
        "attention_norm": "input_layernorm",
        "attention.qkv": "attention.query_key_value",
        "attention.out": "attention.dense",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.up": "mlp.dense_h_to_4h",
        "feed_forward.down": "mlp.dense_4h_to_h",
        "decoder.norm": "final_layer_norm",
    },
    head="embed_out",
    qkv_by_head=True,
)

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    settings=(
        *_llama_settings(vocab=32000, positions=2048, ffn=11008, kv_heads=None, head=None),
        WholeHeads(),
        Key("attention_bias", False, "qkv_bias out_bias"),
        Key("mlp_bias", False, "ffn_bias"),
    ),
    fixed={
        "norm": "rms",
        "gated": True,
        "positions": "rope",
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

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    settings=(
        *_llama_settings(vocab=32000, positions=131072, ffn=14336, kv_heads=8, head=None),
        Window(switched=False),
    ),
)

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    settings=(
        *_llama_settings(vocab=151936, positions=32768, ffn=22016, kv_heads=32, head=None),
        Window(switched=True),
    ),
    fixed={**LLAMA.fixed, "qkv_bias": True},
)

QWEN3 = replace(
    LLAMA,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    settings=(
        *_llama_settings(vocab=151936, positions=32768, ffn=22016, kv_heads=32, head=128),
        Window(switched=True),
        Key("attention_bias", False, "qkv_bias out_bias"),
    ),
    fixed={**LLAMA.fixed, "qk_norm": True},
    modules={
        **LLAMA.modules,
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
    },
)

# A model trained from scratch is exported as the first of these that expresses it.
FAMILIES = {family.model_type: family for family in (GPT2, GPTJ, NEOX, LLAMA, MISTRAL, QWEN2, QWEN3)}
