"""Each Triton kernel against its reference: on the card if there is one, else in Triton's interpreter."""

import math
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from stretto.ops import adamw, convolution, int8, softmax
from tests.ops.test_delta_rule import convolution_arguments
from tests.ranks import DEVICE, assert_near

KERNELS = [
    "softmax.statistics",
    "softmax.gradient_",
    "int8.encode",
    "int8.decode",
    "int8.decode_sum",
    "adamw.step_",
    "convolution.forward",
    "convolution.backward",
]
TOLERANCE = {torch.float32: 1e-6, torch.bfloat16: 2e-3, torch.float16: 3e-4, torch.float64: 1e-13}


def kernel(name):
    module, function = name.split(".")
    return getattr(import_module(f"stretto.ops.triton.{module}"), function)


def start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    np.seterr(all="ignore")
    interpreter = import_module("triton.runtime.interpreter")
    convert = interpreter._convert_float

    def round_like_a_card(data, source, target, mode):  # the interpreter truncates to bf16
        if not target.is_bf16():
            return convert(data, source, target, mode)
        return torch.tensor(data).bfloat16().view(torch.uint16).numpy()

    interpreter._convert_float = round_like_a_card


def interpret(message):
    name, arguments = pickle.loads(message)
    return pickle.dumps((kernel(name)(*arguments), arguments))


def on_card(name, *arguments):
    def to(device):
        return lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device).copy_(t)

    arguments = tree_map_only(torch.Tensor, to(DEVICE), arguments)
    return tree_map_only(torch.Tensor, to("cpu"), (kernel(name)(*arguments), arguments))


@pytest.fixture(scope="module")
def run():
    """Calls a kernel on copies of CPU tensors, and returns its result and those copies."""
    if DEVICE.type == "cuda":
        yield on_card
        return
    # The interpreter has to be chosen before Triton is imported, so it gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreter) as pool:
        yield lambda name, *args: pickle.loads(pool.submit(interpret, pickle.dumps((name, args))).result())


def values(*shape, dtype=torch.float32, stride=1):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(*shape, stride, generator=generator).to(dtype)[..., 0]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("vocab", "stride", "cap"), [(1, 1, None), (9001, 1, None), (70, 2, None), (70, 1, 4.0)]
)
def test_softmax(run, dtype, vocab, stride, cap):
    logits, columns = (
        values(4, vocab, dtype=dtype, stride=stride).mul_(5),
        torch.tensor([0, vocab - 1, -1, -1]),
    )
    logits[1, : vocab // 2] = logits[2] = -math.inf
    logits[3, -1] = math.nan
    expected = softmax.statistics(logits, columns, cap)
    torch.testing.assert_close(run("softmax.statistics", logits, columns, cap)[0], expected, equal_nan=True)
    log_sums = expected[0].where(columns >= 0, math.inf) + 0.5
    found = run("softmax.gradient_", logits, columns, log_sums, cap)[1][0]
    softmax.gradient_(logits, columns, log_sums, cap)
    assert torch.equal(found.isnan(), logits.isnan())
    assert_near(found.nan_to_num(), logits.nan_to_num(), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("shape", "stride"), [((1,), 1), ((2, 8300), 1), ((2, 2, 512), 2), ((0, 64), 1)])
def test_int8(run, dtype, shape, stride):
    x, n = values(*shape, dtype=dtype, stride=stride), shape[-1]
    found, expected = run("int8.encode", x)[0], int8.encode(x)
    if dtype != torch.bfloat16:  # there the reference rounds the rotated values, and the kernel need not
        assert (found != expected).sum() <= 1e-3 * x.numel()
    errors = [(int8.decode(packet, n, torch.float32) - x).norm() for packet in (found, expected)]
    assert errors[0] <= 1.01 * errors[1]
    assert not found[..., int8.block_count(n) * 66 :].any()
    assert torch.equal(run("int8.decode", found, n, dtype)[0], int8.decode(found, n, dtype))
    if shape[0] == 2:
        packets = found.flatten(0, -2)
        assert_near(run("int8.decode_sum", packets, n)[0], int8.decode_sum(packets, n), 2e-7)


def test_int8_on_extreme_values(run):
    x = values(7, 64).tanh() * torch.tensor([0, 1e-34, 3e38, 1, 1, 1, 1])[:, None]
    x[3:, 9], x[6, 10] = torch.tensor([math.nan, math.inf, -math.inf, math.inf]), math.inf
    found = run("int8.decode", run("int8.encode", x)[0], 64, x.dtype)[0]
    for row in range(3):
        assert_near(found[row], x[row], 0.01)
    assert not found[3:].isfinite().any()


def adamw_arguments(dtype, stride=1, scale=0.3, n=2500):
    master, exp_avg, exp_avg_sq = values(3, n, stride=stride)
    grad = values(n, dtype=dtype, stride=stride)
    weight = None if dtype == torch.float32 else values(n, dtype=dtype, stride=stride)
    return (
        master,
        grad,
        exp_avg,
        exp_avg_sq.abs_(),
        weight,
        torch.tensor(scale),
        0.1,
        0.8,
        0.999,
        0.01,
        0.3,
        3,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("stride", "scale"), [(1, 0.3), (2, 0.3), (1, math.nan), (1, math.inf)])
def test_adamw(run, dtype, stride, scale):
    expected = adamw_arguments(dtype, stride, scale)
    found = run("adamw.step_", *expected)[1]
    adamw.step_op(*expected)
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "lengths", "size", "channels"),
    [(torch.float64, [1], 4, 5), (torch.float32, [2], 1, 3), (torch.bfloat16, [1, 1, 30, 2, 6], 4, 70)],
    ids=str,
)
def test_convolution(run, dtype, lengths, size, channels):
    arguments = convolution_arguments(lengths, dtype, size, channels)
    results = convolution.convolution_op(*arguments)
    found = *run("convolution.forward", *arguments)[0], *run("convolution.backward", *results, *arguments)[0]
    for ours, theirs in zip(found, (*results, *convolution.backward_op(*results, *arguments)), strict=True):
        assert_near(ours, theirs, 2 * TOLERANCE[dtype])


