"""The delta rule and the convolution against their definitions, a token at a time in fp64.

With STRETTO_TEST_DEVICE=cuda, the cases in bf16 and fp16 run flash-linear-attention.
"""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from stretto.ops import convolution, delta_rule_chunks
from stretto.ops import delta_rule as rule
from stretto.ops.convolution import causal_convolution
from stretto.ops.delta_rule import delta_rule
from tests.nn.cases import randn
from tests.ranks import DEVICE, assert_near

on_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def rule_by_token(state, positions, q, k, v, log_decay, beta):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    outputs = []
    for t in range(v.shape[1]):
        state = state * (log_decay[:, t].exp() * (positions[:, t, None] > 0))[..., None, None]
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1), state


def convolution_by_token(tail, positions, x, weight):
    joined, size = torch.cat([tail, x], 1), weight.shape[1]
    rows = [
        [
            sum(joined[b, size - 1 + t - lag] * weight[:, -1 - lag] for lag in range(min(size, position + 1)))
            for t, position in enumerate(row)
        ]
        for b, row in enumerate(positions.tolist())
    ]
    return F.silu(torch.stack([torch.stack(row) for row in rows])), joined[:, x.shape[1] :]


def positions_of(lengths):
    """The first row goes on from two tokens of a document. The second has the lengths in reverse."""
    first = torch.cat([torch.arange(n) + 2 * (i == 0) for i, n in enumerate(lengths)])
    return torch.stack([first, torch.cat([torch.arange(n) for n in reversed(lengths)])])


def rule_arguments(lengths, dtype=torch.float64, heads=(2, 4), sizes=(5, 3)):
    (key_heads, value_heads), seq, wide = heads, sum(lengths), torch.promote_types(dtype, torch.float32)
    q, k = F.normalize(randn(2, 2, seq, key_heads, sizes[0]) + 0.5, dim=-1).to(dtype)
    v, (a, b) = randn(2, seq, value_heads, sizes[1], seed=3).to(dtype), randn(2, 2, seq, value_heads, seed=4)
    rates = torch.logspace(-2, 1, value_heads)  # from a long memory to almost none
    state = randn(2, value_heads, *sizes, seed=5)
    return (
        state.to(wide),
        positions_of(lengths),
        q,
        k,
        v,
        (-rates * F.softplus(a)).to(wide),
        b.sigmoid().to(wide),
    )


def convolution_arguments(lengths, dtype=torch.float64, size=4, channels=5):
    tail, x = randn(2, size - 1, channels), randn(2, sum(lengths), channels + 3, seed=3)
    weight = randn(channels, size, seed=4)
    return tail.to(dtype), positions_of(lengths), x.to(dtype)[..., :channels], weight.to(dtype)


def variables(arguments, device=DEVICE):
    return [x.detach().to(device).requires_grad_(x.is_floating_point()) for x in arguments]


def results(function, arguments, order=1):
    """Both results, then the gradients of a function of them; at order 2, of one of the gradients."""
    found = values = function(*arguments)
    for again in reversed(range(order)):
        total = sum((x * randn(*x.shape, seed=6).bfloat16().to(x)).sum() for x in values)
        inputs = [x for x in arguments if x.requires_grad]
        values = torch.autograd.grad(total, inputs, create_graph=bool(again), materialize_grads=True)
    return *found, *values


def assert_matches(function, definition, arguments, tolerance, order=1):
    exact = variables([x.double() if x.is_floating_point() else x for x in arguments], "cpu")
    pairs = zip(
        results(function, variables(arguments), order), results(definition, exact, order), strict=True
    )
    for i, (found, expected) in enumerate(pairs):
        assert_near(found, expected, tolerance, f"result {i}")


