"""Holding the dispatcher to the kernels that a plan allows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from stretto.config.execution import KernelConfig
from stretto.ops import adamw, attention, convolution, cross_entropy, delta_rule, int8, matmul, norm, softmax
from stretto.planning.plan import Plan

TRITON_OPS = (
    adamw.step_op,
    softmax.statistics,
    softmax.gradient_,
    convolution.convolution_op,
    convolution.backward_op,
    int8.encode,
    int8.decode,
    int8.decode_sum,
)


def kernels_of(plan: Plan) -> AbstractContextManager[None]:
    """Within, the ops of each path that is off run their plain references, on every thread.

    Keep a pass's forward and backward within one such block. A CUDA graph keeps the kernels of its capture.
    """
    return _only(plan.hardware.device, plan, bool(plan.matmul_accumulation))


def plain_kernels(plan: Plan) -> AbstractContextManager[None]:
    """Within `kernels_of(plan)`, also turn off the fused kernels that the plan has on."""
    # Those that are off already count as allowed, because torch warns if one is turned off twice.
    allowed = KernelConfig(
        fused_attention=not plan.fused_attention,
        fused_norm=False,
        fused_head=False,
        fused_delta_rule=not plan.fused_delta_rule,
        triton=not plan.triton,
    )
    return _only(plan.hardware.device, allowed, True)


def kernels_for_inference(device: torch.device, config: KernelConfig) -> AbstractContextManager[None]:
    """The same for a job without a plan. The ops themselves avoid what the machine cannot run."""
    return _only(device.type, config, True)


@contextmanager
def _only(device: str, allowed: Plan | KernelConfig, accumulation: bool) -> Iterator[None]:
    plain = [] if allowed.fused_attention else [attention.attention_op, attention.backward_op]
    if device == "cuda" and not allowed.triton:
        plain += TRITON_OPS
    if device == "cuda" and not allowed.fused_delta_rule:
        plain += [delta_rule.rule_op, delta_rule.backward_op]
    if device == "cuda" and not accumulation:
        plain.append(matmul.add_wide_product_)
    with ExitStack() as stack:
        for op in plain:
            stack.enter_context(op.set_kernel_enabled(device, False))
        if not allowed.fused_norm:
            stack.enter_context(norm.fusion.turned_off())
        if not allowed.fused_head:
            stack.enter_context(cross_entropy.fusion.turned_off())
        yield
