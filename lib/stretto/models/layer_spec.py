"""What one layer of a model is. Wherever a spec goes, a mapping of its fields may stand in its place."""

from dataclasses import MISSING, dataclass, field, replace
from typing import Any, Self

from stretto.errors import StrettoError, require_choice
from stretto.models.mappings import parse, parse_field
from stretto.models.rope_scaling import LONGEST, SCALINGS, AnyScaling, LongRopeScaling, YarnScaling
from stretto.runtime.options import check_numbers, option

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")
WIDEST, MOST_HEADS = 2**20, 10_000  # far beyond any model


@dataclass(frozen=True)
class RopeSpec:
    size: int = option(MISSING, "how many of a head's dimensions turn", most=WIDEST)
    base: float = option(10000.0, "base of the wavelengths", above=0)
    interleaved: bool = option(False, "turn neighbours together, and not halves")
    scaling: AnyScaling | None = option(None, "a stretch for longer contexts")

    def __post_init__(self) -> None:
        parse_field(self, "scaling", *SCALINGS)
        check_numbers(self, "rope.")
        scaling, pairs = self.scaling, self.size // 2
        if isinstance(scaling, YarnScaling) and self.base <= 1:
            raise StrettoError(f"YaRN needs a rope_base of more than 1, not {self.base}.")
        if isinstance(scaling, LongRopeScaling) and not (
            len(scaling.short_factor) == len(scaling.long_factor) == pairs
        ):
            raise StrettoError(
                f"LongRoPE's short_factor and long_factor need {pairs} numbers each: one for each pair of "
                "dimensions that turns."
            )


@dataclass(frozen=True)
class QueryGrowth:
    """Queries are multiplied by 1 + rate * log(1 + position // period)."""

    rate: float = option(MISSING, "how fast they grow")
    period: int = option(MISSING, "positions between two steps of growth", least=1, most=LONGEST)

    def __post_init__(self) -> None:
        check_numbers(self, "query_growth.")


@dataclass(frozen=True)
class AttentionSpec:
    heads: int = option(MISSING, "query heads", least=1, most=MOST_HEADS)
    kv_heads: int = option(MISSING, "key and value heads", least=1, most=MOST_HEADS)
    head_size: int = option(MISSING, "width of a head", least=1, most=WIDEST)
    window: int | None = option(None, "how many tokens a token sees; null is all", least=1, most=LONGEST)
    rope: RopeSpec | None = option(None, "null turns nothing")
    scale: float | None = option(None, "multiplies the scores; null is head_size ** -0.5", above=0)
    soft_cap: float | None = option(None, "scores become cap * tanh(scores / cap)", above=0)
    query_growth: QueryGrowth | None = option(None, "queries grow with their position")
    qk_norm: str = option("none", "RMSNorm on queries and keys: none, by head, or over their whole width")
    value_norm: bool = option(False, "RMSNorm without a weight on each head of values")
    gated: bool = option(False, "a sigmoid gate on the heads' output")
    keys_as_values: bool = option(False, "one projection makes both keys and values")
    kv_from: int | None = option(None, "the earlier layer whose keys and values this one reads")
    qkv_bias: bool = option(False, "a bias on queries, keys and values")
    out_bias: bool = option(False, "a bias on the output")
    kind: str = field(default="attention", init=False)

    def __post_init__(self) -> None:
        parse_field(self, "rope", RopeSpec)
        parse_field(self, "query_growth", QueryGrowth)
        check_numbers(self)
        require_choice("qk_norm", self.qk_norm, ("none", "head", "whole"))
        if self.gated + (self.qk_norm == "whole") + (self.kv_from is not None) > 1:
            raise StrettoError("An attention layer takes only one of gated, qk_norm=whole and kv_from.")
        if self.heads % self.kv_heads:
            raise StrettoError(f"kv_heads={self.kv_heads} must divide heads={self.heads}.")
        if self.rope and (self.rope.size % 2 or not 0 < self.rope.size <= self.head_size):
            raise StrettoError(
                f"rope_size must be even and between 2 and head_size={self.head_size}, not {self.rope.size}."
            )


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int = option(MISSING, "query and key heads", least=1, most=MOST_HEADS)
    value_heads: int = option(MISSING, "value heads", least=1, most=MOST_HEADS)
    key_size: int = option(MISSING, "width of a key head", least=1, most=WIDEST)
    value_size: int = option(MISSING, "width of a value head", least=1, most=WIDEST)
    conv_size: int = option(4, "tokens that the convolution sees", least=1, most=1024)
    kind: str = field(default="delta_net", init=False)

    def __post_init__(self) -> None:
        check_numbers(self)
        if self.value_heads % self.key_heads:
            raise StrettoError(f"key_heads={self.key_heads} must divide value_heads={self.value_heads}.")


@dataclass(frozen=True)
class FeedForwardSpec:
    size: int = option(MISSING, "its inner width", least=1, most=4 * WIDEST)
    activation: str = option("silu", "gelu_tanh, gelu, relu or silu")
    gated: bool = option(True, "activation(gate(x)) * up(x)")
    bias: bool = option(False, "biases in its layers")

    def __post_init__(self) -> None:
        check_numbers(self, "feed_forward.")
        require_choice("activation", self.activation, ACTIVATIONS)


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | DeltaNetSpec = option(MISSING, "the sublayer that mixes tokens")
    feed_forward: FeedForwardSpec = option(MISSING, "the sublayer that works on each token")
    norms: str = option("before", "where each sublayer has a norm: before, after or both")
    residual_scale: float = option(1.0, "multiplies each sublayer's output", above=0)
    has_output_scale: bool = option(False, "a stored number, never trained, multiplies the block's output")
    embedding_size: int = option(0, "width of this layer's own embedding of each token", most=WIDEST)

    def __post_init__(self) -> None:
        object.__setattr__(self, "mixer", parse("mixer", self.mixer, AttentionSpec, DeltaNetSpec))
        object.__setattr__(self, "feed_forward", parse("feed_forward", self.feed_forward, FeedForwardSpec))
        check_numbers(self)
        require_choice("norms", self.norms, ("before", "after", "both"))

    @property
    def attention(self) -> AttentionSpec | None:
        """The mixer, if it is attention."""
        return self.mixer if isinstance(self.mixer, AttentionSpec) else None

    @property
    def kv_from(self) -> int | None:
        return self.attention.kv_from if self.attention else None

    def with_attention(self, **changes: Any) -> Self:
        """The same layer with these fields of its attention changed. Another mixer stays as it is."""
        return replace(self, mixer=replace(self.attention, **changes)) if self.attention else self
