"""LoRA's options through the trainer's engines, against plain autograd in one process."""

import pytest
import torch

from stretto.nn import LanguageModel, add_lora, clip_grad_norm_, shards
from stretto.training.engines import build_engine
from tests.ranks import DEVICE, assert_near
from tests.training.engine_tools import (
    GPT2,
    LLAMA,
    OPTIM,
    awkward,
    batch_of,
    make_model,
    mesh_of,
    rows_of,
    state_of,
    targets_of,
    train,
)


def adapted(config, group=None, dropout=0.0, **options):
    return make_model(config, group, "chosen", dropout, **options)


def filled(model):
    model.to_empty(device=DEVICE)
    with torch.no_grad():
        for shard in shards(model):
            awkward(shard, shard.parameter)
    return model


def loss_of(model, step):
    """From the logits, so that the fused loss is checked too."""
    batch = batch_of(rows_of(step))
    logits = model(batch.ids, offsets=batch.offsets)
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch.labels[:, 1:].to(DEVICE))


def trained(group, config, tp, zero):
    mesh = mesh_of(group, tp)
    engine = build_engine(
        adapted(config, mesh.tp_group), awkward, mesh, OPTIM, dtype=torch.float32, zero=zero
    )
    return train(engine, range(3)), state_of(engine)


@pytest.mark.parametrize(("config", "zero"), [(LLAMA, 0), (GPT2, 1), (GPT2, 3)])
def test_chosen_parts_whole_modules_and_tokens_train_as_in_one_process(ranks, config, zero):
    model = filled(adapted(config))
    parameters = [p for p in model.parameters() if p.requires_grad]
    adam = torch.optim.AdamW(
        [{"params": [p], "weight_decay": OPTIM.weight_decay * (p.ndim > 1)} for p in parameters],
        OPTIM.lr,
        tuple(OPTIM.betas),
        OPTIM.eps,
    )
    history, state = ranks.run(4, trained, config, 2, zero)[0]
    for step in range(3):
        adam.zero_grad()
        (loss := loss_of(model, step)).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, OPTIM.clip)
        assert_near(history[step], torch.stack([loss, norm]), 1e-4, f"step {step}")
        adam.step()
    for name, parameter in model.named_parameters():
        assert (f"exp_avg/{name}" in state) == parameter.requires_grad
        assert_near(state[f"weights/{name}"], parameter, 1e-4, name)


def dropped(group, recompute, compiled):
    """Under one mask: the engine's loss and gradient norm, autograd's, and the slope along that gradient."""
    mesh, rows = mesh_of(group, 4), rows_of(0)
    batch, options = batch_of(rows), {"dropout": 0.4, "slices": 2}
    model = adapted(LLAMA, mesh.tp_group, recompute=recompute, compiled=compiled, **options)
    engine = build_engine(model, awkward, mesh, OPTIM, dtype=torch.float32, zero=0)
    queued = engine.accumulate([batch], 1 / targets_of(rows), [7]).item(), engine.step(0.0).item()
    model = filled(adapted(LLAMA, mesh.tp_group, dtype=torch.float64, **options))

    def loss(seed=7):
        torch.manual_seed(seed)
        return model(batch.ids, batch.labels, offsets=batch.offsets)

    (before := loss()).backward()
    other_mask = loss(8).item()
    with torch.no_grad():
        norm = clip_grad_norm_(model, 1e9).item()
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter += 1e-7 * parameter.grad / norm
    return queued, (before.item(), norm), (loss().item() - before.item()) / 1e-7, other_mask


@pytest.mark.parametrize(
    ("recompute", "compiled"),
    [
        ("none", False),
        ("cheap", False),
        ("full", False),
        ("cheap", "aot_eager"),
    ],
)
def test_dropout_gives_the_gradient_of_the_loss_that_it_gave(ranks, recompute, compiled):
    for queued, (loss, norm), slope, other_mask in ranks.run(4, dropped, recompute, compiled):
        assert queued == pytest.approx((loss, norm), 1e-4)
        assert slope == pytest.approx(norm, 1e-4)
        assert abs(other_mask - loss) > 1e-4


def test_dropout_spares_the_frozen_weights_and_evaluation():
    layer = filled(adapted(GPT2, dropout=0.5)).decoder.blocks[0].feed_forward.down
    x = torch.randn(5, layer.in_features, device=DEVICE)
    for rate in (0.5, 0.0):
        torch.manual_seed(0)
        y = layer.train(bool(rate))(x)
        torch.manual_seed(0)
        update = torch.nn.functional.dropout(x, rate) @ layer.lora_a.T @ layer.lora_b.T * 5 / 3
        assert_near(y, x @ layer.weight.T + layer.bias + update, 1e-5)


def test_one_name_needs_no_list_and_a_module_that_is_trained_whole_gets_no_update():
    model = LanguageModel(GPT2, device="meta")
    add_lora(model, 3, 5.0, targets="down", also_train="blocks.1")
    first, second = (block.feed_forward.down for block in model.decoder.blocks)
    assert first.lora and not first.weight.requires_grad
    assert not second.lora and second.weight.requires_grad
