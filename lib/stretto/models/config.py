"""The shape of a GPT-style model."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stretto.errors import StrettoError, require_choice

if TYPE_CHECKING:
    from torch import Tensor

_CHOICES = {
    "block": ("sequential", "parallel", "parallel_one_norm"),
    "norm": ("layer", "rms"),
    "activation": ("gelu", "gelu_tanh", "relu", "silu"),
    "positions": ("learned", "rope"),
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "layers",
    "heads",
    "kv_heads",
    "head_size",
    "ffn_size",
    "max_positions",
)


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretch of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int

    def stretch(self, frequencies: "Tensor") -> "Tensor":
        turns = self.original_positions * frequencies / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


@dataclass(frozen=True)
class GPTConfig:
    """Sizes left at None are derived: as many KV heads as heads, hidden / heads, and 4 x hidden."""

    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int | None = None
    head_size: int | None = None
    ffn_size: int | None = None
    max_positions: int = 1024
    block: str = "sequential"  # "parallel" is GPT-NeoX's block, "parallel_one_norm" GPT-J's
    norm: str = "layer"
    norm_eps: float = 1e-5
    activation: str = "gelu_tanh"
    gated: bool = False
    positions: str = "learned"
    rope_base: float = 10000.0
    rope_size: int | None = None  # how many of a head's dimensions turn; None is all
    rope_interleaved: bool = False
    rope_scaling: RopeScaling | None = None
    window: int | None = None  # a token sees this many tokens, itself included
    qk_norm: bool = False
    qkv_bias: bool = True
    out_bias: bool = True
    ffn_bias: bool = True
    head_bias: bool = False
    tied: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    init_std: float = 0.02

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        for name in (*_SIZES, "window", "norm_eps", "rope_base"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise StrettoError(f"{name} must be positive, not {value}.")
        for name in ("dropout", "attention_dropout", "embedding_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise StrettoError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}.")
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
