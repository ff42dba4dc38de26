"""Linear layers by every kernel, against fp64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from stretto.nn import ColumnParallelLinear
from stretto.ops import matmul
from stretto.ops.cpu import matmul as cpu_matmul
from stretto.ops.linear import linear
from stretto.ops.matmul import add_weight_gradient_
from tests.nn.cases import batch, build, check_loss, randn
from tests.ranks import DEVICE, assert_near

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


def always_onednn():
    """On any processor and at any size, with several blocks to a weight gradient, by either kernel."""
    return mock.patch.multiple(
        cpu_matmul, MKL_IS_SLOW=True, FEWEST_ROWS=1, LEAST_WORK=1, FEWEST_TERMS=1, MANY_TERMS=6, _BLOCK=1
    )


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def problem(shape=(2, 5)):
    return [randn(*size, seed=i).requires_grad_() for i, size in enumerate([(*shape, 7), (150, 7), (150,)])]


def derivatives(function, inputs):
    y = function(*inputs)
    first = torch.autograd.grad(y.sin().sum(), inputs, retain_graph=True)
    again = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
    return y, *first, *torch.autograd.grad(sum(grad.square().sum() for grad in again), inputs)


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "gaps": lambda x: torch.stack([x, x + 1], -1)[..., 0],
}


@needs_onednn
@pytest.mark.parametrize("shape", [(), (9,), (2, 5)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_onednn_gives_the_plain_result_and_derivatives(layout, shape):
    inputs = problem(shape)
    with always_onednn(), Calls() as calls:
        found = derivatives(linear, [LAYOUTS[layout](x.float()) for x in inputs])
    assert "stretto::matmul" in calls.names
    for ours, expected in zip(found, derivatives(F.linear, inputs), strict=True):
        assert_near(ours, expected, 1e-5)


@needs_onednn
@pytest.mark.parametrize("layout", LAYOUTS)
def test_onednn_fills_a_given_result_block_by_block(layout):
    inputs, out = [x.detach() for x in problem((9,))], torch.full((9, 150), torch.nan)
    with always_onednn():
        assert matmul.matmul(*(LAYOUTS[layout](x.float()) for x in inputs), out=out) is out
    assert_near(out, F.linear(*inputs), 1e-5)


@needs_onednn
def test_onednn_leaves_refusals_casts_and_its_switch_to_torch():
    x, weight, bias = (x.float() for x in problem())
    with always_onednn(), Calls() as calls:
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            linear(x[..., 1:], weight)
        with pytest.raises(RuntimeError, match="same dtype"):
            linear(x, weight.double())
        with torch.autocast("cpu", torch.bfloat16):
            assert linear(x, weight, bias).dtype == torch.bfloat16
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            assert_near(linear(x, weight, bias), F.linear(x, weight, bias), 0)
    assert "stretto::matmul" not in calls.names


@needs_onednn
@pytest.mark.parametrize("wanted", [0, 1])
def test_only_wanted_gradients_are_computed(wanted):
    leaves = [x.detach().float().requires_grad_() for x in problem((9,))[:2]]
    with always_onednn():
        y = linear(*leaves)
        with Calls() as calls:
            torch.autograd.grad(y.sum(), leaves[wanted])
    kernels = ["stretto::matmul", "stretto::weight_gradient"]
    assert [name for name in calls.names if name in kernels] == [kernels[wanted]]


@needs_onednn
def test_a_result_needs_no_autograd_and_can_be_changed_in_place():
    for shape in ((), (9,), (2, 5)):
        inputs = problem(shape)
        expected = F.linear(*inputs).relu()
        with always_onednn():
            with torch.no_grad():
                assert_near(linear(*(x.float() for x in inputs)).relu_(), expected, 1e-5)
            found = linear(*(x.float() for x in inputs)).relu_()
        assert_near(*(torch.autograd.grad(y.sum(), inputs[1])[0] for y in (found, expected)), 1e-5)


def tangent(layer, x):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))).tangent


def through_a_captured_forward_pass(layer, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(make_fx(layer)(x)(x).sin().sum(), x)[0]


def counted(layer, x):
    with FlopCounterMode(display=False) as counter:
        layer(x.clone().requires_grad_()).sum().backward()
    return counter.get_total_flops()


def twice_through_dynamo(layer, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(torch.compile(layer, backend="eager")(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), layer.weight)[0]


def exported(layer, x):
    program = torch.export.export(layer, (x,))
    assert "stretto" not in program.graph_module.code
    return program.module()(x)


TRANSFORMS = {
    "grad": lambda layer, x: torch.func.grad(lambda x: layer(x).sin().sum())(x),
    "vmap": lambda layer, x: torch.vmap(layer)(x.expand(2, -1, -1)),
    "batched": lambda layer, x: torch.autograd.grad(
        layer(x), layer.weight, randn(2, 9, 150).float(), is_grads_batched=True
    )[0],
    "trace": lambda layer, x: torch.jit._trace.trace(layer, x)(x),  # the older ONNX exporter's tracer
    **{
        f.__name__: f
        for f in (tangent, through_a_captured_forward_pass, counted, twice_through_dynamo, exported)
    },
}


@needs_onednn
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torchs_transforms_give_what_they_give_for_its_own_layer(name):
    ours, theirs, x = ColumnParallelLinear(7, 150), torch.nn.Linear(7, 150), randn(9, 7).float()
    ours.weight, ours.bias = theirs.weight, theirs.bias
    with always_onednn():
        assert_near(TRANSFORMS[name](ours, x), TRANSFORMS[name](theirs, x), 1e-4)


def check_model(group, name, options):
    model, weights = build(group, name, slices=2 if group else 1, dtype=torch.float32, **options)
    torch._dynamo.utils.counters.clear()
    with always_onednn():
        check_loss(model, weights, *batch(model.config), tolerance=1e-4)
    assert not torch._dynamo.utils.counters["graph_break"]


@needs_onednn
@pytest.mark.parametrize(
    ("name", "tp", "options"),
    [
        ("gptj", 4, {}),
        ("llama", 1, {"recompute": "cheap", "lora": 2}),
        ("gptj", 1, {"compiled": True, "recompute": "cheap"}),
    ],
    ids=str,
)
def test_a_model_on_onednn_matches_the_dense_one(ranks, name, tp, options):
    ranks.run(tp, check_model, name, options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_a_weight_gradient_is_added_to_an_fp32_sum(dtype, tolerance):
    x, grad = (randn(10, width, seed=width).to(DEVICE, dtype) for width in (7, 150))
    total = torch.full((150, 7), 1000.0, device=DEVICE)
    for _ in range(2):
        add_weight_gradient_(total, grad, x)
    assert_near(total.double() - 1000, 2 * grad.double().T @ x.double(), tolerance + 1e-5)
