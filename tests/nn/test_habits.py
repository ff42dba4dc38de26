"""PyTorch's habits hold under tensor parallelism, on two slices."""

import collections
import copy
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from stretto import nn
from tests.nn import dense
from tests.nn.cases import (
    CONFIGS,
    assert_gradients,
    assert_shares,
    batch,
    build,
    check_loss,
    gradients,
    loaded,
    randn,
    trained,
)
from tests.overlap.events import recorded
from tests.ranks import DEVICE, assert_near

IN_PLACE = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * a[0] * a[1] * b[1]}


def hooks_fire_once_with_the_complete_gradient(model, weights, ids, labels):
    parts, seen, accumulated = trained(model), collections.defaultdict(list), collections.defaultdict(list)
    for i, shard in enumerate(parts):
        shard.parameter.register_hook(lambda grad, i=i: seen[i].append(grad.clone()))
        shard.parameter.register_post_accumulate_grad_hook(
            lambda p, i=i: accumulated[i].append(p.grad.clone())
        )
    model.loss(ids, labels).backward()
    expected = gradients(dense.loss(ids, labels, weights, model.config), weights)
    for calls in (seen, accumulated):
        assert [len(calls[i]) for i in range(len(parts))] == [1] * len(parts)
        assert_shares(parts, [calls[i][0] for i in range(len(parts))], expected)


def retain_graph(model, weights, ids, labels):
    loss = model.loss(ids, labels)
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    assert_gradients(model, gradients(3 * dense.loss(ids, labels, weights, model.config), weights))


def two_forward_passes_before_one_backward(model, weights, ids, labels):
    other = batch(model.config, 1, 9, seed=7)
    (model.loss(ids, labels) * model.loss(*other)).backward()
    expected = dense.loss(ids, labels, weights, model.config) * dense.loss(*other, weights, model.config)
    assert_gradients(model, gradients(expected, weights))


def some_gradients_cost_only_their_own_work(model, weights, ids, labels):
    expected, flops = gradients(dense.loss(ids, labels, weights, model.config), weights), []
    for prefix in ("decoder.blocks.1.attention_norm.weight", "decoder.blocks.0.attention_norm.weight", ""):
        parts, loss = [s for s in trained(model) if s.name.startswith(prefix)], model.loss(ids, labels)
        with FlopCounterMode(display=False, custom_mapping=IN_PLACE) as counter:
            grads = torch.autograd.grad(loss, [shard.parameter for shard in parts])
        assert_shares(parts, grads, expected)
        flops.append(counter.get_total_flops())
    assert [2 * flops[0], 2 * flops[1]] == flops[1:]
    assert all(parameter.grad is None for parameter in model.parameters())


def frozen_weights(model, weights, ids, labels):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("blocks.1" in name and "qkv" not in name and "norm.bias" not in name)
    check_loss(model, weights, ids, labels)
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in model.parameters())


def no_grad_and_inference_mode_save_nothing(model, weights, ids, labels):
    for mode in (torch.inference_mode, torch.no_grad):
        with mode(), torch.autograd.graph.saved_tensors_hooks(lambda x: pytest.fail("saved"), lambda x: x):
            logits, loss = model(ids), model.loss(ids, labels)
        assert_near(logits, dense.logits(ids, weights, model.config), 1e-10)
        assert_near(loss, dense.loss(ids, labels, weights, model.config), 1e-10)
    check_loss(model, weights, ids, labels)


def autocast(model, weights, ids, labels):
    model.float()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert model(ids).dtype == torch.bfloat16
    check_loss(
        model,
        weights,
        ids,
        labels,
        tolerance=0.1,
        call=torch.autocast(DEVICE.type, torch.bfloat16)(model.loss),
    )
    assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())


def autocast_with_cheap_recomputation(model, *arguments):
    model.decoder.recompute = "cheap"
    autocast(model, *arguments)


def to_another_dtype(model, weights, ids, labels):
    check_loss(model.to(torch.float32), weights, ids, labels, tolerance=1e-4)
    check_loss(model.to(torch.bfloat16), weights, ids, labels, tolerance=0.15)


def deepcopy(model, weights, ids, labels):
    check_loss(model, weights, ids, labels)
    twin = copy.deepcopy(model)
    model.zero_grad()
    check_loss(twin, weights, ids, labels)
    assert all(parameter.grad is None for parameter in model.parameters())
    flags = [[getattr(p, "tensor_model_parallel", False) for p in m.parameters()] for m in (model, twin)]
    assert flags[0] == flags[1] and any(flags[0])


def meta_device(model, weights, ids, labels):
    with torch.device("meta"):
        ghost = nn.LanguageModel(model.config, group=model.group, dtype=torch.float64)
    assert all(parameter.is_meta for parameter in ghost.parameters())
    assert ghost(ids.to("meta")).shape == (*ids.shape, model.config.vocab_size)
    check_loss(loaded(ghost.to_empty(device=DEVICE))[0], weights, ids, labels)


