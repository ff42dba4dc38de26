"""The shape of a GPT-style model."""

import json
import math
from dataclasses import MISSING, asdict, dataclass
from typing import TYPE_CHECKING, Any, Self

from stretto.errors import StrettoError, require_choice
from stretto.runtime.options import check_numbers, option

if TYPE_CHECKING:
    from torch import Tensor

_CHOICES = {
    "block": ("sequential", "parallel", "parallel_one_norm"),
    "norm": ("layer", "rms"),
    "activation": ("gelu", "gelu_tanh", "relu", "silu"),
    "positions": ("learned", "rope"),
}
_WIDEST, _LONGEST = 2**20, 2**30  # far beyond any model
# transformers' Trainer writes these on any model's config. Stretto reads none of them.
_TRAINER_NOTES = ("use_cache", "bos_token_id", "eos_token_id", "pad_token_id")


def _accepts_trainer_notes[Kind: type](kind: Kind) -> Kind:
    """Let a frozen dataclass take those attributes. Its own body may not define `__setattr__`."""
    frozen: Any = kind.__setattr__

    def set_attribute(self: object, name: str, value: object) -> None:
        (object.__setattr__ if name in _TRAINER_NOTES else frozen)(self, name, value)

    kind.__setattr__ = set_attribute  # type: ignore[assignment, method-assign]
    return kind


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretch of the slow rotary frequencies."""

    factor: float = option(MISSING, "how many times longer the slow wavelengths become", above=0)
    low_freq_factor: float = option(MISSING, "turns in the original context below which they stretch fully")
    high_freq_factor: float = option(MISSING, "turns above which they do not stretch")
    original_positions: int = option(MISSING, "the length of that context", least=1, most=_LONGEST)

    def __post_init__(self) -> None:
        check_numbers(self, "rope_scaling.")
        if self.high_freq_factor < self.low_freq_factor:
            raise StrettoError(
                f"rope_scaling.high_freq_factor={self.high_freq_factor} is not valid. "
                f"Set it to low_freq_factor={self.low_freq_factor} or more."
            )

    def stretch(self, frequencies: "Tensor") -> "Tensor":
        turns = self.original_positions * frequencies / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


@_accepts_trainer_notes
@dataclass(frozen=True)
class GPTConfig:
    """Sizes left at None are derived: as many KV heads as heads, hidden / heads, and 4 x hidden."""

    vocab_size: int = option(MISSING, "number of token ids; null is the tokenizer's", least=1, most=2**24)
    hidden_size: int = option(MISSING, "width of the residual stream", least=1, most=_WIDEST)
    layers: int = option(MISSING, "number of blocks", least=1, most=10_000)
    heads: int = option(MISSING, "attention heads; they need not divide by parallel.tp", least=1, most=10_000)
    kv_heads: int | None = option(
        None, "key and value heads; null is one for each head", least=1, most=10_000
    )
    head_size: int | None = option(
        None, "width of a head; null is hidden_size / heads", least=1, most=_WIDEST
    )
    ffn_size: int | None = option(
        None, "width of the feed-forward network; null is 4 x hidden_size", least=1, most=4 * _WIDEST
    )
    max_positions: int = option(1024, "longest sequence, if positions are learned", least=1, most=_LONGEST)
    block: str = option("sequential", "sequential, parallel (GPT-NeoX) or parallel_one_norm (GPT-J)")
    norm: str = option("layer", "layer or rms")
    norm_eps: float = option(1e-5, "added to the variance in each norm", above=0, most=1e3)
    activation: str = option("gelu_tanh", "gelu_tanh, gelu, relu or silu")
    gated: bool = option(False, "a gated feed-forward network: with silu, SwiGLU")
    positions: str = option("learned", "learned or rope")
    rope_base: float = option(10000.0, "base of the rotary wavelengths", above=0)
    rope_size: int | None = option(None, "how many of a head's dimensions turn; null is all", most=_WIDEST)
    rope_interleaved: bool = option(False, "turn neighbours together (GPT-J), and not halves")
    rope_scaling: RopeScaling | None = option(
        None, "Llama 3's: a mapping of factor, low_freq_factor, high_freq_factor and original_positions"
    )
    window: int | None = option(
        None, "how many tokens a token sees, itself included; null is all", least=1, most=_LONGEST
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

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        check_numbers(self)
        if self.head_size is None and self.hidden_size % self.heads:
            raise StrettoError(
                f"heads={self.heads} does not divide hidden_size={self.hidden_size}: set head_size."
            )
        kv_heads, head_size = self.kv_heads or self.heads, self.head_size or self.hidden_size // self.heads
        if self.heads % kv_heads:
            raise StrettoError(f"kv_heads={kv_heads} must divide heads={self.heads}.")
        turned = head_size if self.rope_size is None else self.rope_size
        if self.positions == "rope" and (turned % 2 or not 0 < turned <= head_size):
            raise StrettoError(
                f"rope_size must be even and between 2 and head_size={head_size}, not {turned}."
            )
        object.__setattr__(self, "kv_heads", kv_heads)
        object.__setattr__(self, "head_size", head_size)
        object.__setattr__(self, "ffn_size", self.ffn_size or 4 * self.hidden_size)

    # transformers' Trainer and its loggers call these three on any model's config.

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def get_text_config(self) -> Self:
        return self
