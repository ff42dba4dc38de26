import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

from stretto.errors import StrettoError
from stretto.ops import fp8
from tests.ranks import DEVICE, assert_near

SHAPES = [(32, 64, 48), (1, 16, 16), (19, 21, 35)]


def problem(n=32, inputs=64, outputs=48, dtype=torch.float32, draw=torch.randn):
    """[x, weight, bias], and the output's gradient."""
    torch.manual_seed(0)
    *tensors, grad = (
        draw(s).to(DEVICE, dtype) for s in ((n, inputs), (outputs, inputs), (outputs,), (n, outputs))
    )
    return [t.requires_grad_() for t in tensors], grad


def results(linear, tensors, grad):
    y = linear(*tensors)
    return y, *torch.autograd.grad(y, [t for t in tensors if t.requires_grad], grad)


class Matmuls(TorchDispatchMode):
    """Collects the factors of fp8 matmuls."""

    def __init__(self):
        super().__init__()
        self.factors = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._scaled_mm.default:
            self.factors.append(args[:2])
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("shape", [*SHAPES, (0, 16, 16), (5, 16, 0), (5, 0, 16)])
def test_values_that_fp8_holds_give_exact_results(shape):
    tensors, grad = problem(*shape, draw=lambda size: torch.randint(-7, 8, size))
    grad *= 2**-40
    torch.testing.assert_close(
        results(fp8.linear, tensors, grad), results(F.linear, tensors, grad), rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e20])
def test_any_magnitude_is_as_near_as_fp8_allows(size, dtype):
    (x, weight, _), grad = problem(dtype=dtype)
    tensors = (x * size).T.contiguous().T, weight
    for found, expected in zip(
        results(fp8.linear, tensors, grad), results(F.linear, tensors, grad), strict=True
    ):
        assert found.dtype == dtype
        assert_near(found, expected, 0.07)


def test_slicing_the_tokens_does_not_change_their_rounding():
    (x, weight, _), _ = problem()
    assert_near(torch.cat([fp8.linear(part, weight) for part in x.split(5)]), fp8.linear(x, weight), 1e-4)


def test_leading_dimensions_are_tokens():
    (x, weight, bias), _ = problem(15)
    assert torch.equal(fp8.linear(x.view(3, 5, -1), weight, bias), fp8.linear(x, weight, bias).view(3, 5, -1))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_non_finite_values_are_not_hidden(bad):
    (x, weight, _), grad = problem()
    grad[0, 0] = bad
    assert not any(g.isfinite().all() for g in results(fp8.linear, (x, weight), grad)[1:])
    x.detach()[0, 0] = bad
    assert not fp8.linear(x, weight)[0].isfinite().any()


@pytest.mark.parametrize("shape", SHAPES)
def test_factors_have_the_sizes_and_layout_that_cublas_takes(shape):
    tensors, grad = problem(*shape, dtype=torch.bfloat16)
    with Matmuls() as matmuls:  # torch holds meta tensors to the rules of CUDA
        found = results(fp8.linear, [t.to("meta") for t in tensors], grad.to("meta"))
    assert [t.shape for t in found] == [t.shape for t in (grad, *tensors)]
    assert [b.dtype for _, b in matmuls.factors] == [torch.float8_e4m3fn] * 3  # never two in e5m2


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_input_costs_no_product(frozen):
    tensors, grad = problem()
    tensors[frozen].requires_grad_(False)
    saved = []
    with (
        Matmuls() as matmuls,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        results(fp8.linear, tensors, grad)
    assert len(matmuls.factors) == 2
    assert [t.dtype for t in saved if t.shape == tensors[0].shape] == (
        [] if frozen else [torch.float8_e4m3fn]
    )


def test_autocast_sets_the_output_type():
    tensors, grad = problem()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = results(fp8.linear, tensors, grad.bfloat16())
    assert [t.dtype for t in found] == [torch.bfloat16] + [torch.float32] * 3


def test_a_second_derivative_is_refused():
    tensors, _ = problem()
    with pytest.raises(StrettoError, match="no second derivative"):
        torch.autograd.grad(fp8.linear(*tensors).sum(), tensors, create_graph=True)


def test_the_compiler_sees_the_casts_in_both_passes():
    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    def sublayer(x, weight, bias):
        return fp8.linear(x.tanh(), weight, bias)

    compiled = torch.compile(sublayer, backend=aot_autograd(fw_compiler=keep), fullgraph=True)
    torch.testing.assert_close(results(compiled, *problem(19)), results(sublayer, *problem(19)))
    assert [(code.count("aten._scaled_mm"), "aten.amax" in code) for code in graphs] == [(1, True), (2, True)]
