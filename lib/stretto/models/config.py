"""The shape of a GPT-style model."""

import json
from collections.abc import Iterable
from dataclasses import MISSING, asdict, dataclass, fields, replace
from functools import lru_cache
from typing import Any, Self

from stretto.errors import StrettoError, require_choice
from stretto.models.layer_spec import (
    ACTIVATIONS,
    MOST_HEADS,
    WIDEST,
    AttentionSpec,
    FeedForwardSpec,
    LayerSpec,
    RopeSpec,
)
from stretto.models.mappings import parse, parse_field
from stretto.models.rope_scaling import LONGEST, SCALINGS, AnyScaling, LongRopeScaling, RopeScaling
from stretto.runtime.options import check_numbers, option

__all__ = ["ROPE_KEYS", "GPTConfig", "RopeScaling"]

ROPE_KEYS = ("rope_base", "rope_scaling")  # those that extend a context
_CHOICES = {
    "block": ("sequential", "parallel", "parallel_one_norm"),
    "norm": ("layer", "rms"),
    "activation": ACTIVATIONS,
    "positions": ("learned", "rope", "none"),
}
# transformers' Trainer writes these on any model's config. Stretto reads none of them.
_TRAINER_NOTES = ("use_cache", "bos_token_id", "eos_token_id", "pad_token_id")


def _accepts_trainer_notes[Kind: type](kind: Kind) -> Kind:
    """Let a frozen dataclass take those attributes. Its own body may not define `__setattr__`."""
    frozen: Any = kind.__setattr__

    def set_attribute(self: object, name: str, value: object) -> None:
        (object.__setattr__ if name in _TRAINER_NOTES else frozen)(self, name, value)

    kind.__setattr__ = set_attribute  # type: ignore[assignment, method-assign]
    return kind


