"""Multimodal models: their text model is trained, and all else comes out as it went in."""

import functools
import json
import shutil

import peft
import pytest
import torch

from stretto import export
from stretto.data import load_tokenizer
from stretto.errors import StrettoError
from stretto.hf import GPT, Pretrained
from stretto.nn import add_lora
from tests.commands.jobs import QUIET, run
from tests.hf import wrapped
from tests.hf.models import IDS, LABELS, edit_config
from tests.hf.test_families import step
from tests.hf.wrapped import PROCESSOR, WRAPPED, read_config, read_weights, write_weights
from tests.ranks import DEVICE, assert_near

pytestmark = pytest.mark.filterwarnings("error:.*adapter keys", "ignore:.*(tie_word|save_embedding)")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """`published(name)` is a folder to read only."""
    return functools.cache(lambda name: wrapped.save(wrapped.build(name), tmp_path_factory.mktemp(name)))


def assert_only_text_changed(source, out):
    before, after = read_weights(source), read_weights(out)
    assert after.keys() == before.keys()
    others = [key for key in before if "language_model" not in key and "lm_head" not in key]
    unused = wrapped.unused_weights(read_config(source)["text_config"])
    assert len(others) > 5
    for key in (*others, *unused):
        assert after[key].dtype == before[key].dtype and torch.equal(after[key], before[key]), key
    assert {name: (out / name).read_text() for name in PROCESSOR} == PROCESSOR


@pytest.mark.parametrize("name", WRAPPED)
def test_one_step_matches_transformers_and_leaves_the_rest_untouched(published, tmp_path, name):
    reference, model = wrapped.build(name), GPT.from_pretrained(published(name))
    expected = reference(input_ids=IDS, labels=LABELS)
    assert_near(model(IDS), expected.logits, 1e-4)
    expected.loss.backward()
    step(model, 1.0, IDS, LABELS)
    model.save_pretrained(tmp_path)
    exported = wrapped.load(tmp_path)
    assert type(exported) is type(reference)
    for key, parameter in reference.named_parameters():
        moved = parameter if parameter.grad is None else parameter - parameter.grad
        assert_near(exported.get_parameter(key), moved, 1e-4, key)
    assert_only_text_changed(published(name), tmp_path)
    assert read_config(tmp_path) == read_config(published(name)) | {"torch_dtype": "float32"}


def test_the_names_of_transformers_5_are_read_and_kept(tmp_path):
    reference = wrapped.build("gemma3")
    source = wrapped.save(reference, tmp_path / "base", save_original_format=False)
    assert "model.language_model.norm.weight" in read_weights(source)
    model = GPT.from_pretrained(source)
    assert_near(model(IDS), reference(input_ids=IDS).logits, 1e-4)
    model.save_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert_only_text_changed(source, tmp_path / "out")


def test_a_text_model_saved_out_of_its_wrapper_keeps_its_prediction_layers(published, tmp_path):
    source = shutil.copytree(published("qwen3_5"), tmp_path / "base")
    (source / "config.json").write_text(json.dumps(read_config(source)["text_config"]))
    model = GPT.from_pretrained(source)
    assert_near(model(IDS), wrapped.build("qwen3_5")(input_ids=IDS).logits, 1e-4)
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(*(read_weights(each)["mtp.fc.weight"] for each in (source, tmp_path / "out")))


def test_a_stored_head_outranks_a_wrappers_default_of_tying(published, tmp_path):
    source = shutil.copytree(published("mistral3-older"), tmp_path / "base")
    edit_config(source, remove=["tie_word_embeddings"])
    model = GPT.from_pretrained(source)
    model.save_pretrained(tmp_path / "out")
    assert_near(model(IDS), wrapped.build("mistral3-older")(input_ids=IDS).logits, 1e-4)
    assert read_config(tmp_path / "out")["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text_config": None}, "needs a text_config"),
        ({"text_config": {"model_type": "mixtral"}}, "in text_config, model_type='mixtral'"),
        ({"text_config": {"hidden_act": "mish"}}, "in text_config, hidden_act='mish'"),
        ({"model_type": "qwen3_5_moe"}, "model_type='qwen3_5_moe' is not supported.*mistral3"),
    ],
)
def test_what_a_wrapper_cannot_hold_is_refused_by_name(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3"} | changes))
    with pytest.raises(StrettoError, match=message):
        Pretrained(tmp_path)


def test_saving_needs_the_source_as_it_was(published, tmp_path):
    source = shutil.copytree(published("qwen3_5"), tmp_path / "base")
    model = GPT.from_pretrained(source)
    write_weights(source, read_weights(source) | {"mtp.norm.weight": torch.zeros(24).half()})
    with pytest.raises(StrettoError, match="is gone or has changed"):
        model.save_pretrained(tmp_path / "out")
    shutil.rmtree(source)
    with pytest.raises(StrettoError, match="Put it back"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    shutil.copytree(published("qwen3_5"), source)
    model.save_pretrained(tmp_path / "out")
    assert_only_text_changed(source, tmp_path / "out")


def train_lora(group, folder, out):
    model = GPT.from_pretrained(folder, group=group, device=DEVICE)
    add_lora(model, 3, 5.0, also_train="decoder.norm", tokens=[int(IDS[0, 2])])
    for _ in range(2):
        step(model, 0.2, IDS, LABELS)
    model.save_pretrained(out / "merged")
    model.save_pretrained(out / "adapter", adapter=True)
    return model(IDS).detach().cpu()


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "mistral3"])
def test_peft_loads_an_adapter_onto_the_whole_model(ranks, published, tmp_path, name):
    logits = ranks.run(2, train_lora, published(name), tmp_path)[0]
    reference = wrapped.build(name)
    assert (logits - reference(input_ids=IDS).logits).norm() > 0.01 * logits.norm()
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert type(adapted.get_base_model()) is type(reference)
    assert_near(adapted(input_ids=IDS).logits, logits, 1e-4, "peft")
    assert_near(wrapped.load(tmp_path / "merged")(input_ids=IDS).logits, logits, 1e-4, "merged")
    assert_near(GPT.from_pretrained(tmp_path / "adapter")(IDS), logits, 1e-4, "read back")


