"""Gated DeltaNet's kernels at this rank's heads, against loops over the tokens.

Each starts from the state that an earlier slice left, and its final state has a gradient from a later one.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.checking.attention import ragged
from stretto.checking.bench import Bench
from stretto.checking.tolerance import Difference, compare_functions
from stretto.models.layer_spec import DeltaNetSpec
from stretto.nn.linear import deal_heads
from stretto.ops.convolution import causal_convolution
from stretto.ops.delta_rule import delta_rule
from stretto.ops.softmax import wide

TOKENS = 203  # a few chunks and a ragged end. The reference keeps a state for each token.


def _cases(bench: Bench) -> Iterator[tuple[DeltaNetSpec, int, int, Tensor]]:
    """Each kind of layer, its local value and key heads, and positions `[1, tokens]` in a later slice."""
    tokens = min(bench.length, TOKENS)
    for spec in bench.job.mixers(DeltaNetSpec):
        value_heads, key_heads = map(len, deal_heads(spec.value_heads, spec.key_heads, bench.mesh.tp)[0])
        packed = ragged(2, tokens).positions()[tokens // 2 :][:tokens]
        for positions in (torch.arange(1, tokens + 1), packed):
            yield spec, value_heads, key_heads, positions[None].to(bench.device)


def rule(bench: Bench) -> Iterator[Difference]:
    for spec, heads, key_heads, positions in _cases(bench):
        tokens = positions.shape[1]
        q, k = F.normalize(bench.random(2, 1, tokens, key_heads, spec.key_size), dim=-1)
        # From heads that remember the whole slice to heads that forget within a few tokens.
        rates = torch.logspace(-2.5, 0, heads, device=bench.device, dtype=bench.dtype)
        inputs = {
            "state": bench.random(1, heads, spec.key_size, spec.value_size, std=0.3),
            "q": q,
            "k": k,
            "v": bench.random(1, tokens, heads, spec.value_size),
            "log_decay": -rates * F.softplus(bench.random(1, tokens, heads)),
            "beta": bench.random(1, tokens, heads).sigmoid(),
        }
        grad = bench.random(heads * (tokens + spec.key_size), spec.value_size)
        yield from compare_functions(
            partial(_fast_rule, positions), partial(_plain_rule, positions), inputs, grad
        )


def _stacked(*results: Tensor) -> Tensor:
    return torch.cat([x.flatten(0, -2).to(results[0].dtype) for x in results])


def _fast_rule(positions: Tensor, state: Tensor, q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> Tensor:
    state, log_decay, beta = (x.to(wide(x.dtype)) for x in (state, *gates))  # as in the layer
    return _stacked(*delta_rule(state, positions, q, k, v, log_decay, beta))


def _plain_rule(
    positions: Tensor, state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    kept = log_decay.to(wide(v.dtype)).exp() * (positions > 0)[..., None]
    outputs = []
    for query, key, value, share, rate in zip(
        *(x[0, :, :, None] for x in (q, k, v, kept[..., None], beta[..., None])), strict=True
    ):
        state = (state * share).to(v.dtype)
        state = state + key.mT @ (rate * (value - key @ state))
        outputs.append(query @ state)
    return _stacked(torch.stack(outputs), state)


def convolution(bench: Bench) -> Iterator[Difference]:
    for spec, heads, key_heads, positions in _cases(bench):
        tokens, channels = positions.shape[1], 2 * key_heads * spec.key_size + heads * spec.value_size
        inputs = {
            "x": bench.random(1, tokens, channels + 2 * heads)[..., :channels],  # a view, as in the layer
            "weight": bench.random(channels, spec.conv_size, std=0.5),
            "tail": bench.random(1, spec.conv_size - 1, channels),
        }
        fast, plain = (partial(each, positions) for each in (_fast_convolution, _plain_convolution))
        yield from compare_functions(fast, plain, inputs, bench.random(tokens + spec.conv_size - 1, channels))


def _fast_convolution(positions: Tensor, x: Tensor, weight: Tensor, tail: Tensor) -> Tensor:
    return _stacked(*causal_convolution(tail, positions, x, weight))


def _plain_convolution(positions: Tensor, x: Tensor, weight: Tensor, tail: Tensor) -> Tensor:
    size, joined = weight.shape[1], torch.cat([tail, x], 1)
    is_own_document = torch.arange(size - 1, -1, -1, device=x.device) <= positions[..., None, None]
    y = (joined.unfold(1, size, 1) * is_own_document * weight).sum(-1)
    return _stacked(F.silu(y), joined[:, x.shape[1] :])
