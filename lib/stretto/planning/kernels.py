"""Holding the dispatcher to the kernels that a plan allows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.library import CustomOpDef

from stretto.ops import adamw, attention, int8, matmul, softmax
from stretto.planning.plan import FastPath, Plan

TRITON_OPS = (adamw.step_op, softmax.statistics, softmax.gradient_, int8.encode, int8.decode, int8.decode_sum)


@contextmanager
def kernels_of(plan: Plan) -> Iterator[None]:
    """Within, the ops of each path that is off run their plain references, on every thread.

    Keep a pass's forward and backward within one such block. A CUDA graph keeps the kernels of its capture.
    """
    device = plan.hardware.device
    paths: list[tuple[FastPath, tuple[CustomOpDef, ...]]]
    paths = [(plan.fused_attention, (attention.attention_op, attention.backward_op))]
    if device == "cuda":
        paths += [(plan.triton, TRITON_OPS), (plan.matmul_accumulation, (matmul.add_wide_product_,))]
    with ExitStack() as stack:
        for op in (op for path, ops in paths if not path for op in ops):
            stack.enter_context(op.set_kernel_enabled(device, False))
        yield