@_accepts_trainer_notes
@dataclass(frozen=True)
class GPTConfig:
    """Sizes left at None are derived: as many KV heads as heads, hidden / heads, and 4 x hidden.

    All layers are alike unless `layer_specs` lists them. The keys of a layer then describe the first one
    that attends to all tokens. Ask `layer(i)` for what any one layer is.
    """

    vocab_size: int = option(MISSING, "number of token ids; null is the tokenizer's", least=1, most=2**24)
    hidden_size: int = option(MISSING, "width of the residual stream", least=1, most=WIDEST)
    layers: int = option(MISSING, "number of blocks", least=1, most=10_000)
    heads: int = option(
        MISSING, "attention heads; they need not divide by parallel.tp", least=1, most=MOST_HEADS
    )
    kv_heads: int | None = option(
        None, "key and value heads; null is one for each head", least=1, most=MOST_HEADS
    )
    head_size: int | None = option(None, "width of a head; null is hidden_size / heads", least=1, most=WIDEST)
    ffn_size: int | None = option(
        None, "width of the feed-forward network; null is 4 x hidden_size", least=1, most=4 * WIDEST
    )
    max_positions: int = option(1024, "longest sequence, if positions are learned", least=1, most=LONGEST)
    block: str = option("sequential", "sequential, parallel (GPT-NeoX) or parallel_one_norm (GPT-J)")
    norm: str = option("layer", "layer or rms")
    norm_eps: float = option(1e-5, "added to the variance in each norm", above=0, most=1e3)
    activation: str = option("gelu_tanh", "gelu_tanh, gelu, relu or silu")
    gated: bool = option(False, "a gated feed-forward network: with silu, SwiGLU")
    positions: str = option("learned", "learned, rope or none")
    rope_base: float = option(10000.0, "base of the rotary wavelengths", above=0)
    rope_size: int | None = option(None, "how many of a head's dimensions turn; null is all", most=WIDEST)
    rope_interleaved: bool = option(False, "turn neighbours together (GPT-J), and not halves")
    rope_scaling: AnyScaling | None = option(
        None, "a mapping with kind llama3, linear, yarn, longrope or proportional, and its parameters"
    )
    window: int | None = option(
        None, "how many tokens a token sees, itself included; null is all", least=1, most=LONGEST
    )
    qk_norm: bool = option(False, "RMSNorm on queries and keys")
    qkv_bias: bool = option(True, "a bias on queries, keys and values")
    out_bias: bool = option(True, "a bias on the attention's output")
    ffn_bias: bool = option(True, "biases in the feed-forward network")
    head_bias: bool = option(False, "a bias on the logits")
    tied: bool = option(True, "the head shares the embedding's weights")
    dropout: float = option(0.0, "dropout on each sublayer's output", below=1)
    attention_dropout: float = option(0.0, "dropout on the attention weights", below=1)
    embedding_dropout: float = option(0.0, "dropout on the embeddings", below=1)
    init_std: float = option(0.02, "standard deviation of the initial weights", most=1e3)
    zero_centered: bool = option(False, "each RMSNorm multiplies by 1 + its weight")
    embedding_scale: float = option(1.0, "multiplies the embeddings", above=0)
    logit_scale: float = option(1.0, "multiplies the logits", above=0)
    logit_cap: float | None = option(None, "logits become cap * tanh(logits / cap)", above=0)
    layer_specs: tuple[LayerSpec, ...] | None = option(
        None, "a list with a mapping for each layer, if the keys above cannot describe them"
    )

    def __post_init__(self) -> None:
        parse_field(self, "rope_scaling", *SCALINGS)
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        check_numbers(self)
        if self.zero_centered and self.norm != "rms":
            raise StrettoError("zero_centered needs norm=rms.")
        if self.layer_specs is not None:
            self._adopt(self.layer_specs)
        if self.head_size is None and self.hidden_size % self.heads:
            raise StrettoError(
                f"heads={self.heads} does not divide hidden_size={self.hidden_size}: set head_size."
            )
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "head_size", self.head_size or self.hidden_size // self.heads)
        object.__setattr__(self, "ffn_size", self.ffn_size or 4 * self.hidden_size)
        self.layer(0)  # a spec checks its own sizes

    def layer(self, index: int) -> LayerSpec:
        return self._plain_layer() if self.layer_specs is None else self.layer_specs[index]

    @lru_cache(16)  # noqa: B019 (a config is small, and a search for a layout asks thousands of times)
    def _plain_layer(self) -> LayerSpec:
        assert self.kv_heads and self.head_size and self.ffn_size
        turned = self.head_size if self.rope_size is None else self.rope_size
        rope = None
        if self.positions == "rope":
            rope = RopeSpec(turned, self.rope_base, self.rope_interleaved, self.rope_scaling)
        attention = AttentionSpec(
            self.heads,
            self.kv_heads,
            self.head_size,
            self.window,
            rope,
            qk_norm="head" if self.qk_norm else "none",
            qkv_bias=self.qkv_bias,
            out_bias=self.out_bias,
        )
        return LayerSpec(
            attention, FeedForwardSpec(self.ffn_size, self.activation, self.gated, self.ffn_bias)
        )

    def all_layers(self) -> tuple[LayerSpec, ...]:
        return self.layer_specs or (self.layer(0),) * self.layers

    def with_layers(self, layers: Iterable[LayerSpec]) -> Self:
        """The same model with these layers. It lists them only if the other keys cannot describe them."""
        specs = tuple(layers)
        plain = replace(self, layers=len(specs), layer_specs=None, **_keys_of(specs))
        return plain if plain.all_layers() == specs else replace(plain, layer_specs=specs)

    def shrunk(self, layers: int) -> Self:
        """A model of this many layers, or of as many more as it takes to keep one of each kind."""
        if self.layer_specs is None:
            return replace(self, layers=layers)
        specs = self.layer_specs
        kept = {spec.kv_from for spec in specs if spec.kv_from is not None}
        kept |= {specs.index(spec) for spec in set(specs) - {specs[index] for index in kept}}
        others = [index for index in range(len(specs)) if index not in kept]
        order = sorted([*kept, *others[: max(layers - len(kept), 0)]])
        order += order[-1:] * (layers - len(order))
        return self.with_layers(
            spec if spec.kv_from is None else spec.with_attention(kv_from=order.index(spec.kv_from))
            for spec in (specs[index] for index in order)
        )

    def overridden(self, **keys: Any) -> Self:
        """`dataclasses.replace`, but `ROPE_KEYS` also reach listed layers, and no key goes without effect.

        They reach each layer that has the RoPE which they describe, so a window with its own keeps that.
        """
        new = {name: keys[name] for name in ROPE_KEYS if name in keys}
        if new and keys.get("positions", self.positions) != "rope":
            raise StrettoError(
                f"{next(iter(new))} is set, but this model has no rotary positions. Remove it."
            )
        if self.layer_specs is None:
            return replace(self, **keys)
        config, old = self, _described(self.layer_specs).attention
        if new and old and old.rope:
            rope = replace(old.rope, **{name.removeprefix("rope_"): value for name, value in new.items()})
            config = self.with_layers(
                spec.with_attention(rope=rope) if spec.attention and spec.attention.rope == old.rope else spec
                for spec in self.layer_specs
            )
        _require_agreement({name: keys[name] for name in keys if name not in new}, self.layer_specs)
        return replace(config, **{name: keys[name] for name in keys if name not in new})

    def check_continuation(self, prompt: int, total: int) -> None:
        """Refuse to generate from `prompt` tokens up to `total` if cached keys would go out of date."""
        ropes = {layer.attention.rope for layer in set(self.all_layers()) if layer.attention}
        for scaling in (rope.scaling for rope in ropes if rope):
            # The last token is not fed back.
            if isinstance(scaling, LongRopeScaling) and prompt <= scaling.original_positions < total - 1:
                raise StrettoError(
                    f"LongRoPE changes all keys once a sequence exceeds {scaling.original_positions} tokens, "
                    f"and generation cannot cross that length. For a prompt of {prompt} tokens, set "
                    f"max_new_tokens={scaling.original_positions + 1 - prompt} or less."
                )

    @classmethod
    def from_dict(cls, keys: dict[str, Any]) -> Self:
        """The inverse of `to_dict`. Unlike the constructor, it knows a key that is set to its default."""
        config = cls(**keys)
        if config.layer_specs is not None:
            _require_agreement(keys, config.layer_specs)
        return config

    def _adopt(self, listed: Any) -> None:
        """Check the listed layers, and let them decide the keys of a layer that are at their defaults."""
        if not isinstance(listed, list | tuple) or len(listed) != self.layers:
            raise StrettoError(f"layer_specs must be a list of layers={self.layers} mappings.")
        specs = tuple(parse(f"layer_specs[{i}]", spec, LayerSpec) for i, spec in enumerate(listed))
        for index, spec in enumerate(specs):
            _check_shared_keys(index, specs)
            if self.block != "sequential" and spec != LayerSpec(spec.mixer, spec.feed_forward):
                raise StrettoError(
                    f"block={self.block} takes only a mixer and a feed_forward in layer_specs."
                )
            if self.zero_centered and spec.attention and spec.attention.qk_norm == "whole":
                raise StrettoError("qk_norm=whole cannot be zero_centered. Change one of the two.")
        if len({spec.embedding_size for spec in specs}) > 1:
            raise StrettoError("All layers must have the same embedding_size.")
        given = {key.name: value for key in fields(self) if (value := getattr(self, key.name)) != key.default}
        _require_agreement(given, specs)
        for name, value in {**_keys_of(specs), "layer_specs": specs}.items():
            object.__setattr__(self, name, value)

    # transformers' Trainer and its loggers call these three on any model's config.

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def get_text_config(self) -> Self:
        return self


