import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from stretto.errors import StrettoError
from stretto.ops import cross_entropy, softmax
from stretto.ops.cross_entropy import linear_cross_entropy
from stretto.ops.moves import SHARE, SUM, move
from tests.ranks import DEVICE, assert_near


def chunks_of(rows):
    return mock.patch.object(cross_entropy, "chunk_rows", lambda *_: rows)


def problem(n=11, vocab=13, dtype=torch.float64, seed=0):
    """x, weight, bias and targets, of which every fourth is ignored."""
    torch.manual_seed(seed)
    tensors = [torch.randn(shape).to(DEVICE, dtype).requires_grad_() for shape in ((n, 8), (vocab, 8), vocab)]
    targets = torch.randint(vocab, (n,))
    targets[1::4] = -100
    return *tensors, targets.to(DEVICE)


def dense(x, weight, bias, targets):
    return F.cross_entropy(F.linear(x, weight, bias).double(), targets, reduction="sum")


def fused(x, weight, bias, targets):
    return linear_cross_entropy(x, weight, bias, targets, 0, None)


def share(group, sizes):
    rank = group.rank() if group else 0
    return slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))


def sharded_gradients(group, sizes, n):
    x, weight, bias, targets = problem(n, sum(sizes))
    ours = share(group, sizes)
    with chunks_of(4):
        loss = linear_cross_entropy(x, weight[ours], bias[ours], targets, ours.start, group)
    expected = dense(x, weight, bias, targets)
    assert_near(loss, expected, 1e-13)
    found, wanted = (torch.autograd.grad(0.3 * y, (x, weight, bias)) for y in (loss, expected))
    for part, whole in zip(found, wanted, strict=True):
        assert_near(move(part, SUM, group), whole, 1e-13)
    return loss.item()


@pytest.mark.parametrize("n", [0, 1, 8, 11])
@pytest.mark.parametrize("sizes", [(13,), (7, 6), (0, 9, 4), (1, 1, 1, 0)])
def test_loss_and_gradients_match_the_dense_head(ranks, sizes, n):
    assert len(set(ranks.run(len(sizes), sharded_gradients, sizes, n))) == 1


def zero_logits(group):
    ours = share(group, (3, 2))
    x, weight = torch.ones(1, 4, device=DEVICE), torch.zeros(5, 4, device=DEVICE)
    return linear_cross_entropy(
        x, weight[ours], None, torch.tensor([4], device=DEVICE), ours.start, group
    ).item()


def test_padding_takes_no_probability(ranks):
    assert ranks.run(2, zero_logits) == pytest.approx([math.log(5)] * 2)


def as_on_cuda(group, sizes):
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        assert len(cross_entropy._padded(torch.zeros(50257, 1), None)[0]) == 50304
        sharded_gradients(group, sizes, 11)


def test_the_alignment_for_cuda_changes_nothing(ranks):
    ranks.run(3, as_on_cuda, (5, 64, 0))  # the first rank's padding covers ids of the second


def derivatives(loss, inputs, directions, order, group=None):
    """Gradients of the loss after `order - 1` directional derivatives. x is ordinary, the rest sharded."""
    for _ in range(order - 1):
        grads = torch.autograd.grad(loss, inputs, create_graph=True)
        for_x, *for_shards = ((g * d).sum() for g, d in zip(grads, directions, strict=True))
        loss = for_x + move(sum(for_shards), SUM, group)
    return torch.autograd.grad(loss, inputs)


def higher_derivatives(group, sizes, order, captured):
    ours = share(group, sizes)
    directions = problem(seed=1)[:3]

    def local(x, weight, bias, *rest):
        return [x.detach(), weight[ours].detach(), bias[ours].detach(), *rest]

    def product(x, weight, bias, targets):
        inputs = [t.detach().requires_grad_() for t in (x, weight, bias)]
        loss = linear_cross_entropy(move(inputs[0], SHARE, group), *inputs[1:], targets, ours.start, group)
        return derivatives(loss**2, inputs, local(*directions), order, group)

    if captured:
        product = make_fx(product)(*local(*problem(seed=2)))
    whole = problem()
    expected = derivatives(dense(*whole) ** 2, whole[:3], directions, order)
    for found, wanted in zip(product(*local(*whole)), local(*expected), strict=True):
        assert_near(found, wanted, 1e-11)


@pytest.mark.parametrize(("order", "captured"), [(2, False), (3, False), (2, True)])
@pytest.mark.parametrize("sizes", [(13,), (9, 0, 4)])
def test_higher_derivatives_match_the_dense_head(ranks, sizes, order, captured):
    ranks.run(len(sizes), higher_derivatives, sizes, order, captured)


def test_gradgradcheck():
    *inputs, targets = problem(3, 4)
    assert torch.autograd.gradcheck(lambda *a: fused(*a, targets), inputs)
    assert torch.autograd.gradgradcheck(lambda *a: fused(*a, targets), inputs)


def order_of_work(group):
    x, weight, _, targets = problem(12)
    events, statistics, c10d = [], softmax.statistics, cross_entropy._c10d

    def logged(name, function):
        return lambda *arguments: events.append(name) or function(*arguments)

    collectives = mock.Mock(
        all_reduce=logged("start", c10d.all_reduce),
        wait_tensor=logged("wait", c10d.wait_tensor),
    )
    with (
        chunks_of(4),
        mock.patch.object(cross_entropy, "_c10d", collectives),
        mock.patch.object(softmax, "statistics", logged("logits", statistics)),
    ):
        linear_cross_entropy(x, weight, None, targets, 13 * group.rank(), group).backward()
    return " ".join(events)


