"""From a layer's spec to its block."""

from typing import Any

from torch import nn

from stretto.comm import GroupLike
from stretto.models.config import GPTConfig
from stretto.models.layer_spec import AttentionSpec
from stretto.nn.blocks import DecoderBlock, DecoderBlockBase, DecoderBlockJ
from stretto.nn.norm import LayerNorm, RMSNorm
from stretto.nn.rotary import Rotary
from stretto.nn.sublayers import Attention, FeedForward


def build_norm(config: GPTConfig, **factory: Any) -> nn.Module:
    """A norm over the residual stream."""
    return (LayerNorm if config.norm == "layer" else RMSNorm)(config.hidden_size, config.norm_eps, **factory)


def build_block(
    config: GPTConfig, group: GroupLike = None, layer: int = 0, **factory: Any
) -> DecoderBlockBase:
    """The block of this layer of a model."""
    spec = config.layer(layer)
    # The sublayers that write to the residual stream start smaller, so that its variance stays put.
    out_std = config.init_std / (2 * config.layers) ** 0.5
    common = {"group": group, "std": config.init_std, "out_std": out_std, **factory}
    assert spec.attention
    mixer, feed = _attention(config, spec.attention, common), spec.feed_forward
    feed_forward = FeedForward(
        config.hidden_size, feed.size, feed.activation, gated=feed.gated, bias=feed.bias, **common
    )
    second_norm = None if config.block == "parallel_one_norm" else build_norm(config, **factory)
    kind = DecoderBlock if config.block == "sequential" else DecoderBlockJ
    return kind(mixer, feed_forward, build_norm(config, **factory), second_norm, config.dropout)


def _attention(config: GPTConfig, spec: AttentionSpec, common: dict[str, Any]) -> Attention:
    rope = spec.rope
    return Attention(
        config.hidden_size,
        spec.heads,
        spec.kv_heads,
        spec.head_size,
        rotary=Rotary(rope.size, rope.base, rope.interleaved, rope.scaling) if rope else None,
        window=spec.window,
        qk_norm_eps=config.norm_eps if spec.qk_norm != "none" else None,
        qkv_bias=spec.qkv_bias,
        out_bias=spec.out_bias,
        dropout=config.attention_dropout,
        **common,
    )
