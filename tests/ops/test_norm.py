import pytest
import torch
import torch.nn.functional as F

from stretto.ops.norm import norm, norm_op
from tests.ranks import DEVICE, assert_near


def operands(dtype):
    values = torch.randn(3, 40, 40, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)
    return [
        x.requires_grad_() for x in (3 * values[0].T + 1, values[1, :, 0], values[2, :, 0])
    ]  # none contiguous


@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.01)])
def test_matches_torch(centered, dtype, tolerance):
    x, weight, bias = inputs = operands(dtype)
    wide = [t.double() for t in inputs]
    expected = (
        F.layer_norm(wide[0], [40], *wide[1:], 0.1)
        if centered
        else F.rms_norm(wide[0], [40], wide[1], 0.1) + wide[2]
    )
    y, pull = norm(x, weight, bias, 0.1, centered), x.detach().cos()
    assert_near(y, expected, tolerance)
    for ours, theirs in zip(
        *(torch.autograd.grad(z, inputs, pull.to(z)) for z in (y, expected)), strict=True
    ):
        assert_near(ours, theirs, 2 * tolerance)


@pytest.mark.parametrize("zero_centered", [True, False], ids=["zero-centred", "no weight"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.01)])
def test_other_gains(zero_centered, dtype, tolerance):
    x, weight, _ = operands(dtype)
    inputs = (x, weight) if zero_centered else (x,)
    expected = F.rms_norm(x.double(), [40], 1 + weight.double() if zero_centered else None, 0.1)
    arguments = x, weight if zero_centered else None, None, 0.1, False, zero_centered
    y, pull = norm(*arguments), x.detach().cos()
    with torch.no_grad():
        for found in (y, norm(*arguments)):
            assert found.dtype == dtype
            assert_near(found, expected, tolerance)
    for ours, theirs in zip(
        *(torch.autograd.grad(z, inputs, pull.to(z)) for z in (y, expected)), strict=True
    ):
        assert_near(ours, theirs, 2 * tolerance)


def test_a_zero_centred_weight_too_small_to_change_a_one_in_bf16_still_counts():
    x = operands(torch.bfloat16)[0].detach()
    weight = torch.full_like(x[0], 0.003, requires_grad=True)
    assert (1 + weight == 1).all()
    found, plain = (norm(x, w, None, 0.1, False, True).double().abs().sum() for w in (weight, 0 * weight))
    assert (found / plain).item() == pytest.approx(1.003, abs=5e-4)


@pytest.mark.parametrize("centered", [True, False])
def test_opcheck(centered):
    assert set(torch.library.opcheck(norm_op, (*operands(torch.float32), 1e-5, centered)).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize("centered", [True, False])
def test_parameter_gradients_over_many_bf16_tokens_lose_nothing(centered):
    x = torch.tensor([1.0, -1.0], dtype=torch.bfloat16, device=DEVICE).repeat(4096, 16)
    weight, bias = (torch.ones_like(x[0], requires_grad=True) for _ in range(2))
    norm(x, weight, bias, 1e-9, centered).sum().backward()
    assert weight.grad.tolist() == [4096, -4096] * 16 and bias.grad.tolist() == [4096] * 32