def changing_a_saved_tensor_raises(model, weights, ids, labels):
    for name in ("decoder.blocks.1.attention_norm.weight", "decoder.blocks.1.feed_forward.up.weight"):
        loss = model.loss(ids, labels)
        with torch.no_grad():
            model.get_parameter(name).mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    del loss
    check_loss(model, weights, ids, labels)


def saved_tensor_hooks_see_the_activations(model, weights, ids, labels):
    shapes = []

    def pack(x):
        shapes.append(tuple(x.shape))
        return x.detach().clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        loss = model.loss(ids, labels)
    assert shapes.count((3, 10)) >= 2 * 3  # the residual shard of each exchange: 7 tokens over 3 ranks
    loss.backward()
    assert_gradients(model, gradients(dense.loss(ids, labels, weights, model.config), weights))
    with torch.autograd.graph.save_on_cpu():
        check_loss(model, weights, ids, labels)


def forward_hooks_fire_per_slice_below_the_block(model, weights, ids, labels):
    block, calls = model.decoder.blocks[1], collections.Counter()
    watched = [
        model.embedding,
        model.decoder,
        block,
        block.attention_norm,
        block.attention,
        model.decoder.norm,
        model.head,
    ]
    for module in watched:
        module.register_forward_hook(lambda module, *_: calls.update([module]))
    check_loss(model, weights, ids, labels)
    assert [calls[module] for module in watched] == [1, 1, 1, 2, 2, 2, 2]


def full_state_dict_and_clipping(model, weights, ids, labels):
    state, alone = nn.full_state_dict(model), nn.LanguageModel(model.config, dtype=torch.float64)
    alone.load_state_dict(state)
    assert all(torch.equal(state[name], weights[name]) for name in weights)
    model.loss(ids, labels).backward()
    expected = gradients(dense.loss(ids, labels, weights, model.config), weights)
    norm = torch.cat([grad.flatten() for grad in expected.values()]).norm()
    assert_near(nn.clip_grad_norm_(model, 0.01), norm, 1e-10)
    assert_gradients(model, {name: grad * 0.01 / norm for name, grad in expected.items()})


def check_habit(group, name, habit):
    model, weights = build(group, name, slices=2)
    with recorded() as events:
        habit(model, weights, *batch(model.config))
    starts, waits = ([trip for kind, trip in events if kind == which] for which in ("start", "wait"))
    assert starts and (sorted(waits) == starts or habit is changing_a_saved_tensor_raises), "left in flight"


HABITS = [
    hooks_fire_once_with_the_complete_gradient,
    retain_graph,
    two_forward_passes_before_one_backward,
    some_gradients_cost_only_their_own_work,
    frozen_weights,
    no_grad_and_inference_mode_save_nothing,
    autocast,
    autocast_with_cheap_recomputation,
    to_another_dtype,
    deepcopy,
    meta_device,
    changing_a_saved_tensor_raises,
    saved_tensor_hooks_see_the_activations,
    forward_hooks_fire_per_slice_below_the_block,
    full_state_dict_and_clipping,
]


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", ["gpt2", "gptj"])
def test_habit(ranks, name, habit):
    ranks.run(3, check_habit, name, habit)


def check_ordinary_neighbours(group):
    """Each layer alone, between ordinary modules, against torch's own."""
    options = {"group": group, "dtype": torch.float64, "device": DEVICE}
    config = CONFIGS["gpt2"]
    model, weights = loaded(
        torch.nn.Sequential(
            nn.VocabParallelEmbedding(23, 6, **options),
            torch.nn.Linear(6, 6, dtype=torch.float64, device=DEVICE),
            nn.ColumnParallelLinear(6, 7, **options),
            torch.nn.Tanh(),
            nn.RowParallelLinear(7, 5, **options),
            nn.ColumnParallelLinear(5, 10, gather_output=True, parts=2, **options),
            nn.build_block(config, **options),
            nn.VocabParallelHead(10, 23, **options),
        )
    )
    ids, _ = batch(config, 1)
    x = dense.linear(dense.linear(weights["0.weight"][ids[0]], weights, "1"), weights, "2").tanh()
    x = dense.linear(dense.linear(x, weights, "4"), weights, "5")
    expected = dense.linear(dense.block(x, weights, "6", config), weights, "7")
    y = model(ids.to(DEVICE))[0]
    assert_near(y, expected, 1e-10)
    y.backward(randn(7, 23).to(DEVICE))
    assert_gradients(model, gradients((expected * randn(7, 23)).sum(), weights))


@pytest.mark.parametrize("tp", [1, 3])
def test_layers_mix_with_ordinary_modules(ranks, tp):
    ranks.run(tp, check_ordinary_neighbours)


def test_importing_the_layers_loads_no_framework():
    code = "import sys, stretto; stretto.nn, stretto.GPT; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "stretto.nn" in loaded
    assert not {"hydra", "deepspeed", "transformers", "datasets"} & set(loaded)
