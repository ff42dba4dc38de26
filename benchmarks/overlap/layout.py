"""Between Stretto's whole weights and the layout that the peers use, which is Megatron's."""

import torch
from torch import Tensor

from stretto.nn import GPTConfig

type Weights = dict[str, Tensor]


def arrange(weights: Weights, config: GPTConfig, tp: int) -> Weights:
    """Reorder fused rows so that the r-th of `tp` equal cuts is rank r's share.

    Each key and value head follows its query heads, and each rank's gate rows precede its up rows.
    """
    arranged = dict(weights)
    for name, weight in weights.items():
        if ".qkv." in name:
            sizes = [heads * config.head_size for heads in (config.heads, config.kv_heads, config.kv_heads)]
            arranged[name] = interleave(weight.split(sizes), config.kv_heads, dim=0)
        elif ".up." in name and config.gated:
            arranged[name] = interleave(weight.chunk(2), tp, dim=0)
    return arranged


def interleave(parts: tuple[Tensor, ...], cuts: int, dim: int) -> Tensor:
    """The first cut of each part, then the second of each, and so on."""
    return torch.cat(
        [cut for same in zip(*(p.chunk(cuts, dim) for p in parts), strict=True) for cut in same], dim
    )


def share(arranged: Weights, rank: int, tp: int) -> Weights:
    """One rank's part of each arranged weight."""
    local = dict(arranged)
    for name, weight in arranged.items():
        *_, module, kind = name.split(".")
        if module in ("qkv", "up", "columns"):
            local[name] = weight.chunk(tp, dim=0)[rank]
        elif module in ("out", "down", "rows") and kind == "weight":
            local[name] = weight.chunk(tp, dim=1)[rank]
    return local


def rename(weights: Weights, names: dict[str, str]) -> Weights:
    for ours, theirs in names.items():
        weights = {name.replace(ours, theirs): weight for name, weight in weights.items()}
    return weights
