"""Holding the dispatcher to the kernels that a plan allows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from stretto.config.execution import KernelConfig
from stretto.ops import adamw, attention, int8, matmul, softmax
from stretto.planning.plan import Plan

TRITON_OPS = (adamw.step_op, softmax.statistics, softmax.gradient_, int8.encode, int8.decode, int8.decode_sum)


def kernels_of(plan: Plan) -> AbstractContextManager[None]:
    """Within, the ops of each path that is off run their plain references, on every thread.

    Keep a pass's forward and backward within one such block. A CUDA graph keeps the kernels of its capture.
    """
    paths = plan.fused_attention, plan.triton, plan.matmul_accumulation
    return _only(plan.hardware.device, *map(bool, paths))


def kernels_for_inference(device: torch.device, config: KernelConfig) -> AbstractContextManager[None]:
    """The same for a job without a plan. The ops themselves avoid what the machine cannot run."""
    return _only(device.type, config.fused_attention, config.triton, True)


@contextmanager
def _only(device: str, fused_attention: bool, triton: bool, accumulation: bool) -> Iterator[None]:
    plain = [] if fused_attention else [attention.attention_op, attention.backward_op]
    if device == "cuda" and not triton:
        plain += TRITON_OPS
    if device == "cuda" and not accumulation:
        plain.append(matmul.add_wide_product_)
    with ExitStack() as stack:
        for op in plain:
            stack.enter_context(op.set_kernel_enabled(device, False))
        yield
