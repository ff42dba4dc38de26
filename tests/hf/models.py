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
}

IDS = torch.randint(VOCAB, (2, 13), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(IDS % 5 == 0, -100)


def build(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = json.loads(json.dumps(CONFIGS[name]))  # transformers edits nested settings in place
    config = AutoConfig.for_model(**settings, vocab_size=VOCAB, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return model


def load(folder):
    """Load with transformers, which must find every weight and no other."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def edit_config(folder, remove=(), **changes):
    file = folder / "config.json"
    config = {key: value for key, value in json.loads(file.read_text()).items() if key not in remove}
    file.write_text(json.dumps(config | changes))
