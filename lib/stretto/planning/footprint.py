"""The memory that one rank needs for its parameters, and for each piece of a pass."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from stretto.models.config import GPTConfig
from stretto.ops.attention_tiles import TILE
from stretto.ops.cross_entropy import CUDA_ALIGNMENT, chunk_rows
from stretto.planning.facts import ModelFacts, PartFacts, StepShape
from stretto.planning.sublayers import Attending

if TYPE_CHECKING:  # making a plan needs these figures
    from stretto.planning.plan import Plan


def state(plan: "Plan", trained: float, frozen: float) -> dict[str, float]:
    """Bytes for so many local parameters, by what they hold."""
    size = plan.dtype.itemsize

    def share(stage: int) -> float:
        """The part that one replica holds of the state that ZeRO divides from `stage` on."""
        return 1 / plan.replicas if plan.zero >= stage else 1

    # In Stretto's engine fp32 weights are their own masters. DeepSpeed always keeps a copy.
    masters = 0 if size == 4 and not plan.deepspeed else 4
    # Over Gloo, a reduce-scatter receives the other replicas' terms before it adds them.
    inboxes = 1 - share(1) if plan.hardware.device == "cpu" and not plan.deepspeed else 0
    needs = {
        "weights": size * (trained + frozen) * share(3),
        "gradients": 4 * trained * (share(2) + inboxes),
        "optimizer": 0
        if plan.offload and plan.hardware.device != "cpu"
        else (8 + masters) * trained * share(1),
    }
    if plan.hardware.device == "cpu":  # replicas share the saving, and copy what they save
        needs["checkpoint"] = (12 * trained + size * frozen) / plan.replicas
    return needs


def head_size(shape: GPTConfig, plan: "Plan") -> float:
    return shape.vocab_size / plan.tp * shape.hidden_size


def head_values(model: ModelFacts, plan: "Plan", tokens: int, slices: int) -> tuple[float, float]:
    """Values that the head holds from forward to backward, and the most that it adds for a moment."""
    shape, cuda = model.blueprint.architecture, plan.hardware.device == "cuda"
    weight, wide = head_size(shape, plan), 4 / plan.dtype.itemsize  # an fp32 value counts as this many
    in_slice = math.ceil(tokens / slices)
    if not plan.fused_head:  # autograd keeps two copies of all logits in fp32, and works on one of a slice's
        row = wide * shape.vocab_size / plan.tp
        return 2 * tokens * row, in_slice * row + (weight if model.trains_head else 0)
    rows = chunk_rows(cuda, shape.vocab_size if plan.tp == 1 else None)
    logits = min(in_slice, rows) * shape.vocab_size / plan.tp
    # In a group, the next chunk's logits are made while this one's statistics travel.
    passing = logits * (2 if plan.tp > 1 and in_slice > rows else 1)
    if cuda and not plan.triton:  # the plain softmax works on copies in fp32
        passing += logits * (wide if wide == 1 else 2 * wide)
    if cuda and shape.vocab_size % CUDA_ALIGNMENT:  # a padded copy of the weight
        passing += weight
    if not model.trains_head:
        return 0, passing
    if cuda and wide > 1 and not plan.matmul_accumulation:  # the product, before it is added
        passing += weight
    if plan.deferred_gradients:  # the gradient goes straight to the sums
        return 0, passing
    # Each slice keeps a gradient of its own in fp32. On a GPU, backward scales it into a copy.
    return slices * wide * weight, max(passing, weight if cuda else 0)


def kept_values(model: ModelFacts, plan: "Plan", recompute: str) -> np.ndarray:
    """By part, the values that it keeps for each token until backward."""
    hidden = model.blueprint.architecture.hidden_size

    def of(step: StepShape) -> float:
        inputs = hidden * (1 if plan.tp == 1 else 1 + 1 / plan.tp)  # and the stream's shard
        if step.has_post_norm and (plan.tp > 1 or recompute not in ("cheap", "full")):
            inputs += hidden / plan.tp  # in a group the exchange applies it, and is never recomputed
        if recompute == "full":
            return inputs + step.total(lambda each: each.always_kept)
        if recompute == "cheap":  # the compiler drops each sublayer's own result
            return inputs + step.total(lambda each: each.costly + (0 if plan.compilation else hidden))
        normed = hidden if plan.tp == 1 and step.has_norm else 0
        within = step.total(lambda each: each.costly + each.cheap + (0 if plan.compilation else each.unfused))
        on_gpu = step.total(lambda each: each.on_gpu) if plan.hardware.device == "cuda" else 0
        return inputs + normed + within + on_gpu

    return model.by_part(of)


def backward_values(model: ModelFacts, plan: "Plan") -> np.ndarray:
    """By part, the most that its backward adds for each token: gradients, and whatever it recomputes."""
    whole = kept_values(model, plan, "none")
    blocks = np.bincount(model.layers, whole[1:-1])
    gradients = np.concatenate([[blocks.min()], blocks[model.layers], [blocks.min()]]) / 2
    in_kernels = model.by_part(lambda step: step.total(lambda each: each.in_backward))
    return gradients + whole - kept_values(model, plan, plan.recompute) + in_kernels


def with_attention(
    values: np.ndarray, parts: Iterable[PartFacts], plan: "Plan", queries: np.ndarray, keys: np.ndarray
) -> float:
    """The most of backward's `values`, or of half of them beside the workspace of these parts' attention."""
    kinds = filter(None, {each.attending for part in parts for each in part.shape.sublayers})
    return float(np.max([values, *(_workspace(sizes, plan, queries, keys) + values / 2 for sizes in kinds)]))


def _workspace(sizes: Attending, plan: "Plan", queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The values that attention's backward needs for a moment, for a slice that sees so many keys."""
    heads, q, kv, wide = sizes.heads, sizes.queries, sizes.keys, 4 / plan.dtype.itemsize
    for_key: np.ndarray | float = 4 * kv  # the earlier keys and values joined to its own, and their gradients
    if plan.fused_attention and plan.hardware.device == "cuda":
        # Flash attention makes those gradients for every query head before it sums each group's.
        return keys * (for_key + (2 * q if q > kv else 0)) + queries * wide * q
    # Elsewhere a tile of queries runs at a time, and the tiles' gradients are summed in fp32.
    for_key += 2 * wide * kv
    if not plan.fused_attention:  # five tensors of a tile's scores
        for_key += 5 * wide * np.minimum(queries, TILE) * heads
    return keys * for_key


def weight_gradient_values(model: ModelFacts, plan: "Plan") -> float:
    """Of the largest matrix of a block, if its gradient exists on its own before it joins the sum."""
    is_rounded = plan.hardware.device == "cuda" and plan.dtype.itemsize < 4 and not plan.matmul_accumulation
    sizes = model.by_part(lambda step: max((each.matrix for each in step.sublayers), default=0))
    return float(sizes.max()) if is_rounded or not plan.deferred_gradients else 0


def defers_in_stages(plan: "Plan") -> bool:
    """Whether weight gradients are actions of their own. Their factors would undo full recomputation."""
    return bool(plan.deferred_gradients) and plan.recompute != "full"
