"""The kinds of attention whose equations differ from `Attention`'s. They take its arguments."""

from typing import Any

import torch
from torch import Tensor

from stretto.nn.builtin import builtin
from stretto.nn.sublayers import Attention, apply
from stretto.nn.summing import WholeRMSNorm, summed
from stretto.overlap import Context


@builtin
class GatedAttention(Attention):
    """Each head has a gate beside its query, whose sigmoid multiplies the head's output."""

    query_parts = 2

    def forward(self, x: Tensor, context: Context) -> Any:
        q_and_gate, k, v = self.qkv(x)
        q, gate = q_and_gate.chunk(2, -1)
        q, k = apply(self.query_norm, q), apply(self.key_norm, k)
        return self.out((self.mix(q, k, v, context) * gate.sigmoid()).flatten(1))


@builtin
class WholeNormAttention(Attention):
    """One RMSNorm spans the queries of all heads, and one the keys, so the ranks sum their squares."""

    sums_over_ranks = True
    query_norm: WholeRMSNorm
    key_norm: WholeRMSNorm

    def __init__(self, *sizes: Any, qk_norm_eps: float, **options: Any) -> None:
        super().__init__(*sizes, **options)
        qkv, size, rank = self.qkv, self.qkv.head_size, self.qkv.group.rank
        factory: dict[str, Any] = {
            "device": qkv.weight.device,
            "dtype": qkv.weight.dtype,
            "group": options.get("group"),
        }
        keys = qkv.dealt[rank][1]
        is_first_holder = all(others != keys for _, others in qkv.dealt[:rank])
        self.query_norm = WholeRMSNorm(qkv.heads * size, qk_norm_eps, qkv.query_features[rank], **factory)
        self.key_norm = WholeRMSNorm(
            qkv.kv_heads * size,
            qk_norm_eps,
            range(keys.start * size, keys.stop * size),
            is_first_holder,
            **factory,
        )

    def before_sum(self, x: Tensor, context: Context) -> tuple[Tensor, ...]:
        q, k, v = self.qkv(x)
        return torch.stack([self.query_norm.squares(q), self.key_norm.squares(k)], 1), q, k, v

    def forward(self, x: Tensor, context: Context) -> Any:
        squares, q, k, v = summed(self.before_sum, x, context, self.qkv.group)
        q, k = self.query_norm(q, squares[:, 0]), self.key_norm(k, squares[:, 1])
        return self.out(self.mix(q, k, v, context).flatten(1))


@builtin
class SharedKeysAttention(Attention):
    """It has only queries, and attends to the keys and values that an earlier layer `shares_as` `source`."""

    makes_keys = False

    def __init__(self, *sizes: Any, source: str, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.reads = (self.keys_and_values(source),)

    def forward(self, x: Tensor, context: Context) -> Any:
        (q,), (k, v) = self.qkv(x), context.received
        return self.out(self.attend(apply(self.query_norm, q), k, v, context).flatten(1))