def launches(dtype, n):
    tail, positions, inputs, weight = convolution_arguments([2], dtype, channels=n)
    inputs = torch.cat([inputs, inputs[..., :8]], -1)[..., :n]
    x, columns = values(2, n, dtype=dtype), torch.zeros(2, dtype=torch.int64)
    cap = 30.0 if n > 1 else None
    return {
        "softmax.statistics": (x, columns, cap),
        "softmax.gradient_": (x, columns, values(2), cap),
        "int8.encode": (x,),
        "int8.decode": (int8.encode(x), n, dtype),
        "int8.decode_sum": (int8.encode(x), n),
        "adamw.step_": adamw_arguments(dtype, n=n),
        "convolution.forward": (tail, positions, inputs, weight),
        "convolution.backward": (inputs, tail, tail, positions, inputs, weight),
    }


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests have compiled them for the card")
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("dtype", "n"), [(torch.bfloat16, 8192), (torch.float32, 1)], ids=["bf16", "fp32"])
def test_kernels_compile_for_an_h100(monkeypatch, name, dtype, n):
    """A launch goes as far as `triton.compile`, with the types and alignments of its real arguments."""
    jit, compiled = import_module("triton.runtime.jit"), []
    card = mock.Mock()
    card.active.get_current_target.return_value = import_module("triton.backends.compiler").GPUTarget(
        "cuda", 90, 32
    )

    def compile_only(function, grid):
        return lambda *args, **kwargs: compiled.append(function.run(*args, grid=grid, warmup=True, **kwargs))

    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")  # or Triton warns that its default will change
    monkeypatch.setattr(jit, "driver", card)
    monkeypatch.setattr(jit.JITFunction, "__getitem__", compile_only)
    kernel(name)(*launches(dtype, n)[name])
    assert compiled and all(binary.asm["cubin"] for binary in compiled)
    if n > 1:  # a kernel that moves less than 16 bytes at a time cannot reach the memory's speed
        assert all(".global.v4" in binary.asm["ptx"] for binary in compiled)
