"""GPT-2, GPT-J and GPT-NeoX."""

from stretto.hf.families.family import Family, size_settings
from stretto.hf.rope import Rope
from stretto.hf.settings import Activation, Key, Only, ParallelResidual, RotaryDim, Setting, WholeHeads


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
        *size_settings(vocab=50432, positions=2048, hidden=6144, layers=44, heads=64, ffn=24576),
        WholeHeads(),
        Only("head_dim"),
        Activation("hidden_act", "gelu"),
        Key("layer_norm_eps", 1e-5, "norm_eps"),
        Key("hidden_dropout", 0.0, "dropout embedding_dropout"),
        Key("attention_bias", True, "qkv_bias out_bias"),
        ParallelResidual(),
    ),
    rules=(Rope(base_key="rotary_emb_base", fraction_key="rotary_pct", fraction=0.25),),
    fixed={"positions": "none"},  # until the rule has been read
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
