"""The plain code in `ops`, which a CPU never runs by itself, against the kernels in `ops.cpu`."""

import copy
import math

import pytest
import torch

from stretto.ops import adamw, int8, matmul, norm, softmax
from stretto.ops.embedding import embedding


def values(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_agree(function, *arguments, **tolerances):
    """Compares the results, and the arguments as each side leaves them."""
    plain = function._init_fn if isinstance(function, torch.library.CustomOpDef) else function.__wrapped__
    copies = copy.deepcopy(arguments)
    found, expected = (plain(*copies), copies), (function(*arguments), arguments)
    torch.testing.assert_close(found, expected, **tolerances)


@pytest.mark.parametrize("scale", [0.3, math.nan])
def test_adamw(scale):
    master, grad, exp_avg, exp_avg_sq = values(4, 50)
    tensors = master, grad.bfloat16(), exp_avg, exp_avg_sq.abs(), torch.zeros(50).bfloat16()
    assert_agree(adamw.step_op, *tensors, torch.tensor(scale), 0.1, 0.8, 0.99, 0.01, 0.3, 3, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cap", [None, 1.5])
def test_softmax(dtype, cap):
    logits, columns = values(3, 9, dtype=dtype), torch.tensor([8, -1, -1])
    logits[2] = -math.inf
    assert_agree(softmax.statistics, logits, columns, cap)
    assert_agree(softmax.gradient_, logits, columns, torch.tensor([3.0, 2.0, math.inf]), cap)


def test_int8():
    assert_agree(int8._rotate, values(3, 64), int8._HADAMARD)
    assert_agree(int8._rotate_back, (30 * values(3, 64)).to(torch.int8), int8._HADAMARD, rtol=0, atol=0)


@pytest.mark.parametrize("centered", [True, False])
def test_norm(centered):
    x, grad = values(2, 5, 8)
    weight, bias = values(2, 8)
    assert_agree(norm._fused_forward, x, weight, bias, 0.1, centered)
    saved = x, weight, bias, *norm.forward(x, weight, bias, 0.1, centered)[1:]
    with torch.no_grad():
        assert_agree(norm._fused_backward, grad, saved, 0.1, centered, [True] * 3)


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_matmuls(dtype, overwrite):
    x, weight, grad = (values(*shape, dtype=dtype) for shape in ((5, 3), (4, 3), (5, 4)))
    assert_agree(matmul.matmul, x, weight, grad[0].clone(), torch.zeros_like(grad) if overwrite else None)
    assert_agree(matmul.add_weight_gradient_, values(4, 3), grad, x, overwrite, rtol=0, atol=0.03)


@pytest.mark.parametrize("sparse", [True, False])
def test_a_repeated_id_loses_no_gradient_in_bf16(sparse):
    ids, weight = torch.ones(2, 512, dtype=torch.int64), values(3, 2, dtype=torch.bfloat16).requires_grad_()
    rows = embedding(ids, weight, sparse)
    rows.sum().backward()
    assert torch.equal(rows, weight[ids]) and weight.grad.is_sparse == sparse
    assert weight.grad.to_dense().tolist() == [[0, 0], [1024, 1024], [0, 0]]