@pytest.mark.parametrize("block", [1, 2000, 2**17])
@pytest.mark.parametrize("lengths", [[1], [2], [1, 1, 30, 32, 1, 41]], ids=str)
def test_the_rule_matches_the_recurrence(lengths, block):
    with mock.patch.multiple(delta_rule_chunks, CPU_BLOCK=block, GPU_BLOCK=block):
        assert_matches(delta_rule, rule_by_token, rule_arguments(lengths), 1e-12)


SHAPES = [([70, 1, 57, 72], (1, 2), (128, 128)), ([3], (2, 2), (16, 32)), ([1], (1, 2), (16, 32))]
ROUNDINGS = [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), ROUNDINGS if DEVICE.type == "cuda" else ROUNDINGS[:2], ids=str
)
@pytest.mark.parametrize(("lengths", "heads", "sizes"), SHAPES, ids=str)
def test_the_rule_in_narrow_types(lengths, heads, sizes, dtype, tolerance):
    assert_matches(delta_rule, rule_by_token, rule_arguments(lengths, dtype, heads, sizes), tolerance)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("lengths", [[1], [2], [1, 1, 2, 6]], ids=str)
def test_the_convolution_matches_its_sum(lengths, size):
    assert_matches(causal_convolution, convolution_by_token, convolution_arguments(lengths, size=size), 1e-12)


def test_second_derivatives():
    assert_matches(delta_rule, rule_by_token, rule_arguments([20, 17]), 1e-10, order=2)
    assert_matches(causal_convolution, convolution_by_token, convolution_arguments([2, 5]), 1e-10, order=2)


def test_no_bit_of_a_document_depends_on_another():
    state, positions, *inputs = variables(rule_arguments([9, 9], torch.float32))
    others = [torch.cat([x[:, :9].flip(1), x[:, 9:]], 1) for x in inputs]
    first, second = delta_rule(state, positions, *inputs), delta_rule(2 * state, positions, *others)
    assert torch.equal(first[0][:, 9:], second[0][:, 9:]) and torch.equal(first[1], second[1])


def test_the_ops_say_what_they_return():
    utilities = ("test_schema", "test_faketensor")
    for lengths, dtype in itertools.product([[2], [30, 7]], [torch.float32, torch.bfloat16]):
        arguments = [x.to(DEVICE) for x in rule_arguments(lengths, dtype, sizes=(16, 16))]
        torch.library.opcheck(rule.rule_op, arguments, test_utils=utilities)
        out, state, *saved = rule.rule_op(*arguments)
        torch.library.opcheck(rule.backward_op, (out, state, *arguments, *saved), test_utils=utilities)
        arguments = [x.to(DEVICE) for x in convolution_arguments(lengths, dtype)]
        torch.library.opcheck(convolution.convolution_op, arguments, test_utils=utilities)
        grads = causal_convolution(*arguments)
        torch.library.opcheck(convolution.backward_op, (*grads, *arguments), test_utils=utilities)


@on_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["fla", "reference"])
def test_a_cuda_graph_replays_on_other_documents(dtype):
    def both(arguments):
        return results_of(delta_rule, arguments[:7]) + results_of(causal_convolution, arguments[7:])

    def results_of(function, arguments):
        found = function(*arguments)
        return *found, *torch.autograd.grad(found, [x for x in arguments if x.requires_grad], found)

    def made(lengths):
        return variables(
            [*rule_arguments(lengths, dtype, *SHAPES[0][1:]), *convolution_arguments(lengths, dtype)]
        )

    static, other, graph = made([150, 50]), made([3, 64, 100, 33]), torch.cuda.CUDAGraph()
    refusal = AssertionError("the reference ran in place of flash-linear-attention")
    plain = mock.patch.object(delta_rule_chunks, "_blocks", side_effect=refusal)
    with plain if dtype == torch.bfloat16 else torch.enable_grad():
        expected = both(other)
        with torch.cuda.graph(graph):
            found = both(static)
    with torch.no_grad():
        torch._foreach_copy_(static, other)
    graph.replay()
    torch.testing.assert_close(found, expected)
