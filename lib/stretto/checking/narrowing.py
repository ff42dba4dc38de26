"""A model's layers, made small enough for a check, with every kind of layer kept."""

from dataclasses import replace
from typing import Any

from stretto.models.config import GPTConfig
from stretto.models.layer_spec import AttentionSpec, DeltaNetSpec, LayerSpec


def without_relu(shape: GPTConfig) -> GPTConfig:
    """At its kink, honest rounding switches a gradient on or off."""
    return shape.with_layers(
        _with_feed_forward(layer, activation="gelu") if layer.feed_forward.activation == "relu" else layer
        for layer in shape.all_layers()
    )


def narrower(shape: GPTConfig) -> GPTConfig:
    """Half the feed-forwards' width, or else half the heads. The stream and each head keep their widths.

    All layers lose heads at once, so those that share keys and values still agree.
    """
    layers = shape.all_layers()
    wide = [layer for layer in layers if layer.feed_forward.size > _width(layer.mixer)]
    if not wide:
        return shape.with_layers(replace(layer, mixer=_halved(layer.mixer)) for layer in layers)
    return shape.with_layers(
        _with_feed_forward(layer, size=layer.feed_forward.size // 2) if layer in wide else layer
        for layer in layers
    )


def _with_feed_forward(layer: LayerSpec, **changes: Any) -> LayerSpec:
    return replace(layer, feed_forward=replace(layer.feed_forward, **changes))


def _width(mixer: AttentionSpec | DeltaNetSpec) -> int:
    if isinstance(mixer, DeltaNetSpec):
        return mixer.value_heads * mixer.value_size
    return mixer.heads * mixer.head_size


def _halved(mixer: AttentionSpec | DeltaNetSpec) -> AttentionSpec | DeltaNetSpec:
    if isinstance(mixer, DeltaNetSpec):
        value_heads, key_heads = _half_of(mixer.value_heads, mixer.key_heads)
        return replace(mixer, value_heads=value_heads, key_heads=key_heads)
    heads, kv_heads = _half_of(mixer.heads, mixer.kv_heads)
    return replace(mixer, heads=heads, kv_heads=kv_heads)


def _half_of(heads: int, groups: int) -> tuple[int, int]:
    """Half the groups of heads, or half the heads of the last group."""
    if groups == 1:
        return max(heads // 2, 1), 1
    return heads // groups * (groups // 2), groups // 2
