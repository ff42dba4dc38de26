"""The common sizes of each family, by the keys of their published configs."""

import copy
import json

import pytest
import torch

from stretto.hf import GPT, Pretrained
from tests.commands.jobs import QUIET, run

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}


def text(model_type, vocab_size, *sizes, **keys):
    return {
        "model_type": model_type,
        "vocab_size": vocab_size,
        **dict(zip(SIZES, sizes, strict=True)),
        **keys,
    }


def layer_types(period, layers, usual="sliding_attention"):
    return [usual if (index + 1) % period else "full_attention" for index in range(layers)]


def qwen(*sizes, value_heads, tied):
    rope = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
    inner = text(
        "qwen3_5_text",
        248320,
        *sizes,
        head_dim=256,
        attn_output_gate=True,
        layer_types=layer_types(4, sizes[2], "linear_attention"),
        linear_num_key_heads=16,
        linear_num_value_heads=value_heads,
        mtp_num_hidden_layers=1,
        max_position_embeddings=262144,
        rope_parameters=rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    )
    return {"model_type": "qwen3_5", "text_config": inner, "tie_word_embeddings": tied}


def gemma4(*sizes, kind="gemma4", period=6, **keys):
    keys |= {"layer_types": layer_types(period, sizes[2]), "final_logit_softcapping": 30.0}
    return {"model_type": kind, "text_config": text(f"{kind}_text", 262144, *sizes, **keys)}


def gemma3(*sizes, **keys):
    keys |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window": 1024}
    return {"model_type": "gemma3", "text_config": text("gemma3_text", 262208, *sizes, **keys)}


def ministral(*sizes, factor=16.0, length=16384, **keys):
    rope = {"rope_type": "yarn", "type": "yarn", "rope_theta": 1e6, "factor": factor, "mscale": 1.0}
    rope |= {"mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": length}
    keys |= {"rope_parameters": rope, "max_position_embeddings": int(factor * length), "sliding_window": None}
    inner = text("ministral3", 131072, *sizes, head_dim=128, **keys)
    return {"model_type": "mistral3", "text_config": inner, "quantization_config": FP8}


