"""FlexAttention's masks, and its way through the compiler. On a GPU, test_attention.py runs its kernels."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

from stretto.errors import StrettoError
from stretto.ops import attention, attention_cuda, attention_flex
from stretto.ops.attention_flex import BLOCK, block_tables, visible_keys
from stretto.overlap import Packing
from stretto.overlap.slices import Room
from tests.nn.cases import CONFIGS, batch, build
from tests.ops.test_attention import dense, operands
from tests.ranks import DEVICE, assert_near


def listed(counts, indices):
    """Which blocks a table lists, `[rows, columns]`."""
    is_listed = torch.arange(indices.shape[-1], device=DEVICE) < counts[0, 0, :, None]
    return torch.zeros_like(is_listed).scatter(1, indices[0, 0].long(), is_listed)


@pytest.mark.parametrize("seed", range(30))
def test_the_tables_list_exactly_the_blocks_of_the_dense_mask(seed):
    draw = random.Random(seed)
    m = draw.choice([1, BLOCK, 4 * BLOCK, draw.randint(2, 900), draw.randint(500, 900)])
    start, window = draw.choice([0, draw.randrange(m)]), draw.choice([0, 0, 1, BLOCK, draw.randint(2, 500)])
    packing = Packing.of(1, m, sorted([0, m, *(draw.randrange(m) for _ in range(draw.randrange(4)))]))
    (slice,) = packing.cut([start, m], DEVICE, draw.choice([None, Room(9, m)]))
    behind = torch.arange(start, m, device=DEVICE)[:, None] - torch.arange(m, device=DEVICE)
    seen = (behind >= 0) & (behind <= slice.positions[:, None]) & (behind < (window or m))
    first, last = visible_keys(slice.offsets, m - start, m, window)
    keys = torch.arange(m, device=DEVICE)
    assert torch.equal((keys >= first[:, None]) & (keys <= last[:, None]), seen)

    padded = F.pad(seen, (0, -m % BLOCK, 0, -len(seen) % BLOCK))
    counts = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).sum((1, 3))
    full, tables = counts == BLOCK**2, block_tables(first, last, m)
    partial = (counts > 0) & ~full
    for index, expected in enumerate([partial, full, partial.T, full.T]):
        assert torch.equal(listed(*tables[2 * index : 2 * index + 2]), expected)
    assert all(table.is_contiguous() and table.dtype == torch.int32 for table in tables)


def test_the_mask_needs_nothing_from_the_host_and_one_number_for_each_pair_of_blocks():
    """Meta tensors have no values to read."""
    offsets, length = torch.empty(2, 9, dtype=torch.int32, device="meta"), 2**17
    tables = block_tables(*visible_keys(offsets, length, length, 512), length)
    assert sum(table.nbytes for table in tables) < 17 * 2**20


@pytest.fixture
def traced(monkeypatch):
    """The compiler's front end, with torch's reference in the place of the kernel. Returns the graphs."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(attention_flex._attend, backend=backend, fullgraph=True, dynamic=False)
    monkeypatch.setattr(attention_flex, "_compiled", lambda: compiled)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # it refuses to train on a CPU
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    return graphs


def test_it_trains_within_an_op_and_other_lengths_and_windows_share_its_code(traced):
    for documents, start, window in [([0, 5, 330], 100, 0), ([0, 170, 500], 200, 70)]:
        q, k, v, offsets, _ = operands(documents, start, torch.float32, 16)
        expected, grad = dense(q, k, v, documents, window, 0.4, 1.5), q.detach().cos()
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
            grads = attention_flex.backward(grad, q, k, v, offsets, window, 0.4, 1.5)
        for found, exact in zip(grads, torch.autograd.grad(expected, (q, k, v), grad.double()), strict=True):
            assert_near(found, exact, 1e-5)
    assert len(traced) == 1


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it puts the GPU's code in the place of the CPU's")
def test_a_model_reaches_it_from_within_a_recomputation_and_an_audit(traced, monkeypatch):
    """Both are dispatch modes, and the audit turns the compiler off. Neither makes it compile again."""
    config = replace(CONFIGS["llama"], head_size=16)
    config = config.with_layers([config.layer(0).with_attention(soft_cap=1.5)])
    model, _ = build(None, config, dtype=torch.float32, slices=2, recompute="cheap")

    def gradient():
        return torch.autograd.grad(model(*batch(config)), model.embedding.weight)[0]

    expected = gradient()
    monkeypatch.setattr(attention_cuda, "kernel_of", lambda *_: "flex")
    monkeypatch.setitem(attention.attention_op._backend_fns, "cpu", attention_cuda.forward)
    monkeypatch.setitem(attention.backward_op._backend_fns, "cpu", attention_cuda.backward)
    assert_near(gradient(), expected, 1e-4)
    model.decoder.blocks[0].attention.register_forward_hook(lambda *_: None)
    assert_near(gradient(), expected, 1e-4)
    assert len(traced) == 2  # without gradients, and with


def test_it_refuses_to_run_uncompiled():
    q, k, v, offsets, _ = operands([0, 9], 0, torch.float32, 16)
    with (
        mock.patch.object(attention_flex, "_compiled", lambda: attention_flex._attend),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        pytest.raises(StrettoError, match=r"train\.fused_attention=false"),
    ):
        attention_flex.forward(q, k, v, offsets, 0, None, None)
