import itertools
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

from stretto.ops import attention_cuda, attention_tiles
from stretto.ops.attention import attention, attention_op, dropout_op
from stretto.ops.continued_attention import continued_attention
from stretto.overlap import Packing
from stretto.overlap.slices import Room
from tests.ranks import DEVICE, assert_near


def operands(documents, start, dtype=torch.float64, size=8):
    """The last slice of one row. All three are strided views, as they are in a model."""
    slice = Packing.of(1, documents[-1], documents).cut(sorted({0, start, documents[-1]}), DEVICE)[-1]
    fused = torch.randn(documents[-1], 8, size, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)
    q, k, v = (x.requires_grad_() for x in (fused[start:, :4], fused[:, 4:6], fused[:, 6:]))
    return q, k, v, slice.offsets, slice.bounds


def dense(q, k, v, documents, window, scale=None, soft_cap=None):
    owner = torch.cat([torch.full((b - a,), a) for a, b in itertools.pairwise(documents)])
    behind = torch.arange(len(k))[:, None] - torch.arange(len(k))
    seen = (owner[:, None] == owner) & (behind >= 0) & (behind < (window or len(k)))
    q, k, v = q.double(), k.double().repeat_interleave(2, 1), v.double().repeat_interleave(2, 1)
    scores = torch.einsum("ihd,jhd->hij", q, k) * (scale or q.shape[-1] ** -0.5)
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    return torch.einsum(
        "hij,jhd->ihd", scores.masked_fill(~seen[-len(q) :].to(DEVICE), -torch.inf).softmax(-1), v
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("window", [0, 1, 70])
@pytest.mark.parametrize(
    ("documents", "start"),
    [
        ([0, 128, 256], 0),
        ([0, 5, 10, 11, 600], 0),
        ([0, 30, 590, 600], 100),
        ([0, 164, 264], 100),
        ([0, 9], 8),
    ],
)
def test_matches_dense_attention(documents, start, window, dtype, tolerance):
    q, k, v, *layout = operands(documents, start, dtype, 64)
    out, expected = attention(q, k, v, *layout, window), dense(q, k, v, documents, window)
    assert_near(out, expected, tolerance)
    wanted = torch.autograd.grad(expected.sin().sum(), (q, k, v))
    for create_graph in (False, True):
        grads = torch.autograd.grad(out.sin().sum(), (q, k, v), retain_graph=True, create_graph=create_graph)
        assert_near(*(torch.cat([x.flatten() for x in xs]) for xs in (grads, wanted)), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("documents", [[0, 300], [0, 7, 290, 300], [0, 200, 300]])
def test_a_slice_that_continues_a_row_keeps_no_joined_keys(documents, dtype, tolerance):
    q, k, v, *layout = operands(documents, 200, dtype, 64)
    out = continued_attention(q, k[200:], v[200:], (k[:200], v[:200]), *layout)
    assert all(len(x) < len(k) for x in out.grad_fn.saved_tensors)
    expected = dense(q, k, v, documents, 0)
    assert_near(out, expected, tolerance)
    found, wanted = (torch.autograd.grad(x.sin().sum(), (q, k, v)) for x in (out, expected))
    for grad, exact in zip(found, wanted, strict=True):
        assert_near(grad, exact, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize(("size", "scale", "soft_cap"), [(64, 0.2, None), (64, 0.2, 1.5), (512, 0.05, None)])
@pytest.mark.parametrize(
    ("documents", "start", "window"),
    [([0, 128, 256], 0, 0), ([0, 5, 6, 300], 0, 70), ([0, 7, 290, 300], 200, 0), ([0, 170, 400], 200, 70)],
)
def test_a_scale_and_a_soft_cap(documents, start, window, size, scale, soft_cap, dtype, tolerance):
    """On a GPU, the soft cap and the wide heads take FlexAttention."""
    q, k, v, *layout = operands(documents, start, dtype, size)
    options = *layout, window, 0.0, scale, soft_cap
    if start:
        out = continued_attention(q, k[start:], v[start:], (k[:start], v[:start]), *options)
    else:
        out = attention(q, k, v, *options)
    expected = dense(q, k, v, documents, window, scale, soft_cap)
    assert_near(out, expected, tolerance)
    wanted = torch.autograd.grad(expected.sin().sum(), (q, k, v))
    for create_graph in (False, True):
        grads = torch.autograd.grad(out.sin().sum(), (q, k, v), retain_graph=True, create_graph=create_graph)
        for grad, exact in zip(grads, wanted, strict=True):
            assert_near(grad, exact, tolerance)


def test_a_window_costs_only_its_own_keys():
    def scores(length):
        offsets = torch.tensor([[0, length]] * 2)
        parts = (tile.queries[1:] + tile.keys[1:] for tile in attention_tiles.tiles(offsets, 128))
        return sum((q.stop - q.start) * (k.stop - k.start) for q, k in parts)

    assert scores(8192) < 1.5 * 8192 * 128
    q, k, v, *layout = operands([0, 900], 800)
    with mock.patch("stretto.ops.attention.attention_op", wraps=attention_op) as op:
        continued_attention(q, k[800:], v[800:], (k[:800], v[:800]), *layout, 128)
    assert len(op.call_args.args[1]) == 127 + 100


def test_dropout_keeps_the_mean_and_drops_its_share():
    q, k, v, *layout = operands(list(range(2001)), 0)  # each token sees itself alone
    ratios = (attention(q, k, torch.ones_like(v), *layout, dropout=0.25)[..., 0] * 0.75).round(decimals=9)
    assert ratios.unique().tolist() == [0, 1]
    assert ratios.mean().item() == pytest.approx(0.75, abs=0.02)


def test_opcheck():
    results = torch.library.opcheck(attention_op, (*operands([0, 2, 9], 4, torch.float32), 3, 0.0))
    assert set(results.values()) == {"SUCCESS"}


def test_autocast_and_any_strides():
    q, k, v, *layout = operands([0, 9], 0, torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert attention(q, k, v.bfloat16(), *layout).dtype == torch.bfloat16
    assert_near(attention(q.mT.contiguous().mT, k, v, *layout), dense(q, k, v, [0, 9], 0), 1e-5)


def test_the_gpu_kernels_get_aligned_operands_and_no_bound_of_one():
    rows = torch.randn(4, 2, 33).bfloat16()
    whole, shifted = torch.randn(4, 6, 8).bfloat16()[:, 2:4], rows[..., 1:9]
    assert attention_cuda._aligned(whole) is whole
    assert attention_cuda._aligned(shifted).stride() == (16, 8, 1)
    slice = Packing.of(1, 9).cut([0, 8, 9], DEVICE, Room(63, 128))[-1]
    assert attention_cuda._flash_sizes(slice.offsets, slice.bounds)[2:] == (2, 9)


@pytest.mark.parametrize(("documents", "start", "cudnn"), [([0, 8, 16], 0, True), ([0, 3, 16], 5, False)])
def test_the_gpu_kernels_are_called_with_fitting_shapes(documents, start, cudnn):
    """torch's own shape functions stand in for the kernels."""
    q, k, v, offsets, bounds = (x.detach() for x in operands(documents, start, torch.bfloat16))
    q, k, v, offsets = (x.to("meta") for x in (q, k, v, offsets))
    with (
        mock.patch.object(attention_cuda, "kernel_of", lambda *_: "flash"),
        mock.patch.object(attention_cuda, "_prefers_cudnn", lambda *_: cudnn),
        mock.patch("torch.cuda.device"),
    ):
        results = attention_cuda.forward(q, k, v, offsets, bounds, 0, 0.0)
        grads = attention_cuda.backward(q, q, k, v, *results, offsets, bounds, 0, 0.0)
    promised = [*attention_op(q, k, v, offsets, bounds, 0, 0.0), q, k, v]
    assert [(x.shape, x.dtype, x.is_contiguous()) for x in (*results, *grads)] == [
        (x.shape, x.dtype, True) for x in promised
    ]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_compiled_recomputation_keeps_random_state_only_for_dropout(dropout):
    q, k, v, *layout = operands([0, 9], 0, torch.float32)
    codes = []

    def record(graph, inputs):
        codes.append(graph.code)
        return make_boxed_func(graph)

    def step(v):
        return checkpoint(attention, q, k, v, *layout, 0, dropout, use_reentrant=False)

    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    out = torch.compile(step, backend=backend, fullgraph=True)(v)
    (grad,) = torch.autograd.grad(out.sum(), v)
    assert ["rng_state" in code for code in codes] == [bool(dropout)] * 2
    assert_near((grad * v).sum(), out.sum(), 1e-4)  # it is linear in v, if backward drew the same mask


def test_both_ops_have_one_schema_and_one_kernel():
    schemas = [str(op._opoverload._schema).partition("(")[2] for op in (attention_op, dropout_op)]
    assert schemas[0] == schemas[1]
    q, k, v, *layout = operands([0, 9], 0)
    with torch.profiler.profile() as profile:
        attention(q, k, v, *layout, dropout=0.5)
    assert {"stretto::attention", "stretto::attention_with_dropout"} <= {e.name for e in profile.events()}


@pytest.mark.parametrize(
    ("dtype", "head_size", "capability", "fused"),
    [
        (torch.bfloat16, 128, (9, 0), True),
        (torch.float16, 256, (8, 0), True),
        (torch.float32, 128, (9, 0), False),
        (torch.bfloat16, 100, (9, 0), False),
        (torch.bfloat16, 264, (9, 0), False),
        (torch.float16, 64, (7, 5), False),
    ],
)
def test_which_heads_have_a_fused_kernel(dtype, head_size, capability, fused):
    assert attention_cuda.has_fused_kernel(dtype, head_size, capability) == fused
