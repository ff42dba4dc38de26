"""The gated delta rule within packed documents, as one op. For each token and value head,

    S <- exp(log_decay) S, or 0 where the position is 0
    S <- S + beta k (v - k S)^T
    out = q S

The compiler sees one opaque call, so new document boundaries change data and never code.

    state            [batch, heads, key size, value size]    in fp32, or fp64 if the inputs are
    positions        [batch, seq]                            each token's place in its document
    q, k             [batch, seq, key heads, key size]       k of length 1 at most
    v, out           [batch, seq, heads, value size]         neighbours share a key head
    log_decay, beta  [batch, seq, heads]                     in the state's type
"""

from typing import Any

import torch
from torch import Tensor

from stretto.ops import delta_rule_chunks as chunks
from stretto.ops import delta_rule_cuda as cuda
from stretto.ops.derivatives import differentiate


def _new_saved(v: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """What the GPU's kernels keep for backward: the decays summed within chunks, and the chunks' inverses."""
    shape = log_decay.shape if v.is_cuda and v.element_size() == 2 else (0,)
    return log_decay.new_zeros(shape), v.new_zeros(*shape, cuda.CHUNK)


@torch.library.custom_op("stretto::delta_rule", mutates_args=())
def rule_op(
    state: Tensor, positions: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _plain(state, positions, q, k, v, log_decay, beta)


@torch.library.custom_op("stretto::delta_rule_backward", mutates_args=())
def backward_op(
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return chunks.backward(grad, grad_state, state, positions, q, k, v, log_decay, beta)


def _plain(*inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return *chunks.forward(*inputs), *_new_saved(*inputs[4:6])


@rule_op.register_kernel("cuda")
def _(*inputs: Tensor) -> tuple[Tensor, ...]:
    return cuda.forward(*inputs) if cuda.is_fused(*inputs[3:5]) else _plain(*inputs)


@backward_op.register_kernel("cuda")
def _(*operands: Tensor) -> tuple[Tensor, ...]:
    return cuda.backward(*operands) if cuda.is_fused(*operands[5:7]) else chunks.backward(*operands[:-2])


@rule_op.register_fake
def _(
    state: Tensor, positions: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, ...]:
    return v.new_empty(v.shape), state.new_empty(state.shape), *_new_saved(v, log_decay)


@backward_op.register_fake
def _(
    grad: Tensor, grad_state: Tensor, state: Tensor, positions: Tensor, *rest: Tensor
) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (state, *rest[:-2]))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[2:])
    ctx.save_for_backward(*inputs, *output[2:])


def _backward(ctx: Any, grad: Tensor, grad_state: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if torch.is_grad_enabled() and grad.numel():
        return tuple(differentiate(chunks.forward, saved[:-2], (grad, grad_state), ctx.needs_input_grad))
    grad_state, *others = backward_op(grad, grad_state, *saved)
    return grad_state, None, *others


rule_op.register_autograd(_backward, setup_context=_save)


def delta_rule(
    state: Tensor, positions: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns `out` in the type of `v`, and the state after the last token."""
    if v.shape[1] == 1 and v.numel() and not torch.is_grad_enabled():
        return _one_token(state, *(x[:, 0] for x in (positions, q, k, v, log_decay, beta)))
    return rule_op(state, positions, q, k, v, log_decay, beta)[:2]


def _one_token(
    state: Tensor, positions: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """For decoding, where the time goes into passes over the state."""
    q_and_k = torch.stack([q, k], -2).to(state.dtype).repeat_interleave(v.shape[1] // k.shape[1], 1)
    (q, k), kept = q_and_k.split(1, -2), (log_decay.exp() * (positions > 0)[:, None])[..., None, None]
    with torch.autocast(v.device.type, enabled=False):
        by_q, by_k = (q_and_k @ state * kept).split(1, -2)
    update = beta[..., None, None] * (v[..., None, :] - by_k)
    out = by_q.addcmul(update, (q * k).sum(-1, keepdim=True))
    return out.transpose(1, 2).to(v.dtype), (state * kept).addcmul_(k.mT, update)
