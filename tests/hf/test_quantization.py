"""Weights stored in fp8, in each format's own names and shapes."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from stretto import export
from stretto.data import load_tokenizer
from stretto.errors import StrettoError
from stretto.hf import GPT, Pretrained
from tests.hf import wrapped
from tests.hf.models import IDS, edit_config, load
from tests.hf.wrapped import read_weights, write_weights
from tests.ranks import DEVICE, assert_near


def compressed(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


ALL = 10**6
# The config, the name of a weight's scales, their block, and how they are stored.
FORMATS = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [5, 7]}, "weight_scale_inv", (5, 7), torch.clone),
    "tensor": (
        {"quant_method": "fp8", "weight_block_size": None},
        "weight_scale_inv",
        (ALL, ALL),
        torch.squeeze,
    ),
    "channel": (compressed(strategy="channel"), "weight_scale", (1, ALL), torch.Tensor.bfloat16),
    "flat channel": ({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, ALL), torch.flatten),
    "compressed blocks": (compressed(block_structure=[8, 16]), "weight_scale", (8, 16), torch.clone),
    "exponents": (
        {"quant_method": "mxfp8", "weight_block_size": [1, 8]},
        "weight_scale_inv",
        (1, 8),
        lambda scales: (scales.log2() + 127).round().to(torch.uint8),
    ),
}


def quantize(folder, name):
    """Store the projections in this format, and return all weights as the values that they now stand for."""
    settings, suffix, (rows, columns), store = FORMATS[name]
    torch.manual_seed(0)
    stored, meant = {}, read_weights(folder)
    for key, weight in meant.items():
        stored[key] = weight
        if weight.ndim == 2 and any(word in key for word in ("proj", "c_attn", "mtp.fc")):
            grid = math.ceil(len(weight) / rows), math.ceil(weight.shape[1] / columns)
            scales = 2.0 ** torch.randint(-7, -3, grid) * (1 if name == "exponents" else 0.75)
            each = scales[torch.arange(len(weight)) // rows][:, torch.arange(weight.shape[1]) // columns]
            stored[key] = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored[key.removesuffix("weight") + suffix] = store(scales)
            stored[key.removesuffix("weight") + "activation_scale"] = torch.tensor(0.5)
            meant[key] = stored[key].float() * each
    write_weights(folder, stored)
    edit_config(folder, quantization_config=settings)
    return meant


def load_and_save(group, folder, out):
    model = GPT.from_pretrained(folder, group=group, device=DEVICE)
    model.save_pretrained(out)
    return model(IDS).detach().cpu()


def assert_holds(folder, expected):
    exported = read_weights(folder)
    assert exported.keys() == expected.keys()
    assert all(torch.equal(exported[key], expected[key]) for key in expected)
    assert "quantization_config" not in (folder / "config.json").read_text()


@pytest.mark.parametrize(("family", "name"), [*(("qwen3", name) for name in FORMATS), ("gpt2", "blocks")])
def test_fp8_is_loaded_and_exported_as_the_values_that_it_stands_for(ranks, editable, tmp_path, family, name):
    folder = editable(family)
    expected = quantize(folder, name)
    logits = ranks.run(3, load_and_save, folder, tmp_path / "out")[0]
    assert_holds(tmp_path / "out", expected)
    assert_near(logits, load(tmp_path / "out")(IDS).logits, 1e-4)


def test_the_values_are_those_that_transformers_reads(editable):
    quantize(folder := editable("qwen3"), "tensor")
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits
    assert_near(GPT.from_pretrained(folder)(IDS), expected, 1e-4)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_carried_weights_in_fp8_are_dequantised_too(ranks, tmp_path, name):
    folder = wrapped.save(wrapped.build(name), tmp_path / "base")
    expected = quantize(folder, "blocks")
    ranks.run(2, load_and_save, folder, tmp_path / "out")
    assert_holds(tmp_path / "out", expected)
    load_tokenizer(None).save(folder)
    export.command([f"model.pretrained={folder}", f"out={tmp_path / 'by command'}"])
    assert_holds(tmp_path / "by command", expected)


def test_a_rank_dequantises_only_its_share(editable, monkeypatch):
    quantize(folder := editable("qwen3"), "blocks")
    sizes, convert = [], torch.Tensor.float

    def counting(tensor):
        sizes.append(tensor.numel() * (tensor.dtype == torch.float8_e4m3fn))
        return convert(tensor)

    monkeypatch.setattr(torch.Tensor, "float", counting)
    model = GPT.from_pretrained(folder, group=torch.distributed.ProcessGroup(1, 2))
    assert sum(sizes) == sum(p.numel() for p in model.decoder.blocks.parameters() if p.ndim == 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, "quant_method='awq'"),
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ({"bits": 4, "group_size": 64}, "quant_method=None"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo='NVFP4'"),
        (compressed(type="int"), "group_0.weights='int8'"),
        (compressed(num_bits=4), "group_0.weights='float4'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "fp8", "weight_block_size": [0, 8]}, r"blocks of \[0, 8\]"),
    ],
)
def test_other_quantisations_are_refused_by_name(editable, settings, message):
    edit_config(folder := editable("qwen3"), quantization_config=settings)
    with pytest.raises(StrettoError, match=message):
        Pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_inv": None}, "up_proj.weight is in fp8, and has no"),
        ({"weight_scale_inv": torch.ones(3, 5)}, r"weight_scale_inv has shape \(3, 5\)"),
        ({"weight_zero_point": torch.ones(1)}, "weight_zero_point is not zero"),
        ({"pre_quant_scale": torch.ones(24)}, "no place for.*pre_quant_scale"),
    ],
)
def test_scales_that_do_not_fit_are_refused(editable, changes, message):
    quantize(folder := editable("qwen3"), "blocks")
    weights = read_weights(folder) | {f"model.layers.1.mlp.up_proj.{k}": v for k, v in changes.items()}
    write_weights(folder, {key: value for key, value in weights.items() if value is not None})
    with pytest.raises(StrettoError, match=message):
        GPT.from_pretrained(folder)
