"""Every family against transformers itself, since a round trip would let layout errors cancel."""

import functools
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from stretto.hf import GPT, Pretrained
from stretto.hf.writer import export
from stretto.nn import add_lora, full_state_dict
from tests.hf.models import CONFIGS, IDS, LABELS, VOCAB, build, load
from tests.pipeline import tools
from tests.ranks import DEVICE, assert_near

# One row for three slices. Each cut falls in a document, and only one outgrows LongRoPE's first context.
ROW, ROW_LABELS, OFFSETS = IDS.view(1, -1), LABELS.view(1, -1), [0, 2, 15, 16, 26]
DOCUMENTS = [slice(*ends) for ends in pairwise(OFFSETS)]
TARGETS = sum(int((ROW_LABELS[0, document][1:] != -100).sum()) for document in DOCUMENTS)
SAME_MATRICES = ("ministral3", "gemma2", "gemma3", "olmo3", "smollm3", "granite")  # as another family's
PROMPTS, NEW_TOKENS = [IDS[0, :3].tolist(), IDS[1, :12].tolist()], 4


@functools.cache
def reference(name):
    """What transformers computes, given one document at a time."""
    model = build(name)
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}
    prompts = [torch.tensor([prompt]) for prompt in PROMPTS]
    tokens = [
        model.generate(p, attention_mask=torch.ones_like(p), **options)[0, -NEW_TOKENS:] for p in prompts
    ]
    with torch.no_grad():
        batch = model(IDS).logits
    logits = [model(ROW[:, document]).logits[0] for document in DOCUMENTS]
    losses = [
        F.cross_entropy(each[:-1], ROW_LABELS[0, document][1:], reduction="sum")
        for each, document in zip(logits, DOCUMENTS, strict=True)
    ]
    loss = sum(losses) / TARGETS
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    outputs = {"logits of a batch": batch, "logits of a row": torch.cat(logits)[None], "loss": loss}
    return outputs | {"tokens": torch.stack(tokens, 1)}, model


def step(model, lr, *batch, **options):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr)
    loss = model.loss(*batch, **options)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def with_tp(group, folder, out):
    model = GPT.from_pretrained(folder, group=group, device=DEVICE, slices=3)
    outputs = {
        "tokens": list(model.generate(PROMPTS, max_new_tokens=NEW_TOKENS)),
        "logits of a batch": model(IDS).detach().cpu(),
        "logits of a row": model(ROW, offsets=OFFSETS).detach().cpu(),
        "loss": step(model, 1.0, ROW, ROW_LABELS, offsets=OFFSETS),
    }
    model.save_pretrained(out)
    return outputs


def with_pipeline(_, folder):
    mesh = tools.mesh_of(2)  # of two replicas
    model = GPT.from_pretrained(folder, device=DEVICE, slices=3)
    pipeline = tools.staged(model, mesh)
    tokens = list(pipeline.generate(PROMPTS, slices=3, max_new_tokens=NEW_TOKENS))
    scale = 1 / (TARGETS * mesh.replicas)
    loss, held, gradients = tools.step(pipeline, mesh, [(ROW, ROW_LABELS, OFFSETS)], scale)
    stepped = {
        shard.name: (shard.parameter - g).detach().cpu() for shard, g in zip(held, gradients, strict=True)
    }
    return {"tokens": tokens, "loss": loss.cpu()}, stepped


def run_pipeline(ranks, folder, out):
    outputs, stepped = zip(*ranks.run(4, with_pipeline, folder), strict=True)
    weights = full_state_dict(GPT.from_pretrained(folder))
    for each in stepped:
        weights |= each
    export(Pretrained(folder).config, weights.__getitem__, out, metadata=Path(folder))
    return outputs


@pytest.mark.parametrize("layout", ["tp1", "tp2", "tp3", "pp2"])
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_loss_tokens_and_one_exported_step_match_transformers(ranks, saved, tmp_path, name, layout):
    (expected, stepped), out = reference(name), tmp_path / "out"
    if layout == "pp2":
        results = run_pipeline(ranks, saved(name), out)
    else:
        results = ranks.run(int(layout[-1]), with_tp, saved(name), out)
    for outputs in results:
        for key, value in outputs.items():
            assert_near(value, expected[key], 1e-4, key)
    exported = load(out)
    assert type(exported) is type(stepped)
    assert exported.get_output_embeddings().weight.shape == (VOCAB, 24)  # no TP divides it: no padding
    found = exported.state_dict()
    for key, value in stepped.state_dict().items():
        assert_near(found[key], value, 1e-4, key)


def train_lora_and_export(group, folder, out):
    model = GPT.from_pretrained(folder, group=group, device=DEVICE)
    add_lora(model, 3, 5.0)
    for _ in range(2):  # B starts at zero, so A moves only in the second step
        step(model, 0.5, IDS, LABELS)
    model.save_pretrained(out / "merged")
    model.save_pretrained(out / "adapter", adapter=True)
    return model(IDS).detach().cpu()


@pytest.mark.filterwarnings("error:.*(fan_in_fan_out|adapter keys)")
@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in SAME_MATRICES])
def test_lora_loads_merged_in_transformers_and_as_an_adapter_in_peft(ranks, saved, tmp_path, name):
    from peft import AutoPeftModelForCausalLM

    logits = ranks.run(2, train_lora_and_export, saved(name), tmp_path)[0]
    assert (logits - build(name)(IDS).logits).norm() > 0.05 * logits.norm()
    assert_near(load(tmp_path / "merged")(IDS).logits, logits, 1e-4, "merged")
    assert_near(
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", attn_implementation="eager")(
            IDS
        ).logits,
        logits,
        1e-4,
        "peft",
    )
