"""The gated delta rule in plain PyTorch, a chunk of tokens at a time.

This is the reference. It serves any device without a fused kernel, and higher derivatives. Shapes are those
of `stretto.ops.delta_rule`. A chunk that starts from the state S computes

    u = T (beta (v - e k S))        T = (1 + beta D k k^T below the diagonal)^-1
    o = e q S + (D q k^T) u
    S' = e_last S + (f k)^T u

where D[i, j] is the decay from token j to token i, e that from S to each token, and f the last row of D.
Each is zero across the start of a document. Only u and S' have to be computed in turn.
"""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# Values of v in a block of chunks that are prepared together. A CPU's should stay in its cache.
CPU_BLOCK, GPU_BLOCK = 2**17, 2**23


class _Block:
    """Some chunks, as `[chunks, batch * heads, chunk, ...]` in the type of the state."""

    def __init__(self, inputs: Sequence[Tensor], chunk: int, dtype: torch.dtype) -> None:
        positions, q, k, v, log_decay, beta = inputs
        self.batch, self.seq, self.heads = beta.shape
        self.chunk, self.dtype = chunk, dtype
        self.q, self.k, self.v = self.fold(q), self.fold(k), self.fold(v)
        self.beta, starts = self.fold(beta[..., None]), self.fold((positions == 0)[..., None, None])
        documents = starts.cumsum(-2)
        self.sees = (documents == documents.mT).to(dtype).tril()
        # Summed within documents, so that one does not even change how another rounds.
        total = self.sees @ self.fold(log_decay[..., None])
        # A CPU is very slow on subnormal numbers, and a decay of this size is far below rounding.
        least = math.log(torch.finfo(dtype).tiny) / 3
        self.pairwise = (total - total.mT).clamp(least, 0).exp() * self.sees
        self.since_start = total.clamp(min=least).exp() * (documents == 0)
        self.until_end = self.pairwise[..., -1, :, None]
        self.overall = self.since_start[..., -1:, :]
        self.kk = self.k @ self.k.mT
        self.reading_k, self.writing_k = self.k * self.since_start, self.k * self.until_end

    def fold(self, x: Tensor) -> Tensor:
        """From `[batch, seq, heads or a divisor, size]`. The padding neither decays a state nor writes."""
        if padding := -self.seq % self.chunk:
            x = F.pad(x, (0, 0, 0, 0, 0, padding))
        x = x.unflatten(1, (-1, self.chunk)).permute(1, 0, 3, 2, 4)
        x = x[:, :, :, None].expand(-1, -1, -1, self.heads // x.shape[2], -1, -1)
        return x.to(self.dtype, memory_format=torch.contiguous_format, copy=True).flatten(1, 3)

    def unfold(self, x: Tensor, heads: int | None = None) -> Tensor:
        """The reverse. Fewer `heads` get the sum of those that they served."""
        x = x.unflatten(1, (self.batch, heads or self.heads, -1))
        x = x.sum(3) if x.shape[3] > 1 else x[:, :, :, 0]
        return x.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self.seq]

    def inverse(self) -> Tensor:
        """T. The decay only scales its entries, so it is applied afterwards, which makes no subnormals."""
        one = torch.eye(self.chunk, dtype=self.dtype, device=self.k.device)
        plain = torch.linalg.solve_triangular(self.kk * self.beta, one, upper=False, unitriangular=True)
        return self.pairwise * plain

    def advance(self, state: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The state after the block, and S and u for each chunk."""
        states, updates = [], []
        chunks = self.v, self.reading_k, inverse * self.beta.mT, self.writing_k.mT, self.overall
        for v, reading_k, weights, writing_k, overall in zip(*chunks, strict=True):
            states.append(state)
            updates.append(torch.bmm(weights, torch.baddbmm(v, reading_k, state, alpha=-1)))
            state = (state * overall).baddbmm_(writing_k, updates[-1])
        return state, _stack(states), _stack(updates)

    def outputs(self, states: Tensor, updates: Tensor) -> Tensor:
        within = (self.q @ self.k.mT * self.pairwise) @ updates
        return self.unfold(within.addcmul_(self.q @ states, self.since_start))

    def gradients(
        self, grad: Tensor, grad_state: Tensor, inverse: Tensor, states: Tensor, updates: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Of the state before the block; and of q, k, v, the log decay and beta, still folded."""
        q, k, beta, grad = self.q, self.k, self.beta, self.fold(grad)
        qk, decayed_grad = q @ k.mT, grad * self.since_start
        grad_updates, read_by_q = (qk * self.pairwise).mT @ grad, q.mT @ decayed_grad
        solved, later_states = torch.empty_like(updates), torch.empty_like(states)
        reading_k = (self.reading_k * beta).mT
        for i in reversed(range(len(q))):
            later_states[i] = grad_state
            torch.bmm(inverse[i].mT, grad_updates[i].baddbmm_(self.writing_k[i], grad_state), out=solved[i])
            grad_state = read_by_q[i].addcmul_(grad_state, self.overall[i])
            grad_state.baddbmm_(reading_k[i], solved[i], alpha=-1)
        # Each term of a gradient for q or k, times that q or k, is also one of the decay's or beta's.
        grad_qk = (grad @ updates.mT).mul_(self.pairwise)
        grad_kk = (solved @ updates.mT).mul_(self.pairwise).tril_(-1).neg_()
        grad_q = decayed_grad @ states.mT
        by_reading = (solved @ states.mT).mul_(self.since_start)
        grad_k = (updates @ later_states.mT).mul_(self.until_end)
        read, written = _dot(by_reading, k), _dot(grad_k, k)
        grad_beta = _dot(solved, self.v) + _dot(grad_kk, self.kk) - read
        pairs = qk.mul_(grad_qk).addcmul_(grad_kk.mul_(beta), self.kk)
        grad_total = _dot(grad_q, q) - beta * read - written + pairs.sum(-1, True) - pairs.sum(-2, True).mT
        kept = (later_states.mul_(states)).sum((-2, -1), True) * self.overall
        grad_total[..., -1:, :] += written.sum(-2, True) + kept
        grad_q += grad_qk @ k
        grad_k.addcmul_(by_reading, beta, value=-1).add_(grad_qk.mT @ q).add_((grad_kk + grad_kk.mT) @ k)
        return grad_state, [grad_q, grad_k, solved.mul_(beta), self.sees.mT @ grad_total, grad_beta]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _stack(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]


def _blocks(
    inputs: Sequence[Tensor], dtype: torch.dtype, backwards: bool = False
) -> Iterator[tuple[slice, _Block]]:
    batch, seq, heads, size = (v := inputs[3]).shape
    if not heads:
        return
    chunk = min(seq, 32 if v.is_cpu and size < 128 else 64)
    tokens = chunk * max((CPU_BLOCK if v.is_cpu else GPU_BLOCK) // (batch * heads * chunk * size), 1)
    for start in range(0, seq, tokens)[:: -1 if backwards else 1]:
        span = slice(start, start + tokens)
        yield span, _Block([x[:, span] for x in inputs], chunk, dtype)


def forward(
    state: Tensor, positions: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    running, outputs = state.flatten(0, 1), []
    with torch.autocast(v.device.type, enabled=False):
        for _, block in _blocks((positions, q, k, v, log_decay, beta), state.dtype):
            running, *by_chunk = block.advance(running, block.inverse())
            outputs.append(block.outputs(*by_chunk).to(v.dtype))
    return torch.cat(outputs or [v], 1).contiguous(), _as_result(running, state)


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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Of the state, q, k, v, the log decay and beta."""
    inputs, running, recomputed = (positions, q, k, v, log_decay, beta), state.flatten(0, 1), []
    grad_q, grad_k, grad_v, grad_decay, grad_beta = (x.new_zeros(x.shape) for x in inputs[1:])
    wholes = grad_q, grad_k, grad_v, grad_decay[..., None], grad_beta[..., None]
    with torch.autocast(v.device.type, enabled=False):
        for _, block in _blocks(inputs, state.dtype):
            inverse = block.inverse()
            running, *by_chunk = block.advance(running, inverse)
            recomputed.append((inverse, *by_chunk))
        grad_state = grad_state.flatten(0, 1)
        for span, block in _blocks(inputs, state.dtype, backwards=True):
            grad_state, parts = block.gradients(grad[:, span], grad_state, *recomputed.pop())
            for whole, part in zip(wholes, parts, strict=True):
                whole[:, span] = block.unfold(part, whole.shape[2])
    grad_decay *= (positions > 0)[..., None]
    return _as_result(grad_state, state), grad_q, grad_k, grad_v, grad_decay, grad_beta


def _as_result(flat: Tensor, state: Tensor) -> Tensor:
    """In the shape of `state`, and with memory of its own."""
    return flat.unflatten(0, state.shape[:2]).clone(memory_format=torch.contiguous_format)
