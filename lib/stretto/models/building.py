"""From a layer's spec to its block."""

from typing import Any

from torch import nn

from stretto.comm import GroupLike
from stretto.models.config import GPTConfig
from stretto.models.layer_spec import AttentionSpec, DeltaNetSpec
from stretto.nn.attention_variants import GatedAttention, SharedKeysAttention, WholeNormAttention
from stretto.nn.blocks import DecoderBlock, DecoderBlockBase, DecoderBlockJ
from stretto.nn.delta_net import GatedDeltaNet
from stretto.nn.layer_embedding import LayerEmbedding
from stretto.nn.norm import LayerNorm, RMSNorm
from stretto.nn.output_scale import OutputScale
from stretto.nn.rotary import GrowingQueries, Rotary
from stretto.nn.sublayers import Attention, FeedForward


def build_norm(config: GPTConfig, **factory: Any) -> nn.Module:
    """A norm over the residual stream."""
    if config.norm == "layer":
        return LayerNorm(config.hidden_size, config.norm_eps, **factory)
    return RMSNorm(config.hidden_size, config.norm_eps, config.zero_centered, **factory)


def build_block(
    config: GPTConfig, group: GroupLike = None, layer: int = 0, **factory: Any
) -> DecoderBlockBase:
    """The block of this layer of a model."""

    def norm(is_present: bool) -> nn.Module | None:
        return build_norm(config, **factory) if is_present else None

    spec = config.layer(layer)
    # The sublayers that write to the residual stream start smaller, so that its variance stays put.
    out_std = config.init_std / (2 * config.layers) ** 0.5
    common = {"group": group, "std": config.init_std, "out_std": out_std, **factory}
    if isinstance(spec.mixer, DeltaNetSpec):
        mixer: nn.Module = _delta_net(config, spec.mixer, common)
    else:
        mixer = _attention(config, spec.mixer, layer, common)
    feed = spec.feed_forward
    feed_forward = FeedForward(
        config.hidden_size, feed.size, feed.activation, gated=feed.gated, bias=feed.bias, **common
    )
    if config.block != "sequential":
        first, second = build_norm(config, **factory), norm(config.block == "parallel")
        return DecoderBlockJ(mixer, feed_forward, first, second, config.dropout)
    before, after = spec.norms != "after", spec.norms != "before"
    return DecoderBlock(
        mixer,
        feed_forward,
        norm(before),
        norm(before),
        config.dropout,
        attention_post_norm=norm(after),
        feed_forward_post_norm=norm(after),
        residual_scale=spec.residual_scale,
        layer_embedding=_layer_embedding(config, layer, common) if spec.embedding_size else None,
        layer_embedding_post_norm=norm(after and spec.embedding_size > 0),
        output_scale=OutputScale(**factory) if spec.has_output_scale else None,
    )


def _attention(config: GPTConfig, spec: AttentionSpec, layer: int, common: dict[str, Any]) -> Attention:
    rope, growth = spec.rope, spec.query_growth
    sizes = config.hidden_size, spec.heads, spec.kv_heads, spec.head_size
    is_read = any(other.kv_from == layer for other in config.layer_specs or ())
    options: dict[str, Any] = common | {
        "rotary": Rotary(rope.size, rope.base, rope.interleaved, rope.scaling) if rope else None,
        "window": spec.window,
        "scale": spec.scale,
        "soft_cap": spec.soft_cap,
        "query_growth": GrowingQueries(growth.rate, growth.period) if growth else None,
        "qk_norm_eps": None if spec.qk_norm == "none" else config.norm_eps,
        "zero_centered": config.zero_centered,
        "value_norm_eps": config.norm_eps if spec.value_norm else None,
        "keys_as_values": spec.keys_as_values,
        "shares_as": _keys_of(layer) if is_read else None,
        "qkv_bias": spec.qkv_bias,
        "out_bias": spec.out_bias,
        "dropout": config.attention_dropout,
    }
    if spec.kv_from is not None:
        return SharedKeysAttention(*sizes, source=_keys_of(spec.kv_from), **options)
    kind = GatedAttention if spec.gated else WholeNormAttention if spec.qk_norm == "whole" else Attention
    return kind(*sizes, **options)


def _keys_of(layer: int) -> str:
    return f"keys and values of layer {layer}"


def _delta_net(config: GPTConfig, spec: DeltaNetSpec, common: dict[str, Any]) -> GatedDeltaNet:
    sizes = spec.key_heads, spec.value_heads, spec.key_size, spec.value_size, spec.conv_size
    return GatedDeltaNet(config.hidden_size, *sizes, eps=config.norm_eps, **common)


def _layer_embedding(config: GPTConfig, layer: int, common: dict[str, Any]) -> LayerEmbedding:
    spec = config.layer(layer)
    sizes = config.hidden_size, spec.embedding_size, config.vocab_size
    return LayerEmbedding(
        *sizes, spec.feed_forward.activation, first=layer == 0, eps=config.norm_eps, **common
    )
