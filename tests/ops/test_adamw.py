import math

import pytest
import torch

from stretto.errors import StrettoError
from stretto.ops.adamw import adamw_step_
from stretto.ops.cpu import adamw
from tests.ranks import DEVICE, assert_near

OPTIONS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}


def scalar(value):
    return torch.tensor(value, device=DEVICE)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_steps_match_torch(monkeypatch, dtype, stride):
    monkeypatch.setattr(adamw, "_BLOCK", 100)
    torch.manual_seed(0)
    master, exp_avg, exp_avg_sq = torch.zeros(3, 333, stride, device=DEVICE)[..., 0]
    expected = master.normal_().double().requires_grad_()
    start, weight = expected.detach().clone(), torch.nn.Parameter(torch.empty_like(master, dtype=dtype))
    optimizer = torch.optim.AdamW([expected], **OPTIONS)
    for step in range(1, 6):
        grad = torch.randn_like(weight)
        expected.grad, before = grad.double() / step, grad.clone()
        optimizer.step()
        adamw_step_(
            master, grad, exp_avg, exp_avg_sq, weight, step=step, grad_scale=scalar(1 / step), **OPTIONS
        )
        assert torch.equal(grad, before)
    assert_near(master - start, expected - start, 1e-5)
    assert_near(exp_avg, optimizer.state[expected]["exp_avg"], 1e-6)
    assert_near(exp_avg_sq, optimizer.state[expected]["exp_avg_sq"], 1e-6)
    assert torch.equal(weight, master.to(dtype))


def test_small_updates_are_not_lost_in_bf16():
    master, state = torch.ones(1, device=DEVICE), torch.zeros(2, 1, device=DEVICE)
    weight, options = master.bfloat16(), OPTIONS | {"lr": 1e-4, "weight_decay": 0.0}
    for step in range(1, 101):
        adamw_step_(
            master, torch.ones_like(weight), *state, weight, step=step, grad_scale=scalar(1.0), **options
        )
    assert weight.item() == pytest.approx(0.99, abs=2e-3)


@pytest.mark.parametrize("scale", [math.nan, math.inf])
def test_a_non_finite_scale_changes_nothing(scale):
    tensors = torch.rand(5, 7, device=DEVICE)
    before = tensors.clone()
    adamw_step_(*tensors, step=1, grad_scale=scalar(scale), **OPTIONS)
    assert torch.equal(tensors, before)


def test_bad_input_is_refused():
    tensors = torch.rand(4, 7, device=DEVICE)
    with pytest.raises(StrettoError, match="one length"):
        adamw_step_(*tensors, tensors[0, :3], step=1, grad_scale=scalar(1.0), **OPTIONS)
    with pytest.raises(StrettoError, match="from 1"):
        adamw_step_(*tensors, None, step=0, grad_scale=scalar(1.0), **OPTIONS)


@pytest.mark.parametrize("copy", [False, True])
def test_opcheck(copy):
    tensors = [torch.rand(7, device=DEVICE) for _ in range(4)]
    weight = tensors[0].bfloat16() if copy else None
    torch.library.opcheck(
        torch.ops.stretto.adamw_step_, (*tensors, weight, scalar(0.5), 0.1, 0.9, 0.9, 1e-8, 0.1, 3)
    )