def test_each_chunk_has_one_collective_behind_other_work(ranks):
    assert set(ranks.run(2, order_of_work)) == {"logits start logits start wait logits start wait wait"}


@pytest.mark.parametrize(("trained", "matmuls"), [("", 1), ("x", 2), ("w", 2), ("b", 1), ("xwb", 3)])
def test_only_the_needed_gradients_are_computed(trained, matmuls):
    *inputs, targets = problem()
    for tensor, name in zip(inputs, "xwb", strict=True):
        tensor.requires_grad_(name in trained)
    with torch.profiler.profile() as profile:
        loss = fused(*inputs, targets)
    assert sum(e.name in ("aten::mm", "aten::addmm", "aten::addmm_") for e in profile.events()) == matmuls
    if wanted := [t for t in inputs if t.requires_grad]:
        found, expected = (torch.autograd.grad(y, wanted) for y in (loss, dense(*inputs, targets)))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_computed_or_saved(monkeypatch, mode):
    inputs, saved = problem(), []
    monkeypatch.delattr(softmax, "gradient_")
    with mode(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        assert_near(fused(*inputs), dense(*inputs), 1e-13)
    assert not saved


def test_logits_exist_for_one_chunk_at_a_time():
    inputs = problem(512, 1000, torch.float32)
    with chunks_of(16), torch.profiler.profile(profile_memory=True) as profile:
        fused(*inputs).backward()
    largest = max(max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profile.events())
    assert 16 * 1000 * 4 <= largest < 512 * 1000 * 4 / 8


def test_a_retained_graph_gives_the_same_gradients_again():
    inputs = problem()
    loss, expected = 3 * fused(*inputs), torch.autograd.grad(3 * dense(*inputs), inputs[:3])
    found = [torch.autograd.grad(loss, inputs[:3], retain_graph=retain) for retain in (True, True, False)]
    torch.testing.assert_close(found, [expected] * 3)


def test_changing_a_saved_tensor_raises():
    x, weight, bias, targets = problem()
    loss = fused(x, weight, bias, targets)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bf16_weight_gradients_add_up_in_fp32():
    x, weight, bias, targets = problem(1, dtype=torch.bfloat16)
    once = torch.autograd.grad(fused(x, weight, bias, targets), (weight, bias))
    with chunks_of(1):  # a bf16 sum of equal terms stops growing at about 256 of them
        loss = fused(x.expand(512, -1), weight, bias, targets.expand(512))
    assert loss.dtype == torch.float32
    for found, single in zip(torch.autograd.grad(loss, (weight, bias)), once, strict=True):
        assert_near(found, 512 * single, 1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_multiplies_in_its_type(dtype):
    *inputs, targets = problem(dtype=torch.float32)
    with torch.autocast(DEVICE.type, dtype):
        loss, expected, untouched = fused(*inputs, targets), dense(*inputs, targets), fused(*problem())
    assert torch.equal(loss, fused(*(t.to(dtype) for t in inputs), targets))
    assert (loss.dtype, untouched.dtype) == (torch.float32, torch.float64)
    for found, wanted in zip(*(torch.autograd.grad(y, inputs) for y in (loss, expected)), strict=True):
        assert_near(found, wanted, 1e-2)


def test_strided_input_huge_logits_and_banned_tokens(monkeypatch):
    monkeypatch.setattr("stretto.ops.cpu.softmax._BLOCK", 30)
    x, weight, bias, targets = problem()
    bias = bias.index_fill(0, torch.tensor([0], device=DEVICE), -math.inf)
    inputs = (1e3 * x).T.contiguous().T, weight.T.contiguous().T, bias, targets.clamp(min=1).repeat(2)[::2]
    losses = fused(*inputs), dense(*inputs)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs[:3]) for y in losses))


def test_no_targets_give_zero_loss_and_gradients():
    *inputs, targets = problem()
    loss = fused(*inputs, torch.full_like(targets, -100))
    assert not any(t.any() for t in (loss, *torch.autograd.grad(loss, inputs)))


def test_bad_input_is_never_a_plausible_loss():
    x, weight, bias, targets = problem()
    assert fused(x, weight, bias, torch.full_like(targets, 13)) == math.inf
    assert fused(x * math.nan, weight, bias, targets).isnan()
    with pytest.raises(StrettoError, match=r"targets \[10\]"):
        fused(x, weight, bias, targets[1:])


def test_opcheck():
    x, weight, bias, targets = problem(dtype=torch.float32)
    ops = torch.ops.stretto
    torch.library.opcheck(ops.linear_cross_entropy, (x, weight, bias, targets, 0, None, [True] * 3))
    torch.library.opcheck(ops.linear_cross_entropy, (x, weight, None, targets, 0, None, [False] * 3))
    logits, columns = (x @ weight.T).detach().bfloat16(), targets.clamp(min=-1)
    torch.library.opcheck(ops.softmax_statistics, (logits, columns))
    torch.library.opcheck(ops.softmax_gradient_, (logits, columns, logits.float().logsumexp(1)))
