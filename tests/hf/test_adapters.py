"""Adapters in both directions, with peft as the reference."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from stretto.config.model import LoraConfig
from stretto.errors import StrettoError
from stretto.hf import GPT, Pretrained
from stretto.nn import add_lora
from stretto.nn.token_rows import SCALE
from tests.hf.models import IDS, LABELS, VOCAB, load
from tests.hf.test_families import step
from tests.ranks import DEVICE, assert_near

pytestmark = pytest.mark.filterwarnings("error:.*adapter keys", "ignore:.*(tie_word|fan_in|save_embedding)")

TOKENS = [7, 8, int(IDS[0, 3]), int(IDS[1, 6])]
ADAPTERS = {
    "a subset of fused layers": ("mistral", {"target_modules": ["q_proj", "v_proj", "up_proj"]}),
    "transposed, with rslora": ("gpt2", {"target_modules": ["c_attn", "mlp.c_proj"], "use_rslora": True}),
    "heads interleaved": (
        "neox",
        {"target_modules": "all-linear", "modules_to_save": ["lm_head", "embed_out"]},
    ),
    "patterns and layers": (
        "llama",
        {
            "target_modules": ["k_proj", "gate_proj", "down_proj"],
            "rank_pattern": {"k_proj": 2},
            "alpha_pattern": {"down_proj": 11},
            "layers_to_transform": [1],
            "modules_to_save": ["input_layernorm", "o_proj"],
        },
    ),
    "tied tokens": ("qwen2", {"target_modules": ["k_proj"], "trainable_token_indices": TOKENS}),
    "untied tokens": (
        "qwen3",
        {
            "target_modules": ["o_proj"],
            "trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS},
        },
    ),
    "a head that it unties": ("qwen2", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "a head that stays tied": (
        "qwen2",
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "fused in the files": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "parts of DeltaNet, and a gate": (
        "qwen3_5",
        {"target_modules": ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"], "modules_to_save": ["conv1d"]},
    ),
    "per-layer embeddings": (
        "gemma4",
        {
            "target_modules": ["q_proj", "v_proj", "per_layer_input_gate", "per_layer_projection"],
            "modules_to_save": ["per_layer_projection_norm", "embed_tokens_per_layer"],
            "trainable_token_indices": {"embed_tokens": TOKENS},
        },
    ),
    "keys as values": ("gemma4-keys-as-values", {"target_modules": ["k_proj", "v_proj"]}),
    "a head with a bias": ("gptj", {"target_modules": ["k_proj"], "modules_to_save": ["lm_head"]}),
}


def make_adapter(base, out, vocab_size=None, **settings):
    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.2 * parameter.requires_grad
    model.save_pretrained(out)
    return model.eval()


def train_on(group, folder, out):
    merged = GPT.from_pretrained(folder, group=group, device=DEVICE)(IDS)
    model = GPT.from_pretrained(folder, group=group, device=DEVICE, merge_adapter=False)
    step(model, 0.3, IDS, LABELS)
    model.save_pretrained(out / "merged")
    model.save_pretrained(out / "next", adapter=True)
    return merged.detach().cpu(), model(IDS).detach().cpu()


def test_factors_of_a_matrix_for_all_layers_are_merged_and_kept(ranks, saved, tmp_path):
    reference = make_adapter(saved("gemma4"), tmp_path / "first", target_modules="all-linear")
    merged, trained = ranks.run(2, train_on, tmp_path / "first", tmp_path)[0]
    assert_near(merged, reference(IDS).logits, 1e-4, "merged")
    assert_near(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "next")(IDS).logits, trained, 1e-4)
    with pytest.raises(StrettoError, match=r"Move it from lora\.targets to lora\.also_train"):
        Pretrained(saved("gemma4")).names.targets(["per_layer_model_projection"])


@pytest.mark.parametrize(
    ("name", "whole"),
    [("gemma4", ["layers.0", "per_layer_model_projection"]), ("qwen3_5", ["layers.0.linear_attn"])],
)
def test_parents_with_unusual_tensors_are_trained_whole_in_an_adapter(saved, tmp_path, name, whole):
    model = GPT.from_pretrained(saved(name))
    add_lora(model, 2, 4.0, also_train=Pretrained(saved(name)).names.whole(whole))
    step(model, 0.3, IDS, LABELS)
    model.save_pretrained(tmp_path, adapter=True)
    assert_near(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS), 1e-4)
    assert_near(GPT.from_pretrained(tmp_path, merge_adapter=False)(IDS), model(IDS), 1e-4)


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_is_applied_trained_on_and_written_as_peft_does(ranks, saved, tmp_path, case):
    name, settings = ADAPTERS[case]
    reference = make_adapter(saved(name), tmp_path / "adapter", **settings)
    before = reference(IDS, labels=LABELS)
    before.loss.backward()
    with torch.no_grad():
        for key, parameter in reference.named_parameters():
            if parameter.requires_grad:  # Stretto holds the rows' update divided by a constant
                parameter -= 0.3 * parameter.grad * (SCALE**2 if "tokens_delta" in key else 1)
    after = reference(IDS).logits
    for merged, trained in ranks.run(3, train_on, tmp_path / "adapter", tmp_path):
        assert_near(merged, before.logits, 1e-4, "applied")
        assert_near(trained, after, 1e-4, "after a step")
    assert_near(load(tmp_path / "merged")(IDS).logits, after, 1e-4, "merged")
    for loader in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        assert_near(loader.from_pretrained(tmp_path / "next")(IDS).logits, after, 1e-4, loader.__name__)


def test_an_adapter_of_a_resized_model_keeps_its_embedding(saved, tmp_path):
    reference = make_adapter(saved("qwen2"), tmp_path / "adapter", VOCAB + 3, target_modules=["v_proj"])
    merged, trained = train_on(None, tmp_path / "adapter", tmp_path)
    assert_near(merged, reference(IDS).logits, 1e-4)
    base = load(saved("qwen2"))
    base.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    assert_near(peft.PeftModel.from_pretrained(base, tmp_path / "next")(IDS).logits, trained, 1e-4)


def test_an_adapter_beside_base_weights_is_applied_to_those(editable, tmp_path):
    folder = editable("llama")
    make_adapter(folder, folder, target_modules=["q_proj"])
    edit_adapter(folder, base_model_name_or_path=str(tmp_path / "gone"))
    merged, trained = train_on(None, folder, tmp_path)
    assert_near(merged, AutoModelForCausalLM.from_pretrained(folder)(IDS).logits, 1e-4)
    assert_near(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "next")(IDS).logits, trained, 1e-4)
    assert_near(GPT.from_pretrained(tmp_path / "next")(IDS), trained, 1e-4)


def edit_adapter(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_adapters_that_compute_something_else_are_refused_by_name(saved, tmp_path):
    make_adapter(saved("llama"), tmp_path / "good", target_modules=["q_proj"])
    for index, (changes, message) in enumerate(
        [
            ({"use_dora": True}, "use_dora=True"),
            ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
            ({"peft_type": "IA3"}, "peft_type='IA3'"),
            ({"base_model_name_or_path": None}, "names no base"),
            ({"base_model_name_or_path": str(tmp_path / "gone")}, "Set base_model_name_or_path"),
            ({"base_model_name_or_path": str(tmp_path / "good")}, "another adapter"),
            ({"base_model_name_or_path": str(saved("gpt2"))}, "has no module"),
            ({"base_model_name_or_path": str(saved("mistral"))}, "do not make a 24 x 24 matrix"),
        ]
    ):
        edit_adapter(folder := shutil.copytree(tmp_path / "good", tmp_path / str(index)), **changes)
        with pytest.raises(StrettoError, match=message):
            Pretrained(folder)
    make_adapter(saved("llama"), tmp_path / "head", target_modules=["lm_head"])
    with pytest.raises(StrettoError, match="LoRA factors for lm_head"):
        Pretrained(tmp_path / "head")


def test_a_new_adapter_is_not_written_over_a_merged_one(saved, tmp_path):
    make_adapter(saved("llama"), tmp_path / "adapter", target_modules=["q_proj"])
    model = GPT.from_pretrained(tmp_path / "adapter")
    add_lora(model, 2, 4.0)
    with pytest.raises(StrettoError, match="merge_adapter=False"):
        model.save_pretrained(tmp_path / "out", adapter=True)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gpt2", ["attn.c_proj", "c_fc"]),
        ("gptj", ["q_proj", "k_proj", "v_proj", "fc_out"]),
        ("neox", ["query_key_value", "dense"]),
        ("llama", ["q_proj", "v_proj", "layers.0.mlp.up_proj"]),
        ("qwen3", "all-linear"),
        ("mistral", r".*\.1\..*(q|up)_proj"),
    ],
)
def test_chosen_targets_are_the_modules_that_peft_would_choose(saved, tmp_path, name, targets):
    model = GPT.from_pretrained(saved(name))
    listed = LoraConfig(rank=3, targets=targets).listed("targets")
    add_lora(model, 3, 5.0, targets=Pretrained(saved(name)).names.targets(listed), dropout=0.25)
    for _ in range(2):
        step(model, 0.5, IDS, LABELS)
    model.save_pretrained(tmp_path / "ours", adapter=True)
    make_adapter(saved(name), tmp_path / "theirs", target_modules=targets)
    ours, theirs = (peft.load_peft_weights(str(tmp_path / which)) for which in ("ours", "theirs"))
    assert {key: x.shape for key, x in ours.items()} == {key: x.shape for key, x in theirs.items()}
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert loaded.peft_config["default"].lora_dropout == 0.25
    assert_near(loaded(IDS).logits, model(IDS), 1e-4)


def test_names_that_do_not_fit_are_refused_with_those_that_do(saved):
    names = Pretrained(saved("llama")).names
    for use, name, message in [
        (names.targets, "c_attn", "Use q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj"),
        (names.targets, "embed_tokens", "Move it from lora.targets to lora.also_train"),
        (names.targets, "(q|v)_proj", "whole path, such as model.layers.0.self_attn.q_proj"),
        (names.targets, "*_proj", "nor a regular expression"),
        (names.whole, "q_proj", "Add k_proj, v_proj to it"),
        (names.whole, "wte", "embed_tokens"),
    ]:
        with pytest.raises(StrettoError, match=message):
            use([name])
    assert names.whole(["layers.1.mlp"]) == [f"decoder.blocks.1.feed_forward.{end}" for end in ("up", "down")]
