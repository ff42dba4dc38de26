"""The gated delta rule on a GPU, by flash-linear-attention. Shapes are those of `stretto.ops.delta_rule`.

Its variable-length mode reads the document offsets on the host, and its backward cannot be captured in a CUDA
graph. So it gets whole rows, and a document's first token gets a decay that leaves nothing of the state.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from stretto.ops.dispatch import why_no_triton
from stretto.runtime.toolchain import missing_tool

CHUNK = 64
# Its exponential is zero in fp32. No more than that, since the kernels subtract sums of a chunk's decays.
_FORGET = -110.0


def why_not_fused(
    dtype: torch.dtype, key_size: int, value_size: int, capability: tuple[int, int], tool: str | None
) -> str | None:
    """On a GPU of that compute capability, in a machine that lacks `tool`."""
    if dtype not in (torch.bfloat16, torch.float16):
        return "flash-linear-attention needs bf16 or fp16"  # it would round fp32 to tf32
    if key_size > 256 or key_size % 16 or value_size % 16:
        return "flash-linear-attention needs head sizes that are multiples of 16, and keys up to 256"
    return why_no_triton(capability, tool) or (None if _INSTALLED else "needs the package fla-core")


_INSTALLED = find_spec("fla") is not None


def is_fused(k: Tensor, v: Tensor) -> bool:
    machine = torch.cuda.get_device_capability(v.device), missing_tool("cuda")
    return v.numel() > 0 and not why_not_fused(v.dtype, k.shape[-1], v.shape[-1], *machine)


def forward(
    state: Tensor, positions: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd

    g = log_decay.masked_fill((positions == 0)[..., None], _FORGET)
    operands = _operands(q=q, k=k, v=v, g=g, beta=beta, initial_state=state)
    with torch.cuda.device_of(v):  # Triton launches on the current device
        summed, out, inverses, state, *_ = chunk_gated_delta_rule_fwd(**operands, output_final_state=True)
    return out, state, summed, inverses


def backward(
    grad: Tensor,
    grad_state: Tensor,
    state: Tensor,
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    summed: Tensor,
    inverses: Tensor,
) -> tuple[Tensor, ...]:
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd

    operands = _operands(q=q, k=k, v=v, g=summed, beta=beta, initial_state=state)
    with torch.cuda.device_of(v):
        dq, dk, dv, d_beta, dg, d_state, *_ = chunk_gated_delta_rule_bwd(
            **operands, A=inverses, do=grad.contiguous(), dht=grad_state.contiguous()
        )
    grads = d_state, dq, dk, dv, dg.masked_fill_((positions == 0)[..., None], 0), d_beta
    return tuple(found.to(x.dtype) for found, x in zip(grads, (state, q, k, v, log_decay, beta), strict=True))


def _operands(**tensors: Tensor) -> dict[str, Any]:
    return {name: x.contiguous() for name, x in tensors.items()} | {"scale": 1.0, "chunk_size": CHUNK}
