"""What a job will cost in arithmetic and in memory, worked out without running it."""

import itertools
import math
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from stretto.models.config import GPTConfig
from stretto.nn import shards
from stretto.nn.linear import deal_heads
from stretto.ops.cross_entropy import CUDA_ALIGNMENT, chunk_rows
from stretto.planning.blueprint import Blueprint
from stretto.planning.plan import Layout

USABLE = 0.9  # of a device's memory; the rest goes to the driver, NCCL and fragmentation
RANKS_IN_A_NODE = 8  # no advice takes tensor parallelism further


@dataclass(frozen=True)
class Census:
    """Parameter counts: of the whole model, and of its first tensor-parallel rank, which holds the most."""

    blueprint: Blueprint
    trained: int
    frozen: int
    local_trained: int
    local_frozen: int

    @classmethod
    def of(cls, blueprint: Blueprint, tp: int) -> "Census":
        with torch.device("meta"):  # a group without a back end has a rank and a size, and cannot talk
            parts = shards(blueprint.build(dist.ProcessGroup(0, tp) if tp > 1 else None))  # type: ignore[call-arg]
        kinds = [[part for part in parts if part.parameter.requires_grad == grad] for grad in (True, False)]
        whole = [sum({part.name: math.prod(part.shape) for part in kind}.values()) for kind in kinds]
        local = [sum(part.parameter.numel() for part in kind) for kind in kinds]
        return cls(blueprint, *whole, *local)

    def flops_per_token(self, seq_len: int) -> float:
        """Of a step without recomputation, if every row is one document and every token a target."""
        shape = self.blueprint.architecture
        assert shape.head_size
        rows = (not shape.tied) * shape.vocab_size + (shape.positions == "learned") * shape.max_positions
        looked_up = rows * shape.hidden_size * (4 if self.frozen else 6)
        reach = min(seq_len, shape.window or seq_len)
        keys = reach * (1 - reach / (2 * seq_len))  # that a query sees on average
        attention = 12 * shape.layers * shape.heads * shape.head_size * keys
        return 6 * self.trained + 4 * self.frozen - looked_up + attention


def memory(census: Census, layout: Layout, seq_len: int) -> dict[str, float]:
    """Bytes on the fullest rank's device at the peak of a step, by what they hold."""
    size, trained = layout.dtype.itemsize, census.local_trained

    def share(stage: int) -> float:
        return 1 / layout.replicas if layout.zero >= stage else 1

    masters = 0 if size == 4 and not layout.zero else 4
    return {
        "weights": size * (trained + census.local_frozen) * share(3),
        "gradients": 4 * trained * share(2),
        "optimizer": 0 if layout.offload else (8 + masters) * trained * share(1),
        "activations": size * _activations(census, layout, layout.micro_batch * seq_len),
    }


def _activations(census: Census, layout: Layout, tokens: int) -> float:
    """Values that the forward pass keeps, and the most that the head or one block's backward adds to them."""
    shape = census.blueprint.architecture
    kept = shape.layers * _block(shape, layout, layout.recompute) + 3 * shape.hidden_size
    words = shape.vocab_size / layout.tp
    cuda = layout.device == "cuda"
    logits = min(tokens, chunk_rows(cuda, shape.vocab_size if layout.tp == 1 else None)) * words
    # The plain engine's head adds its gradient straight to the sums, unless a GPU has to pad its words.
    direct = not layout.zero and not (cuda and shape.vocab_size % CUDA_ALIGNMENT)
    head_gradient = 0 if census.frozen or direct else 2 * words * shape.hidden_size
    in_backward = tokens * _block(shape, layout, "none") * (0.5 if layout.recompute == "none" else 0.75)
    return tokens * kept + head_gradient + max(logits, in_backward)


def _block(shape: GPTConfig, layout: Layout, recompute: str) -> float:
    """The values that one block keeps for each token."""
    assert shape.kv_heads and shape.head_size and shape.ffn_size
    q, kv = (len(heads) * shape.head_size for heads in deal_heads(shape.heads, shape.kv_heads, layout.tp)[0])
    hidden, inner = shape.hidden_size, shape.ffn_size / layout.tp
    steps = 2 if shape.block == "sequential" else 1
    inputs = steps * hidden * (1 if layout.tp == 1 else 1 + 1 / layout.tp)  # and the stream's shard
    products = 2 * q + 2 * kv + (1 + shape.gated) * inner
    if recompute == "full":
        return inputs
    if recompute == "cheap":
        return inputs + products + (0 if layout.compiled else 2 * hidden)
    normed = steps * hidden if layout.tp == 1 else 0
    unnormed = shape.qk_norm * (q + kv)
    unfused = 0 if layout.compiled else shape.gated * inner  # the gate's activation, as a tensor of its own
    return inputs + normed + products + inner + unnormed + unfused


def remedy(census: Census, layout: Layout, seq_len: int, capacity: float) -> Layout | None:
    """The layout itself if it fits, or else the nearest on the same ranks that does, if there is one."""
    ranks = layout.tp * layout.replicas
    censuses = {layout.tp: census}
    # Later choices cost less speed, so they vary first.
    for offload, recompute, zero, tp, micro_batch in itertools.product(
        [layout.offload, True],
        [layout.recompute, "full"],
        range(layout.zero, 4),
        [tp for tp in range(layout.tp, max(layout.tp, RANKS_IN_A_NODE) + 1) if ranks % tp == 0],
        [layout.micro_batch >> halvings for halvings in range(layout.micro_batch.bit_length())],
    ):
        other = replace(layout, tp=tp, replicas=ranks // tp, zero=max(zero, offload), offload=offload)
        other = replace(other, micro_batch=micro_batch, recompute=recompute)
        censuses[tp] = censuses.get(tp) or Census.of(census.blueprint, tp)
        if sum(memory(censuses[tp], other, seq_len).values()) <= USABLE * capacity:
            return other
    return None
