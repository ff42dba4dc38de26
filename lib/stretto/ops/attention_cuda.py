"""Attention on a GPU: cuDNN for equal whole rows, else variable-length flash attention, else FlexAttention.

torch's public attention functions have no dropout on packed documents and no backward of their own to call,
so this calls their kernels, once their selectors agree. Nothing here reads device memory on the host, so
a CUDA graph can capture it.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from stretto.ops import attention_flex, attention_tiles
from stretto.ops.dispatch import why_no_triton
from stretto.runtime.toolchain import missing_tool

aten = torch.ops.aten
_HALF = (torch.bfloat16, torch.float16)


def kernel_for(
    dtype: torch.dtype,
    head_size: int,
    capability: tuple[int, int],
    dropout: bool = False,
    soft_cap: bool = False,
    *,
    flash: bool = True,
    tool: str | None = None,
) -> str | None:
    """Which of "flash" and "flex" trains such heads on a GPU of that compute capability, if either does.

    `flash` is whether torch has that kernel for the card, and `tool` what the machine lacks to build others.
    """
    if flash and not soft_cap and has_fused_kernel(dtype, head_size, capability, dropout):
        return "flash"
    suits_flex = dtype in _HALF and head_size in attention_flex.HEAD_SIZES and not dropout
    return "flex" if suits_flex and not why_no_triton(capability, tool) else None


def has_fused_kernel(
    dtype: torch.dtype, head_size: int, capability: tuple[int, int], dropout: bool = False
) -> bool:
    """Whether a GPU of that compute capability has flash attention for such heads, forward and backward."""
    is_half = dtype in _HALF
    # With less shared memory than an A100's, flash's backward has no kernel for some wide heads.
    is_small = (8, 6) <= capability <= (8, 9) or capability >= (12, 0)
    no_backward = is_small and head_size > 192 and (dropout or head_size <= 224)
    return is_half and head_size % 8 == 0 and head_size <= 256 and capability >= (8, 0) and not no_backward


@functools.cache
def flash_can_train(device: torch.device, dtype: torch.dtype, head_size: int, dropout: bool) -> bool:
    """torch's own verdict on this card and build. The kernels themselves do not check all that it does.

    It is asked as for training and whatever `sdpa_kernel` says, so that forward and backward always agree.
    """
    with (
        torch.cuda.device(device),
        torch.inference_mode(False),
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.FLASH_ATTENTION),
    ):
        x = torch.empty(1, 1, 2, head_size, dtype=dtype, device=device, requires_grad=True)
        return cuda.can_use_flash_attention(cuda.SDPAParams(x, x, x, None, 0.5 * dropout, True, False))


def kernel_of(q: Tensor, dropout: float = 0.0, soft_cap: float | None = None) -> str | None:
    """The fused GPU kernel for `q [tokens, heads, size]`, if there is one."""
    if not (q.is_cuda and q.numel()):
        return None
    size, drops, capability = q.shape[-1], dropout > 0, torch.cuda.get_device_capability(q.device)
    flash = flash_can_train(q.device, q.dtype, size, drops)
    return kernel_for(
        q.dtype, size, capability, drops, bool(soft_cap), flash=flash, tool=missing_tool("cuda")
    )


def _aligned(x: Tensor) -> Tensor:
    """The kernels load 16 bytes at a time, and do not check that the addresses allow it."""
    fits = x.stride(-1) == 1 and not any(n % 8 for n in (x.storage_offset(), *x.stride()[:-1]))
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _rows(x: Tensor, length: int) -> Tensor:
    return x.unflatten(0, (-1, length)).transpose(1, 2)


def _tokens(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1).contiguous()


def _prefers_cudnn(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, window: int, dropout: float) -> bool:
    length, _, equal = bounds.tolist()
    if not equal or dropout or 0 < window < length or q.shape[-1] > 128:
        return False
    q, k, v = (_rows(x, length) for x in (q, k, v))
    if not cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, True, True)):
        return False
    # Where both kernels can run, only this says which torch would take. It avoids cuDNN's faulty releases.
    choice = torch._fused_sdp_choice(q, k, v, is_causal=True, enable_gqa=True)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def _flash_sizes(offsets: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor, int, int]:
    # A bound of 1 selects a kernel for decoding, which takes each document, even an empty one, for one query.
    longest_q, longest_k, _ = bounds.tolist()
    return offsets[0], offsets[1], max(longest_q, 2), max(longest_k, 2)


def _flash_window(window: int) -> dict[str, Any]:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    bounds: Tensor,
    window: int,
    dropout: float,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if not (kernel := kernel_of(q, dropout, soft_cap)):
        return attention_tiles.forward(q, k, v, offsets, bounds, window, dropout, scale, soft_cap)
    if kernel == "flex":  # its backward reads no log-sum-exp
        out = attention_flex.forward(q, k, v, offsets, window, scale, soft_cap)
        return out, *attention_tiles.new_results(q)[1:]
    q, k, v = map(_aligned, (q, k, v))
    length = bounds.tolist()[0]
    with torch.cuda.device(q.device):
        if _prefers_cudnn(q, k, v, bounds, window, dropout):
            rows = (_rows(x, length) for x in (q, k, v))
            out, lse, *_ = aten._scaled_dot_product_cudnn_attention(*rows, None, True, 0.0, True, scale=scale)
            lse = lse.transpose(0, 1).reshape(q.shape[1], -1).contiguous()
            return _tokens(out), lse, q.new_empty(2, dtype=torch.int64)
        # Flash attention aligns a causal mask bottom-right, as a slice that continues a document needs.
        out, lse, state, *_ = aten._flash_attention_forward(
            q,
            k,
            v,
            *_flash_sizes(offsets, bounds),
            dropout,
            True,
            False,
            scale=scale,
            **_flash_window(window),
        )
    return out.contiguous(), lse, state.view(torch.int64)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    state: Tensor,
    offsets: Tensor,
    bounds: Tensor,
    window: int,
    dropout: float,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if not (kernel := kernel_of(q, dropout, soft_cap)):
        return attention_tiles.backward(
            grad, q, k, v, out, lse, state, offsets, bounds, window, dropout, scale, soft_cap
        )
    if kernel == "flex":
        return attention_flex.backward(grad, q, k, v, offsets, window, scale, soft_cap)
    q, k, v = map(_aligned, (q, k, v))
    length = bounds.tolist()[0]
    operands, unused = (_aligned(grad.contiguous()), q, k, v, out), state.new_empty(())
    with torch.cuda.device(q.device):
        if _prefers_cudnn(q, k, v, bounds, window, dropout):
            rows = (_rows(x, length) for x in operands)
            # cuDNN is given the strides of size-1 dimensions too, which `contiguous` would leave as they are.
            lse = _rows(lse.T, length).unsqueeze(-1).clone(memory_format=torch.contiguous_format)
            dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward(
                *rows, lse, unused, unused, None, None, None, length, length, 0.0, True, scale=scale
            )
            return _tokens(dq), _tokens(dk), _tokens(dv)
        sizes, random = _flash_sizes(offsets, bounds), (state.view(torch.uint64), unused)
        dq, dk, dv = aten._flash_attention_backward(
            *operands, lse, *sizes, dropout, True, *random, scale=scale, **_flash_window(window)
        )
    if len(k) > len(q):  # the kernel never writes the rows of keys that precede the first document
        unseen = (torch.arange(len(k), device=k.device) < offsets[1, 0])[:, None, None]
        dk, dv = dk.masked_fill_(unseen, 0), dv.masked_fill_(unseen, 0)
    return dq.contiguous(), dk.contiguous(), dv.contiguous()