def _described(specs: tuple[LayerSpec, ...]) -> LayerSpec:
    """The layer that a config's other keys describe."""
    attending = [(spec, spec.attention) for spec in specs if spec.attention]
    if not attending:
        return specs[0]
    return min(attending, key=lambda pair: (pair[1].rope is None, pair[1].window is not None))[0]


def _keys_of(specs: tuple[LayerSpec, ...]) -> dict[str, Any]:
    layer = _described(specs)
    feed = layer.feed_forward
    keys = {"ffn_size": feed.size, "activation": feed.activation, "gated": feed.gated, "ffn_bias": feed.bias}
    if attention := layer.attention:
        names = ("heads", "kv_heads", "head_size", "window", "qkv_bias", "out_bias")
        keys |= {name: getattr(attention, name) for name in names} | {"qk_norm": attention.qk_norm != "none"}
        if rope := attention.rope:
            keys |= {f"rope_{key.name}": getattr(rope, key.name) for key in fields(rope)}
            keys |= {"positions": "rope", "rope_size": rope.size if rope.size < attention.head_size else None}
    return keys


def _require_agreement(given: dict[str, Any], specs: tuple[LayerSpec, ...]) -> None:
    if given.get("rope_scaling") is not None:
        given = given | {"rope_scaling": parse("rope_scaling", given["rope_scaling"], *SCALINGS)}
    for name, value in _keys_of(specs).items():
        if given.get(name, value) != value:
            raise StrettoError(
                f"{name}={given[name]} would have no effect, since layer_specs says {value}. "
                f"Change the layers there, and set {name} to the same or leave it out."
            )


def _check_shared_keys(index: int, specs: tuple[LayerSpec, ...]) -> None:
    reader = specs[index].attention
    if reader is None or reader.kv_from is None:
        return
    source = specs[reader.kv_from].attention if reader.kv_from < index else None
    names = ("heads", "kv_heads", "head_size", "window")
    if (
        not source
        or source.kv_from is not None
        or any(getattr(source, n) != getattr(reader, n) for n in names)
    ):
        raise StrettoError(
            f"Layer {index} has kv_from={reader.kv_from}. That must be an earlier attention layer that makes "
            f"its own keys and values, with the same {', '.join(names)}."
        )
