"""Tiny transformers models of every family, with values that leave no fault anywhere to hide."""

import json

import torch

VOCAB = 53
GPT_SIZES = {
    "n_embd": 24,
    "n_head": 3,
    "n_inner": 37,
    "n_layer": 2,
    "n_positions": 40,
    "layer_norm_epsilon": 0.03,
}
SIZES = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2, "max_position_embeddings": 40}
LLAMA_SIZES = {**SIZES, "num_attention_heads": 6, "num_key_value_heads": 2, "rms_norm_eps": 0.03}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,  # puts the four frequencies in all three bands
}
NEOX = {**SIZES, "model_type": "gpt_neox", "num_attention_heads": 3, "layer_norm_eps": 0.03}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 8}
LONGROPE = {"type": "longrope", "short_factor": [1.1, 1.7], "long_factor": [2.3, 5.0]}
SLIDING, FULL = "sliding_attention", "full_attention"
MIXED = {**LLAMA_SIZES, "head_dim": 8, "sliding_window": 4, "layer_types": [SLIDING, FULL]}
GEMMA = {**MIXED, "attention_bias": True, "final_logit_softcapping": 2.5}
CONFIGS = {
    "gpt2": {**GPT_SIZES, "model_type": "gpt2"},
    "gptj": {**GPT_SIZES, "model_type": "gptj", "rotary_dim": 4},
    "neox": {**NEOX, "rotary_pct": 0.5, "rotary_emb_base": 70},
    "neox-sequential": {
        **NEOX,
        "use_parallel_residual": False,
        "attention_bias": False,
        "hidden_act": "relu",
    },
    "llama": {
        **LLAMA_SIZES,
        "model_type": "llama",
        "head_dim": 8,
        "rope_theta": 70,
        "rope_scaling": LLAMA3,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "mistral": {**LLAMA_SIZES, "model_type": "mistral", "num_key_value_heads": 1, "sliding_window": 4},
    "qwen2": {**LLAMA_SIZES, "model_type": "qwen2", "num_key_value_heads": 3, "tie_word_embeddings": True},
    "qwen3": {
        **LLAMA_SIZES,
        "model_type": "qwen3",
        "head_dim": 10,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 0,
    },
    "ministral3": {
        **LLAMA_SIZES,
        "model_type": "ministral3",
        "head_dim": 8,
        "rope_parameters": {
            **YARN,
            "rope_theta": 70.0,
            "original_max_position_embeddings": 4,
            "beta_slow": 0.1,
            "mscale": 1.5,
            "mscale_all_dim": 0.5,
            "llama_4_scaling_beta": 0.7,
        },
    },
    "qwen3_5": {
        **LLAMA_SIZES,
        "model_type": "qwen3_5_text",
        "head_dim": 8,
        "attention_bias": True,
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 5,
        "linear_value_head_dim": 3,
        "linear_conv_kernel_dim": 3,
        "rope_parameters": {"rope_theta": 70.0, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]},
    },
    "gemma2": {**GEMMA, "model_type": "gemma2", "query_pre_attn_scalar": 5, "attn_logit_softcapping": 1.5},
    "gemma3": {
        **GEMMA,
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 5,
        "rope_theta": 70.0,
        "rope_local_base_freq": 9.0,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "gemma4": {
        **GEMMA,
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 5,
        "vocab_size_per_layer_input": VOCAB,
    },
    "gemma4-keys-as-values": {
        **GEMMA,
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 12,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 9.0},
            FULL: {
                "rope_type": "proportional",
                "rope_theta": 70.0,
                "partial_rotary_factor": 0.5,
                "factor": 2.0,
            },
        },
    },
    "phi3": {
        **LLAMA_SIZES,
        "model_type": "phi3",
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "sliding_window": 7,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 10,
        "rope_scaling": LONGROPE,
    },
    "olmo2": {**LLAMA_SIZES, "model_type": "olmo2", "attention_bias": True},
    "olmo3": {
        **MIXED,
        "model_type": "olmo3",
        "num_key_value_heads": 3,
        "rope_theta": 70.0,
        "rope_scaling": YARN,
    },
    "smollm3": {
        **LLAMA_SIZES,
        "model_type": "smollm3",
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 4,
    },
    "granite": {
        **LLAMA_SIZES,
        "model_type": "granite",
        "mlp_bias": True,
        "embedding_multiplier": 1.7,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.3,
        "logits_scaling": 1.9,
    },
}

IDS = torch.randint(VOCAB, (2, 13), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(IDS % 5 == 0, -100)


def build(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = json.loads(json.dumps(CONFIGS[name]))  # transformers edits nested settings in place
    # transformers keeps the lookup's gradient from a padding token's row, and Stretto has no such token.
    config = AutoConfig.for_model(
        **settings, vocab_size=VOCAB, bos_token_id=1, eos_token_id=2, pad_token_id=None
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.6, 1.4)
    return model


def load(folder):
    """Load with transformers, which must find every weight and no other."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    return model


def edit_config(folder, remove=(), **changes):
    file = folder / "config.json"
    config = {key: value for key, value in json.loads(file.read_text()).items() if key not in remove}
    file.write_text(json.dumps(config | changes))
