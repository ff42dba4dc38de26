"""Every key of config.json that changes the maths is honoured, or refused by name."""

import copy
from dataclasses import replace
from importlib.resources import files

import pytest
import torch
from omegaconf import OmegaConf

from stretto.errors import StrettoError
from stretto.hf import GPT
from stretto.hf.config import read_config, write_config
from stretto.hf.families import FAMILIES
from stretto.nn import GPTConfig
from tests.hf.models import CONFIGS, IDS, LLAMA3, build, edit_config, load
from tests.ranks import assert_near

OLD_LLAMA3 = {"type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 3}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_absent_keys_have_the_defaults_of_transformers(model_type):
    from transformers import AutoConfig

    spelled_out = AutoConfig.for_model(model_type).to_dict()
    assert read_config({"model_type": model_type}) == read_config(spelled_out)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"layer_norm_epsilon": 1.0}),
        ("gpt2", {"num_attention_heads": 6}),
        ("gpt2", {"activation_function": "swish", "reorder_and_upcast_attn": True}),
        ("gptj", {"rotary_dim": 8}),
        ("neox", {"rotary_pct": 0.8, "rotary_emb_base": 9}),
        ("neox", {"rotary_pct": 0.25, "rope_parameters": {"partial_rotary_factor": 1.0}}),
        ("neox", {"rotary_pct": 0.75, "rope_scaling": LLAMA3}),
        ("llama", {"rope_theta": 9, "rope_scaling": None}),
        ("llama", {"rope_theta": 9, "rope_scaling": OLD_LLAMA3}),
        ("llama", {"rope_theta": 9, "rope_scaling": LLAMA3, "original_max_position_embeddings": 12}),
        ("llama", {"rope_theta": 9, "rope_parameters": {"rope_type": "default", "rope_theta": 300}}),
        ("mistral", {"sliding_window": None}),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["sliding_attention"] * 2},
        ),
        ("qwen3", {"use_sliding_window": False}),
        ("qwen3", {"max_window_layers": 2}),
    ],
    ids=str,
)
def test_old_and_new_keys_mean_what_they_do_in_transformers(editable, name, changes):
    folder = editable(name)
    edit_config(folder, remove=["rope_parameters", "layer_types"], **changes)
    expected = load(folder)(IDS).logits
    assert (expected - build(name)(IDS).logits).norm() > 1e-3 * expected.norm()
    assert_near(GPT.from_pretrained(folder)(IDS), expected, 1e-4)


def test_each_spelling_of_an_activation_is_that_function():
    from transformers.activations import ACT2FN

    x, accepted = torch.linspace(-4, 4, 50), 0
    for spelling in ACT2FN:
        try:
            _, config = read_config({"model_type": "gpt2", "activation_function": spelling})
        except StrettoError as error:
            assert f"activation_function={spelling!r}" in str(error)
            continue
        function = {"gelu_tanh": torch.nn.GELU("tanh"), "gelu": torch.nn.GELU(), "relu": torch.nn.ReLU()}
        assert_near(function.get(config.activation, torch.nn.SiLU())(x), ACT2FN[spelling](x), 1e-6, spelling)
        accepted += 1
    assert accepted == 10


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "mixtral"}, "model_type='mixtral'.*qwen3"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_scaling.rope_type='yarn'"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.rope_type='linear'"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.factor"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", {"per_layer_config": {"1": {"head_dim": 4}}}, "per_layer_config"),
        ("llama", {"hidden_size": "24"}, "hidden_size='24' must be of type int"),
        ("gpt2", {"n_head": 5}, "heads=5 must divide"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights=False"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("qwen3", {"max_window_layers": 1}, "max_window_layers=1"),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
    ],
    ids=str,
)
def test_unsupported_keys_are_refused_by_name(name, changes, message):
    with pytest.raises(StrettoError, match=message):
        read_config(CONFIGS[name] | changes)


def test_dropout_rates_come_with_the_config_and_the_model_starts_in_eval_mode(editable):
    folder = editable("gpt2")
    edit_config(folder, resid_pdrop=0.1, attn_pdrop=0.2, embd_pdrop=0.3)
    model = GPT.from_pretrained(folder)
    assert (model.config.dropout, model.config.attention_dropout, model.config.embedding_dropout) == (
        0.1,
        0.2,
        0.3,
    )
    assert torch.equal(model(IDS), model(IDS))
    assert not torch.equal(model.train()(IDS), model(IDS))
    _, neox = read_config(CONFIGS["neox"] | {"hidden_dropout": 0.1, "attention_dropout": 0.2})
    assert (neox.dropout, neox.attention_dropout, neox.embedding_dropout) == (0.1, 0.2, 0.1)


@pytest.mark.parametrize(
    ("preset", "model_type"),
    [("tiny", "llama"), ("gpt2-124m", "gpt2"), ("gptj-6b", "gptj"), ("llama-1b", "llama")],
)
def test_presets_have_a_family(preset, model_type):
    from transformers import AutoConfig

    values = OmegaConf.create((files("stretto.configs") / "model" / f"{preset}.yaml").read_text()).model
    config = GPTConfig(**{"vocab_size": 257, **values})
    family, json = write_config(config)
    assert family.model_type == model_type
    assert read_config(AutoConfig.for_model(**copy.deepcopy(json)).to_dict())[1] == config


def test_a_shape_that_llama_refuses_goes_to_a_family_that_takes_it():
    _, config = read_config(
        CONFIGS["mistral"] | {"sliding_window": None, "num_attention_heads": 5, "head_dim": 4}
    )
    assert write_config(config)[0].model_type == "mistral"


def test_a_rotated_fraction_survives_rounding_down():
    config = GPTConfig(10, 44, layers=1, heads=1, positions="rope", rope_size=30)  # 44 * (30 / 44) < 30
    assert int(44 * write_config(config)[1]["rotary_pct"]) == 30


def test_a_model_that_no_family_computes_is_refused_by_field():
    _, llama = read_config(CONFIGS["llama"])
    with pytest.raises(StrettoError, match=r"nearest is llama, which needs norm='rms' \(not 'layer'\)"):
        write_config(replace(llama, norm="layer"))
    assert write_config(replace(llama, dropout=0.1))[0].model_type == "llama"  # it changes no output