def test_an_adapters_factors_in_the_tower_must_be_untrained(published, tmp_path):
    model = peft.get_peft_model(wrapped.load(published("gemma3")), peft.LoraConfig(target_modules=["q_proj"]))
    factors = {key: p.data for key, p in model.named_parameters() if "lora_B" in key}
    for key in (key for key in factors if "language_model" in key):
        factors[key].normal_()
    model.save_pretrained(tmp_path)
    assert_near(GPT.from_pretrained(tmp_path)(IDS), model(input_ids=IDS).logits, 1e-4)
    next(factors[key] for key in factors if "vision_tower" in key).normal_()
    model.save_pretrained(tmp_path)
    with pytest.raises(StrettoError, match=r"trained weights outside the text model .*vision_tower"):
        Pretrained(tmp_path)


def test_another_context_is_exported_within_the_wrapper(published, tmp_path):
    scaling = {"kind": "yarn", "factor": 4.0, "original_positions": 8}
    model = GPT.from_pretrained(published("qwen3_5"), rope_scaling=scaling, max_positions=160)
    model.save_pretrained(tmp_path / "out")
    exported = wrapped.load(tmp_path / "out")
    assert exported.config.text_config.max_position_embeddings == 160
    assert exported.config.text_config.rope_parameters["rope_type"] == "yarn"
    assert_near(exported(input_ids=IDS).logits, model(IDS), 1e-4)
    add_lora(model, 2, 2.0)
    with pytest.raises(StrettoError, match="peft would use the base's"):
        model.save_pretrained(tmp_path / "adapter", adapter=True)


@pytest.fixture
def tune(ranks, tmp_path):
    """Makes a base on bytes in "base", and trains it in "run"."""
    (tmp_path / "texts.jsonl").write_text("".join(f'{{"text": "{n} zork {n * n}"}}\n' for n in range(24)))

    def tune(name, *keys, world=1, folder="run"):
        if not (tmp_path / "base").exists():
            wrapped.save(wrapped.build(name, 257, eos_token_id=256), tmp_path / "base")
            load_tokenizer(None).save(tmp_path / "base")
        common = [
            f"model.pretrained={tmp_path}/base",
            f"data.train={tmp_path}/texts.jsonl",
            "data.seq_len=16",
        ]
        common += [f"run_dir={tmp_path / folder}", f"data.cache_dir={tmp_path}/cache", "train.global_batch=4"]
        common += ["train.steps=2", "optim.warmup=1", "optim.schedule=constant", "optim.lr=1e-2"]
        output = ranks.run(world, run, "train", *QUIET, *common, *keys)[0]
        assert "Error: " not in output, output

    return tune


def exported(folder, *keys, name="out", run_dir="run"):
    export.command([f"run_dir={folder / run_dir}", f"out={folder / name}", *keys])
    return folder / name


def test_a_run_exports_from_its_own_copy_or_else_from_the_source(tune, tmp_path):
    tune("qwen3_5")
    source, kept = tmp_path / "base", tmp_path / "run" / "base" / "carried" / "model.safetensors"
    moved = source.rename(tmp_path / "moved")
    assert_only_text_changed(moved, exported(tmp_path))
    kept.write_bytes(kept.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(StrettoError, match=r"gone or damaged.*Put one of the two back"):
        exported(tmp_path)
    moved.rename(source)
    assert_only_text_changed(source, exported(tmp_path))


def test_new_tokens_grow_the_layers_own_embeddings(tune, tmp_path):
    tune("gemma4", "data.new_tokens=zork", "lora.rank=2", "parallel.tp=2", "parallel.pp=2", world=4)
    merged = wrapped.load(exported(tmp_path))
    table = merged.model.language_model.embed_tokens_per_layer.weight
    assert_near(table[257], table[list(b"zork")].mean(0), 1e-6)
    ids = torch.tensor([[49, 32, 257, 32, 49]])
    adapter = exported(tmp_path, "adapter=true", name="adapter")
    expected = merged(input_ids=ids).logits
    assert_near(peft.AutoPeftModel.from_pretrained(adapter)(input_ids=ids).logits, expected, 1e-4)
    assert_near(GPT.from_pretrained(adapter)(ids), expected, 1e-4)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_run_resumes_at_another_layout(tune, tmp_path, name):
    tune(name, "train.steps=3", folder="straight")
    tune(name, "parallel.tp=4", "parallel.pp=1", "train.steps=1", world=4)
    tune(name, "parallel.tp=1", "parallel.pp=2", "train.steps=3", world=4)
    resumed, straight = exported(tmp_path), exported(tmp_path, name="expected", run_dir="straight")
    assert_near(*(wrapped.load(each)(input_ids=IDS).logits for each in (resumed, straight)), 1e-3)
