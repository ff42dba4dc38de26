"""Every family against transformers itself, since a round trip would let layout errors cancel."""

import pytest
import torch

from stretto.hf import GPT
from stretto.nn import add_lora
from tests.hf.models import CONFIGS, IDS, LABELS, VOCAB, build, load
from tests.ranks import DEVICE, assert_near


def step(model, lr):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr)
    loss = model.loss(IDS, LABELS)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train_and_export(group, folder, out):
    model = GPT.from_pretrained(folder, group=group, device=DEVICE)
    logits = model(IDS).detach().cpu()
    loss = step(model, lr=1.0)
    model.save_pretrained(out)
    assert (out / "config.json").exists()
    return logits, loss


@pytest.mark.parametrize("tp", [1, 2, 3])
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_loss_and_one_exported_step_match_transformers(ranks, saved, tmp_path, name, tp):
    reference = build(name)
    expected = reference(IDS, labels=LABELS)
    expected.loss.backward()
    for logits, loss in ranks.run(tp, train_and_export, saved(name), tmp_path / "out"):
        assert_near(logits, expected.logits, 1e-4, "logits")
        assert_near(loss, expected.loss, 1e-4, "loss")
    exported = load(tmp_path / "out")
    assert type(exported) is type(reference)
    assert exported.get_output_embeddings().weight.shape == (VOCAB, 24)  # no TP divides it: no padding
    for key, parameter in reference.named_parameters():
        assert_near(exported.get_parameter(key), parameter - parameter.grad, 1e-4, key)


def train_lora_and_export(group, folder, out):
    model = GPT.from_pretrained(folder, group=group, device=DEVICE)
    add_lora(model, 3, 5.0)
    for _ in range(2):  # B starts at zero, so A moves only in the second step
        step(model, lr=0.5)
    model.save_pretrained(out / "merged")
    model.save_pretrained(out / "adapter", adapter=True)
    return model(IDS).detach().cpu()


@pytest.mark.filterwarnings("error:.*(fan_in_fan_out|adapter keys)")
@pytest.mark.parametrize("name", CONFIGS)
def test_lora_loads_merged_in_transformers_and_as_an_adapter_in_peft(ranks, saved, tmp_path, name):
    from peft import AutoPeftModelForCausalLM

    logits = ranks.run(2, train_lora_and_export, saved(name), tmp_path)[0]
    assert (logits - build(name)(IDS).logits).norm() > 0.05 * logits.norm()
    assert_near(load(tmp_path / "merged")(IDS).logits, logits, 1e-4, "merged")
    assert_near(
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(IDS).logits, logits, 1e-4, "peft"
    )
