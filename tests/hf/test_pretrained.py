"""Checkpoints as they are found in the wild, whole and broken."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from stretto.errors import StrettoError
from stretto.hf import GPT, Pretrained
from tests.hf.models import IDS, build, edit_config
from tests.ranks import assert_near


def edit_weights(folder, edit):
    weights = {}
    for file in folder.glob("model*"):
        if file.suffix == ".safetensors":
            weights |= load_file(file)
        file.unlink()
    save_file(edit(weights), folder / "model.safetensors")
    return folder


def renamed(old, new):
    return lambda weights: {key.replace(old, new): value for key, value in weights.items()}


def plus(*keys):
    return lambda weights: weights | {key: torch.ones(1, dtype=torch.bool) for key in keys}


def with_head(scale):
    return lambda weights: weights | {"lm_head.weight": scale * weights["model.embed_tokens.weight"]}


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("gpt2", renamed("transformer.", "")),
        ("gpt2", plus("h.0.attn.bias", "transformer.h.1.attn.masked_bias")),
        ("neox", plus("gpt_neox.layers.0.attention.bias", "gpt_neox.layers.0.attention.rotary_emb.inv_freq")),
        ("neox", renamed("embed_out", "lm_head")),
        ("llama", plus("model.layers.0.self_attn.rotary_emb.inv_freq")),
        ("qwen2", with_head(1)),
        ("qwen2", renamed("model.embed_tokens", "lm_head")),
    ],
)
def test_old_names_leftover_buffers_and_tied_copies_change_nothing(editable, name, edit):
    model = GPT.from_pretrained(edit_weights(editable(name), edit))
    assert_near(model(IDS), build(name)(IDS).logits, 1e-4)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("llama", renamed("model.norm", "model.other"), "lacks weights.*model.norm.weight"),
        ("llama", plus("score.weight"), "no place for.*score.weight"),
        ("mistral", plus("model.layers.1.self_attn.q_proj.bias"), "no place for.*q_proj.bias"),
        ("llama", plus("lm_head.weight"), "lm_head.weight .* is BOOL"),
        ("qwen2", with_head(2), "tie_word_embeddings=true, but lm_head.weight differs"),
    ],
)
def test_missing_unexpected_and_quantised_weights_are_refused_by_name(editable, name, edit, message):
    with pytest.raises(StrettoError, match=message):
        GPT.from_pretrained(edit_weights(editable(name), edit))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 50}, r"wrong shape.*\(53, 24\), not \(50, 24\)"),
        ({"num_hidden_layers": 1}, r"no place for: model\.layers\.1.* more"),
        ({"hidden_act": "mish"}, r"config\.json of .*hidden_act='mish'"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(editable, changes, message):
    folder = editable("llama")
    edit_config(folder, **changes)
    with pytest.raises(StrettoError, match=message):
        GPT.from_pretrained(folder)


@pytest.mark.parametrize("pattern", ["config.json", "*.index.json", "model-00002*"])
def test_a_cut_or_absent_file_is_named(editable, pattern):
    (file,) = editable("llama").glob(pattern)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(StrettoError, match=f"Cannot read .*{file.name}"):
        GPT.from_pretrained(file.parent)
    file.unlink()
    with pytest.raises(StrettoError, match=file.name.removesuffix(".index.json")):
        GPT.from_pretrained(file.parent)


def test_pickled_weights_are_never_opened(saved, tmp_path):
    shutil.copy(saved("gpt2") / "config.json", tmp_path)
    torch.save(build("gpt2").state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(StrettoError, match="never unpickles"):
        GPT.from_pretrained(tmp_path)


def test_a_mistyped_folder_is_reported(tmp_path):
    with pytest.raises(StrettoError, match="is not a folder"):
        Pretrained(tmp_path / "absent")


def test_weights_are_converted_and_do_not_share_memory_with_the_files(editable):
    folder = editable("llama")
    model = GPT.from_pretrained(folder, dtype=torch.bfloat16)
    for file in folder.glob("*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert torch.equal(model.embedding.weight, build("llama").model.embed_tokens.weight.bfloat16())


def elements_moved(group, folder):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Count(TorchDispatchMode):
        total = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if not op.is_view and isinstance(result, torch.Tensor) and not re.search("empty|set_", str(op)):
                self.total += 0 if result.is_meta else result.numel()
            return result

    with Count() as count:
        model = GPT.from_pretrained(folder, group=group)
    return count.total, sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("name", ["gpt2", "neox", "llama"])
def test_each_rank_copies_only_its_share(ranks, saved, name):
    for moved, share in ranks.run(3, elements_moved, saved(name)):
        assert moved == share < 0.6 * build(name).num_parameters()


def test_loading_and_saving_do_not_import_transformers(saved, tmp_path):
    code = (
        "import sys, stretto; stretto.GPT.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2]); "
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, saved("llama"), tmp_path], check=True)