def phi_mini(vocab_size, *sizes, **keys):
    """The published factors differ from pair to pair."""
    scaling = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [32.0] * 48}
    keys |= {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    keys |= {"auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}, "sliding_window": 262144}
    return text("phi3", vocab_size, *sizes, rope_scaling=scaling, **keys)


def olmo3(*sizes):
    scaling = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
    keys = {"rope_theta": 500000, "max_position_embeddings": 65536, "sliding_window": 4096}
    keys |= {
        "rope_scaling": scaling | {"attention_factor": 1.2079441541679836, "beta_fast": 32, "beta_slow": 1}
    }
    return text("olmo3", 100278, *sizes, layer_types=layer_types(4, sizes[2]), **keys)


def granite(vocab_size, *sizes, scale, logits):
    keys = {"attention_multiplier": scale, "logits_scaling": logits, "tie_word_embeddings": True}
    return text("granite", vocab_size, *sizes, embedding_multiplier=12.0, residual_multiplier=0.22, **keys)


LARGE_GEMMA4 = {"attention_k_eq_v": True, "sliding_window": 1024, "use_bidirectional_attention": "vision"}
SMALL_GEMMA3 = {"sliding_window": 512, "sliding_window_pattern": 6, "rope_local_base_freq": 10000}
PUBLISHED = {
    "Qwen3.5-0.8B": qwen(1024, 3584, 24, 8, 2, value_heads=16, tied=True),
    "Qwen3.5-2B": qwen(2048, 6144, 24, 8, 2, value_heads=16, tied=True),
    "Qwen3.5-4B": qwen(2560, 9216, 32, 16, 4, value_heads=32, tied=True),
    "Qwen3.5-9B": qwen(4096, 12288, 32, 16, 4, value_heads=32, tied=False),
    "Qwen3.6-27B": qwen(5120, 17408, 64, 24, 4, value_heads=48, tied=False),
    "gemma-4-E2B": gemma4(1536, 6144, 35, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True),
    "gemma-4-E4B": gemma4(2560, 10240, 42, 8, 2, num_kv_shared_layers=18, num_global_key_value_heads=None),
    "gemma-4-12B": gemma4(
        3840, 15360, 48, 16, 8, kind="gemma4_unified", num_global_key_value_heads=1, **LARGE_GEMMA4
    ),
    "gemma-4-31B": gemma4(
        5376, 21504, 60, 32, 16, hidden_size_per_layer_input=0, num_global_key_value_heads=4, **LARGE_GEMMA4
    ),
    "gemma-3-270m": text("gemma3_text", 262144, 640, 2048, 18, 4, 1, **SMALL_GEMMA3),
    "gemma-3-1b": text("gemma3_text", 262144, 1152, 6912, 26, 4, 1, **SMALL_GEMMA3),
    "gemma-3-4b": gemma3(2560, 10240, 34, 8, 4),
    "gemma-3-12b": gemma3(3840, 15360, 48, 16, 8),
    "gemma-3-27b": gemma3(5376, 21504, 62, 32, 16, head_dim=128, query_pre_attn_scalar=168),
    "Ministral-3-3B": ministral(3072, 9216, 26, 32, 8, tie_word_embeddings=True),
    "Ministral-3-8B": ministral(4096, 14336, 34, 32, 8) | {"tie_word_embeddings": False},
    "Ministral-3-14B": ministral(5120, 16384, 40, 32, 8) | {"tie_word_embeddings": False},
    "Devstral-Small-2-24B": ministral(5120, 32768, 40, 32, 8, factor=48.0, length=8192)
    | {"tie_word_embeddings": False},
    "Phi-3.5-mini": phi_mini(32064, 3072, 8192, 32, 32, 32),
    "Phi-4-mini": phi_mini(
        200064, 3072, 8192, 32, 24, 8, partial_rotary_factor=0.75, tie_word_embeddings=True
    ),
    "phi-4": text("phi3", 100352, 5120, 17920, 40, 40, 10, rope_theta=250000.0, sliding_window=None),
    "OLMo-2-1B": text("olmo2", 100352, 2048, 8192, 16, 16, 16, rope_theta=500000),
    "OLMo-2-7B": text("olmo2", 100352, 4096, 11008, 32, 32, 32, rope_theta=500000),
    "OLMo-2-13B": text("olmo2", 100352, 5120, 13824, 40, 40, 40, rope_theta=500000),
    "Olmo-3-7B": olmo3(4096, 11008, 32, 32, 32),
    "Olmo-3.1-32B": olmo3(5120, 27648, 64, 40, 8),
    "SmolLM3-3B": text("smollm3", 128256, 2048, 11008, 36, 16, 4, no_rope_layers=[1, 1, 1, 0] * 9),
    "granite-3.3-2b": granite(49159, 2048, 8192, 40, 32, 8, scale=0.015625, logits=8.0),
    "granite-4.1-8b": granite(100352, 4096, 12800, 40, 32, 8, scale=0.0078125, logits=16.0),
}


def count_in_transformers(settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    dropped = ("auto_map", "quantization_config")
    config = AutoConfig.for_model(**{k: v for k, v in copy.deepcopy(settings).items() if k not in dropped})
    inner = config.get_text_config()
    inner.tie_word_embeddings = config.tie_word_embeddings
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(inner).num_parameters()


def written(settings, folder):
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_has_as_many_parameters_as_in_transformers(tmp_path, name):
    model = GPT(Pretrained(written(PUBLISHED[name], tmp_path)).config, device="meta")
    count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    assert count == count_in_transformers(PUBLISHED[name])


def dry_run(settings, folder, *keys):
    cluster = ["cluster.ranks=8", "cluster.gpu_gib=80", "data.seq_len=2048", "train.global_batch=8"]
    keys = [f"model.pretrained={written(settings, folder)}", f"run_dir={folder}/run", "train.steps=10", *keys]
    return run(None, "train", *QUIET, "dry_run=true", "train.precision=bf16", *cluster, *keys)


@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "gemma-4-E2B"])
def test_a_dry_run_plans_from_a_wrappers_config_alone(tmp_path, name):
    summary = dry_run(PUBLISHED[name], tmp_path, "parallel.tp=2", "parallel.pp=1")
    assert f"{count_in_transformers(PUBLISHED[name]):,} parameters" in summary, summary
