"""The work that every contender does: forward and backward through one stack of blocks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stretto.nn import GPTConfig

BLOCKS = ("sequential", "j", "llama")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Workload:
    block: str  # as in GPT-2, GPT-J or Llama 3
    batch: int
    dtype: str
    tp: int
    tokens: int
    layers: int
    hidden: int
    heads: int
    micro_batches: int = 1  # of `tokens` each

    def __str__(self) -> str:
        several = f", {self.micro_batches} micro-batches" * (self.micro_batches > 1)
        return f"{self.block}, {self.batch} x {self.length}{several}, {self.dtype}, TP {self.tp}"

    @property
    def length(self) -> int:
        return self.tokens // self.batch

    @property
    def config(self) -> GPTConfig:
        """The first two use the exact GELU and no rotation, which is what Domino has."""
        style = {
            "sequential": {"activation": "gelu"},
            "j": {"activation": "gelu", "block": "parallel_one_norm", "out_bias": False},
            "llama": {
                "kv_heads": max(self.heads // 4, self.tp),
                "ffn_size": self.hidden * 7 // 2,
                "norm": "rms",
                "activation": "silu",
                "gated": True,
                "positions": "rope",
                "rope_base": 500_000.0,
                **dict.fromkeys(("qkv_bias", "out_bias", "ffn_bias"), False),
            },
        }[self.block]
        return GPTConfig(1, self.hidden, self.layers, self.heads, max_positions=self.length, **style)

    @property
    def ring_bytes(self) -> int:
        """What a rank sends in textbook ring all-reduces: four a sequential block, two a J block."""
        all_reduces = self.micro_batches * self.layers * (2 if self.block == "j" else 4)
        activation = self.batch * self.length * self.hidden * DTYPES[self.dtype].itemsize
        return all_reduces * 2 * activation * (self.tp - 1) // self.tp


class Problem:
    """A workload's numbers, the same on every rank.

    `x` and `grad`, the output's gradient, are [batch, length, hidden]. `weights` are whole, under
    Stretto's names.
    """

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.config = workload, workload.config
        self.device, self.dtype = device, DTYPES[workload.dtype]
        self._random = torch.Generator(device).manual_seed(0)
        self.x = self._normal(workload.batch, workload.length, workload.hidden)
        self.grad = self._normal(*self.x.shape)
        self.weights = {
            f"blocks.{layer}.{name}": weight
            for layer in range(workload.layers)
            for name, weight in self._block_weights().items()
        }

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, device=self.device).to(self.dtype)

    def _block_weights(self) -> dict[str, Tensor]:
        """No weight is zero or one, so a contender that skips one fails the check."""
        c, weights = self.config, {}
        for norm in ("attention_norm", "feed_forward_norm")[: 2 if c.block == "sequential" else 1]:
            weights[f"{norm}.weight"] = 1 + self._normal(c.hidden_size) / 10
            if c.norm == "layer":
                weights[f"{norm}.bias"] = self._normal(c.hidden_size) / 10
        for name, rows, columns, bias in (
            ("attention.qkv", (c.heads + 2 * c.kv_heads) * c.head_size, c.hidden_size, c.qkv_bias),
            ("attention.out", c.hidden_size, c.heads * c.head_size, c.out_bias),
            ("feed_forward.up", c.ffn_size * (1 + c.gated), c.hidden_size, c.ffn_bias),
            ("feed_forward.down", c.hidden_size, c.ffn_size, c.ffn_bias),
        ):
            weights[f"{name}.weight"] = self._normal(rows, columns) / columns**0.5
            if bias:
                weights[f"{name}.bias"] = self._normal(rows) / 10
        return weights
