import subprocess
import sys
from unittest import mock

import pytest
import torch

from stretto.ops import adamw, int8, softmax

CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)

# Registrations last as long as the process, so the made-up back end gets one of its own.
OTHER_BACK_END = """
import sys, torch
from stretto.ops import adamw, cross_entropy, fp8, int8
assert "triton" not in sys.modules

@torch.library.register_kernel("stretto::int8_encode", "xpu")
def encode(x):
    return int8.new_packet(x).fill_(7)

x, xpu = torch.zeros(64), torch._C.DispatchKeySet(torch._C.DispatchKey.XPU)
print(torch.ops.stretto.int8_encode.default.redispatch(xpu, x)[0].item(), int8.encode(x)[0].item())
"""


def test_another_back_end_registers_its_own_kernel():
    assert subprocess.check_output([sys.executable, "-c", OTHER_BACK_END], text=True).split() == ["7", "0"]


X = torch.zeros(1)


@pytest.mark.parametrize(
    ("op", "kernel", "arguments"),
    [
        (softmax.statistics, "softmax.statistics", (X, X)),
        (softmax.gradient_, "softmax.gradient_", (X, X, X)),
        (int8.encode, "int8.encode", (X,)),
        (int8.decode, "int8.decode", (X, 1, torch.float32)),
        (int8.decode_sum, "int8.decode_sum", (X, 1)),
        (adamw.step_op, "adamw.step_", (X, X, X, X, None, X, 0.1, 0.2, 0.3, 0.4, 0.5, 1)),
    ],
)
def test_cuda_calls_reach_triton_on_the_device_of_their_input(op, kernel, arguments):
    result = None if kernel.endswith("_") else torch.ones(1)
    with (
        mock.patch(f"stretto.ops.triton.{kernel}", autospec=True, return_value=result) as launch,
        mock.patch("torch.cuda.device_of") as device_of,
        mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)),
        mock.patch("stretto.ops.dispatch.missing_tool", return_value=None),
    ):
        op._opoverload.redispatch(CUDA, *arguments)
    launch.assert_called_once_with(*arguments)
    device_of.assert_called_once_with(X)
