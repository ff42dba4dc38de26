"""What each kind of sublayer holds and moves on the first rank of a group, which gets the most.

A new kind needs a function here, and its arithmetic in `nn/costs.py`.
"""

from functools import singledispatch
from typing import NamedTuple

from stretto.models.config import GPTConfig
from stretto.models.layer_spec import AttentionSpec, DeltaNetSpec, FeedForwardSpec, LayerSpec
from stretto.nn.linear import deal_heads
from stretto.ops.delta_rule_cuda import CHUNK


class Attending(NamedTuple):
    """The first rank's query heads, and the widths of its queries and of the keys that they read."""

    heads: int
    queries: int
    keys: int
    head_size: int
    has_soft_cap: bool


class Sublayer(NamedTuple):
    """In values of the model's type, for each token unless it says otherwise."""

    # Kept for backward, beside its input.
    costly: float  # what matmuls and attention make, which cheap recomputation keeps too
    cheap: float  # the rest
    unfused: float  # what it keeps besides unless it is compiled
    # Read and written by elementwise kernels in a forward pass.
    streamed: float
    streamed_compiled: float

    matrix: float  # values in the largest of its weights
    has_shares: bool  # whether every rank gets some of it, and the first rank the most
    has_equal_shares: bool = True  # whether every rank has a share of every kind of parameter

    always_kept: float = 0.0  # even under full recomputation
    on_gpu: float = 0.0  # what only a GPU's kernels keep
    in_backward: float = 0.0  # what its backward kernel needs for a moment
    history: float = 0.0  # left for the later tokens of its row
    state: float = 0.0  # fp32 values left for the next slice, however long that is
    attending: Attending | None = None


class LayerEmbeddingSpec(NamedTuple):
    size: int
    vocab_size: int


class Heads(NamedTuple):
    """The first rank's."""

    queries: int
    keys: int
    has_shares: bool
    has_equal_shares: bool

    @classmethod
    def of(cls, queries: int, keys: int, tp: int) -> "Heads":
        has_shares = tp <= queries and (tp <= keys or tp % keys == 0)
        own_queries, own_keys = deal_heads(queries, keys, tp)[0]
        return cls(len(own_queries), len(own_keys), has_shares, keys % tp == 0)


def sublayers_of(shape: GPTConfig, layer: LayerSpec, tp: int) -> list[Sublayer]:
    """The mixer, the feed-forward network and, if the layer has one, its own embedding."""
    specs: list[object] = [layer.mixer, layer.feed_forward]
    if layer.embedding_size:
        specs.append(LayerEmbeddingSpec(layer.embedding_size, shape.vocab_size))
    return [_sublayer(spec, shape.hidden_size, tp) for spec in specs]


def all_sublayers(shape: GPTConfig, tp: int) -> list[Sublayer]:
    """Of each kind of layer."""
    return [each for layer in dict.fromkeys(shape.all_layers()) for each in sublayers_of(shape, layer, tp)]


@singledispatch
def _sublayer(spec: object, hidden: int, tp: int) -> Sublayer:
    raise TypeError(f"The planner knows no sublayer like {spec!r}.")


@_sublayer.register
def _attention(spec: AttentionSpec, hidden: int, tp: int) -> Sublayer:
    heads = Heads.of(spec.heads, spec.kv_heads, tp)
    q, k = heads.queries * spec.head_size, heads.keys * spec.head_size * (spec.kv_from is None)
    gate, normed = spec.gated * q, (spec.qk_norm != "none") * (q + k) + spec.value_norm * k
    projected, turned = q + gate + k * (1 if spec.keys_as_values else 2), bool(spec.rope) * (q + k)
    return Sublayer(
        costly=projected + q,
        cheap=normed + gate + spec.keys_as_values * k,
        unfused=gate,
        streamed=8 * turned + 4 * normed + 5 * gate,
        streamed_compiled=2 * turned + 3 * gate,
        matrix=projected * hidden,
        has_shares=heads.has_shares,
        has_equal_shares=heads.has_equal_shares,
        always_kept=projected * (spec.qk_norm == "whole" and tp > 1),  # an exchange follows the projection
        history=2 * k,
        attending=Attending(
            heads.queries, q, heads.keys * spec.head_size, spec.head_size, bool(spec.soft_cap)
        ),
    )


@_sublayer.register
def _delta_net(spec: DeltaNetSpec, hidden: int, tp: int) -> Sublayer:
    """Its elementwise kernels are timed with its recurrence."""
    heads = Heads.of(spec.value_heads, spec.key_heads, tp)
    k, v = heads.keys * spec.key_size, heads.queries * spec.value_size
    convolved, projected = 2 * k + v, 2 * (k + v + heads.queries)
    return Sublayer(
        costly=projected,
        cheap=convolved + 2 * k + 2 * v,
        on_gpu=CHUNK * heads.queries,  # the inverse of each chunk's triangle
        unfused=2 * v,
        streamed=0,
        streamed_compiled=0,
        matrix=projected * hidden,
        has_shares=heads.has_shares,
        has_equal_shares=heads.has_equal_shares,
        in_backward=2 * v * spec.key_size / CHUNK,  # each chunk's state, and its gradient
        state=v * spec.key_size + (spec.conv_size - 1) * convolved,
    )


@_sublayer.register
def _feed_forward(spec: FeedForwardSpec, hidden: int, tp: int) -> Sublayer:
    inner = spec.size / tp
    return Sublayer(
        costly=(1 + spec.gated) * inner,
        cheap=inner,
        unfused=spec.gated * inner,  # the gate's activation, as a tensor of its own
        streamed=(2 + 3 * spec.gated) * inner,
        streamed_compiled=(2 + spec.gated) * inner,
        matrix=(1 + spec.gated) * inner * hidden,
        has_shares=tp <= spec.size,
    )


@_sublayer.register
def _layer_embedding(spec: LayerEmbeddingSpec, hidden: int, tp: int) -> Sublayer:
    """Its table's gradient is dense only where gradients are not queued."""
    inner = spec.size / tp
    return Sublayer(
        costly=2 * inner,
        cheap=2 * inner,
        unfused=3 * inner,
        always_kept=inner * (2 if tp > 1 else 1),  # the table's rows, and what an exchange follows
        streamed=16 * inner,
        streamed_compiled=5 * inner,
        matrix=max(spec.vocab_size, hidden) * inner,
        has_shares=tp <= spec.size,
    )
