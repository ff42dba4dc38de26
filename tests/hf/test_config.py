"""Every key of config.json that changes the maths is honoured, or refused by name."""

import copy
import json
from dataclasses import replace
from importlib.resources import files

import pytest
import torch
from omegaconf import OmegaConf

from stretto.errors import StrettoError
from stretto.hf import GPT, Pretrained
from stretto.hf.config import overridden, read_config, write_config
from stretto.hf.families import FAMILIES
from stretto.hf.writer import export
from stretto.nn import GPTConfig, full_state_dict, materialize
from tests.hf.models import (
    CONFIGS,
    FULL,
    IDS,
    LLAMA3,
    LONGROPE,
    SLIDING,
    VOCAB,
    YARN,
    build,
    edit_config,
    load,
)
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
        ("qwen3", {"max_window_layers": 1}),
        ("mistral", {"layer_types": [FULL, SLIDING]}),
        ("mistral", {"model_type": "ministral", "layer_types": [SLIDING, FULL]}),
        ("neox", {"rotary_pct": 0.75, "rope_scaling": {"type": "linear", "factor": 2}}),
        ("llama", {"rope_theta": 9, "rope_scaling": {"type": "yarn", "factor": 2}}),
        ("llama", {"rope_theta": 9, "rope_scaling": YARN | {"factor": None, "attention_factor": 1.4}}),
        (
            "llama",
            {"rope_theta": 9, "rope_scaling": YARN | {"beta_fast": 1, "beta_slow": 0.3, "truncate": False}},
        ),
        ("llama", {"rope_theta": 9, "rope_scaling": {"type": "proportional", "partial_rotary_factor": 0.5}}),
        ("phi3", {"rope_scaling": LONGROPE | {"type": "su"}, "original_max_position_embeddings": 13}),
        ("gemma3", {"sliding_window_pattern": 1}),
        ("gemma4-keys-as-values", {"model_type": "gemma4_unified_text"}),
        ("olmo3", {"rope_theta": 9}),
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
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.rope_type='dynamic'"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.rope_type='linear'"),
        ("phi3", {"partial_rotary_factor": 1.0}, "long_factor need 4 numbers"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping=5.0"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block=True"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers=3"),
        ("gemma4", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
        ("gemma4", {"vocab_size": 60}, "vocab_size_per_layer_input=53"),
        ("qwen3_5", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("qwen3_5", {"layer_types": [SLIDING, FULL]}, "layer_types='sliding_attention'"),
        ("granite", {"logits_scaling": 0}, "logits_scaling=0"),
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
        ("mistral", {"layer_types": [SLIDING]}, "layer_types has 1 entries"),
        ("qwen2", {"layer_types": [SLIDING, FULL]}, "no sliding_window"),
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
    family, written = write_config(config)
    assert family.model_type == model_type
    assert read_config(AutoConfig.for_model(**copy.deepcopy(written)).to_dict())[1] == config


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


STRETCH = {"kind": "yarn", "factor": 5, "original_positions": 4, "beta_slow": 0.2}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("neox", {"rope_scaling": STRETCH}),
        ("llama", {"rope_base": 9.0}),
        ("qwen3_5", {"rope_scaling": STRETCH}),
        ("ministral3", {"rope_scaling": STRETCH}),
        ("gemma3", {"rope_base": 300.0, "rope_scaling": STRETCH}),
        ("gemma4", {"rope_base": 9.0}),
        ("gemma4", {"rope_scaling": {"kind": "proportional", "fraction": 0.25, "factor": 4}}),
        ("olmo3", {"rope_scaling": {"kind": "linear", "factor": 2}}),
        ("phi3", {"rope_base": 9.0}),  # its amplitude must not follow the new length
        ("smollm3", {"rope_base": 9.0}),
    ],
    ids=str,
)
def test_an_extended_context_takes_effect_and_is_exported(saved, tmp_path, name, keys):
    base = Pretrained(saved(name))
    model = GPT(overridden(base.family, base.config, keys | {"max_positions": 90}), device="meta")
    materialize(model, base.fill, torch.device("cpu"))
    export(model.config, full_state_dict(model).__getitem__, tmp_path / "out", metadata=base.folder)
    logits, exported = model(IDS), load(tmp_path / "out")
    assert (logits - build(name)(IDS).logits).norm() > 1e-3 * logits.norm()
    assert_near(exported(IDS).logits, logits, 1e-4)
    assert (exported.config.max_position_embeddings, exported.config.bos_token_id) == (90, 1)
    assert ("mrope_section" in exported.config.rope_parameters) == (name == "qwen3_5")


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("gpt2", {"max_positions": 90}, "max_positions cannot be set"),
        ("gemma3", {"window": 9}, "window cannot be set"),
        ("gemma4", {"rope_scaling": STRETCH}, "kind: proportional, fraction: 0.25, factor: 4"),
        ("gptj", {"rope_base": 9.0}, "No gptj model can have this rope_base"),
        ("phi3", {"rope_scaling": {"kind": "linear", "factor": 2}}, "No phi3 model .*rope_type='linear'"),
        ("llama", {"rope_scaling": {"kind": "yarn"}}, "needs the keys factor, original_positions"),
    ],
    ids=str,
)
def test_an_override_that_the_family_cannot_express_is_refused(name, keys, message):
    with pytest.raises(StrettoError, match=message):
        overridden(*read_config(CONFIGS[name] | {"vocab_size": VOCAB}), keys)


def test_generation_does_not_cross_the_switch_of_longrope(saved):
    model, prompt = GPT.from_pretrained(saved("phi3")), IDS[:1, :7]
    with pytest.raises(StrettoError, match=r"LongRoPE .* max_new_tokens=4 or less"):
        list(model.generate(prompt.tolist(), max_new_tokens=5))
    tokens = torch.tensor(list(model.generate(prompt.tolist(), max_new_tokens=4))).T
    assert torch.equal(build("phi3")(torch.cat([prompt, tokens[:, :-1]], 1)).logits[:, 6:].argmax(-1), tokens)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_survives_json_and_shrinks_to_one_layer_of_each_kind(name):
    _, config = read_config(CONFIGS[name] | {"vocab_size": VOCAB})
    assert GPTConfig.from_dict(json.loads(config.to_json_string())) == config
    longer = config.shrunk(7)
    assert longer.layers == 7
    assert longer.shrunk(1).all_layers() == tuple(dict.fromkeys(config.all_layers()))


def test_shrinking_renumbers_shared_keys():
    _, config = read_config({"model_type": "gemma4_text", "num_kv_shared_layers": 12})
    assert [layer.kv_from for layer in config.all_layers()[22:24]] == [16, 17]
    assert [layer.kv_from for layer in config.shrunk(2).all_layers()] == [None, None, 0, 1]


def test_a_key_that_listed_layers_would_silence_is_refused():
    _, config = read_config(CONFIGS["gemma3"])
    with pytest.raises(StrettoError, match="ffn_size=8 would have no effect"):
        replace(config, ffn_size=8)
    with pytest.raises(StrettoError, match="gated=False would have no effect"):
        GPTConfig.from_dict(config.to_dict() | {"gated": False})
    keys = config.to_dict()
    keys["layer_specs"][0]["mixer"]["heads"] = None
    with pytest.raises(StrettoError, match="heads=None must be a number"):
        GPTConfig.from_dict(keys)
    with pytest.raises(StrettoError, match="list of layers=3"):
        replace(config, layers=3)
