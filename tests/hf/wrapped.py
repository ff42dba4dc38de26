"""Tiny multimodal models around the text models of tests/hf/models.py, and their files as published."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file

from tests.hf.models import CONFIGS, IDS, VOCAB

PAD = min(set(range(VOCAB)) - set(IDS.flatten().tolist()))  # transformers does not train its row
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA4_TOWER = {**TOWER, "num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 24}
UNIFIED_TOWER = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}
PIXTRAL = {**TOWER, "model_type": "pixtral", "head_dim": 4, "patch_size": 2, "image_size": 4}
# For each, the name of its text model and its own settings.
WRAPPED = {
    "qwen3_5": ("qwen3_5", {"vision_config": {**QWEN_TOWER, "patch_size": 2, "num_position_embeddings": 4}}),
    "gemma4": ("gemma4", {"vision_config": {**GEMMA4_TOWER, "patch_size": 2, "use_clipped_linears": True}}),
    "gemma3": (
        "gemma3",
        {"vision_config": {**TOWER, "image_size": 4, "patch_size": 2}, "mm_tokens_per_image": 4},
    ),
    "gemma4_unified": ("gemma4-keys-as-values", {"vision_config": UNIFIED_TOWER}),
    "mistral3": ("ministral3", {"vision_config": PIXTRAL}),
    "mistral3-older": ("mistral", {"vision_config": PIXTRAL}),
}
PROCESSOR = {"processor_config.json": '{"image_seq_length": 4}', "video_preprocessor_config.json": "{ }"}


def build(name, vocab_size=VOCAB, eos_token_id=2):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, settings = WRAPPED[name]
    ids = {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": eos_token_id, "pad_token_id": None}
    text = copy.deepcopy(CONFIGS[text]) | ids
    if name.startswith("gemma4"):
        text |= {"vocab_size_per_layer_input": vocab_size, "pad_token_id": PAD}
    config = AutoConfig.for_model(name.partition("-")[0], text_config=text, **copy.deepcopy(settings))
    config.tie_word_embeddings = config.text_config.tie_word_embeddings
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return model


def unused_weights(text):
    """Those that published files hold, and transformers skips."""
    if text["model_type"] == "qwen3_5_text":
        return {"mtp.fc.weight": torch.randn(24, 48).bfloat16(), "mtp.norm.weight": torch.randn(24).half()}
    if text["model_type"] == "gemma4_text":
        layer = f"model.language_model.layers.{text['num_hidden_layers'] - 1}.self_attn"
        return {f"{layer}.k_proj.weight": torch.randn(4, 24), f"{layer}.k_norm.weight": torch.randn(4)}
    return {}


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    write_weights(folder, read_weights(folder) | unused_weights(read_config(folder)["text_config"]))
    for name, content in PROCESSOR.items():
        (folder / name).write_text(content)
    return folder


def load(folder):
    """Load with transformers, which must find every weight and no other."""
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def read_weights(folder):
    files = folder.glob("model*.safetensors")
    return {key: tensor.clone() for file in files for key, tensor in load_file(file).items()}


def write_weights(folder, weights):
    for file in folder.glob("model*"):
        file.unlink()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def read_config(folder):
    return json.loads((folder / "config.json").read_text())
