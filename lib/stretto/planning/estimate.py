"""What a job will cost in arithmetic and in memory, worked out without running it."""

from collections.abc import Sequence

import numpy as np

from stretto.planning import footprint
from stretto.planning.facts import ModelFacts
from stretto.planning.footprint import backward_values, head_size, head_values, kept_values, with_attention
from stretto.planning.plan import Plan
from stretto.planning.unit_sizes import pairs_in_row


def flops_per_token(model: ModelFacts, seq_len: int) -> float:
    """The cost of a step without recomputation, if every row is one document and every token a target."""
    shape, counts = model.blueprint.architecture, model.parameters
    rows = (not shape.tied) * shape.vocab_size + (shape.positions == "learned") * shape.max_positions
    tables = rows * shape.hidden_size + shape.vocab_size * sum(s.embedding_size for s in shape.all_layers())
    looked_up = tables * (4 if counts.frozen else 6)
    mixing = sum(
        steps.attention * pairs_in_row(seq_len, steps.window) / seq_len + steps.recurrence
        for steps in model.in_steps
    )
    return float(6 * counts.trained + 4 * counts.frozen - looked_up + 6 * mixing)


def memory(model: ModelFacts, plan: Plan, seq_len: int) -> dict[str, float]:
    """Bytes on the fullest rank's device at the peak of a step, by what they hold."""
    return max(memory_by_rank(model, plan, seq_len), key=lambda needs: sum(needs.values()))


def memory_by_rank(model: ModelFacts, plan: Plan, seq_len: int) -> Sequence[dict[str, float]]:
    """The same for each rank of the pipeline, which may be one."""
    if plan.pipeline:
        return plan.pipeline.memory
    counts, values = model.parameters, _activations(model, plan, seq_len)
    needs = footprint.state(plan, counts.local_trained, counts.local_frozen)
    needs["activations"] = plan.dtype.itemsize * values
    return [needs | {"buffers": _deepspeed_buffers(model, plan)} if plan.deepspeed else needs]


def fits_whole(model: ModelFacts, plan: Plan) -> bool:
    """Whether a rank has room between steps for all the weights that ZeRO stage 3 divides."""
    trained, frozen = model.parameters.local_trained, model.parameters.local_frozen
    needs = sum(footprint.state(plan, trained, frozen).values()) + plan.dtype.itemsize * (trained + frozen)
    return plan.zero < 3 or needs <= plan.hardware.usable


def _deepspeed_buffers(model: ModelFacts, plan: Plan) -> float:
    """Bytes. It moves the embedding, a block or the head as a whole."""
    parts = model.local_parameters
    blocks = [np.bincount(model.layers, counts[1:-1]) for counts in parts]
    units = np.hstack([parts[:, [0, -1]], blocks]).T
    # A gradient is widened before it is summed. Stage 3 holds two units, and a copy while it gathers one.
    second, largest = np.sort(units.sum(1))[-2:]
    return float(4 * units[:, 0].max() + (plan.zero == 3) * plan.dtype.itemsize * (2 * largest + second))


def _activations(model: ModelFacts, plan: Plan, seq_len: int) -> float:
    """Values that the forward pass keeps, and the most that the head or one block's backward adds to them."""
    shape, tokens = model.blueprint.architecture, plan.micro_batch * seq_len
    kept = tokens * (kept_values(model, plan, plan.recompute).sum() + 3 * shape.hidden_size)
    kept += tokens * 2 * max(part.carried for part in model.parts)  # with their gradients
    kept += plan.slices * model.states.sum() * 4 / plan.dtype.itemsize
    in_backward = tokens * backward_values(model, plan).max()
    if not plan.fused_attention:  # a slice's rows share each tile of scores
        in_slice = np.array(tokens / plan.slices)
        in_backward = with_attention(in_backward, model.parts, plan, in_slice, np.maximum(in_slice, seq_len))
    held, passing = head_values(model, plan, tokens, plan.slices)
    weight = head_size(shape, plan)
    waiting = weight if held and shape.tied else 0  # the head's gradient, for the embedding's
    # Backward ends with the embedding's gradient, when the activations are gone.
    at_end = waiting + (weight if model.trains_embedding and not plan.sparse_embedding else 0)
    return float(max(kept + max(held + passing, waiting + in_backward), at_end))
