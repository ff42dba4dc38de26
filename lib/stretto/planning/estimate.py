"""What a job will cost in arithmetic and in memory, worked out without running it."""

import itertools
from collections.abc import Sequence
from typing import Any

from stretto.config import TrainConfig
from stretto.errors import StrettoError
from stretto.planning.facts import ModelFacts
from stretto.planning.footprint import USABLE, backward_values, block_values, head_size, head_values, state
from stretto.planning.overrides import overridden
from stretto.planning.plan import Plan, make_plan

RANKS_IN_A_NODE = 8  # no advice takes tensor parallelism further


def flops_per_token(model: ModelFacts, seq_len: int) -> float:
    """The cost of a step without recomputation, if every row is one document and every token a target."""
    shape, counts = model.blueprint.architecture, model.parameters
    assert shape.head_size
    rows = (not shape.tied) * shape.vocab_size + (shape.positions == "learned") * shape.max_positions
    looked_up = rows * shape.hidden_size * (4 if counts.frozen else 6)
    reach = min(seq_len, shape.window or seq_len)
    keys = reach * (1 - reach / (2 * seq_len))  # that a query sees on average
    attention = 12 * shape.layers * shape.heads * shape.head_size * keys
    return 6 * counts.trained + 4 * counts.frozen - looked_up + attention


def memory(model: ModelFacts, plan: Plan, seq_len: int) -> dict[str, float]:
    """Bytes on the fullest rank's device at the peak of a step, by what they hold."""
    return max(memory_by_rank(model, plan, seq_len), key=lambda needs: sum(needs.values()))


def memory_by_rank(model: ModelFacts, plan: Plan, seq_len: int) -> Sequence[dict[str, float]]:
    """The same for each rank of the pipeline, which may be one."""
    if plan.pipeline:
        return plan.pipeline.memory
    counts, values = model.parameters, _activations(model, plan, plan.micro_batch * seq_len)
    return [
        state(plan, counts.local_trained, counts.local_frozen) | {"activations": plan.dtype.itemsize * values}
    ]


def fits(model: ModelFacts, plan: Plan, seq_len: int) -> bool:
    return sum(memory(model, plan, seq_len).values()) <= USABLE * plan.hardware.memory


def _activations(model: ModelFacts, plan: Plan, tokens: int) -> float:
    """Values that the forward pass keeps, and the most that the head or one block's backward adds to them."""
    shape = model.blueprint.architecture
    kept = shape.layers * block_values(shape, plan, plan.recompute) + 3 * shape.hidden_size
    in_backward = tokens * backward_values(shape, plan)
    held, passing = head_values(model, plan, tokens, plan.slices)
    weight = head_size(shape, plan)
    waiting = weight if held and shape.tied else 0  # the head's gradient, for the embedding's
    # Backward ends with the embedding's gradient, when the activations are gone.
    at_end = waiting + (0 if model.parameters.frozen or plan.sparse_embedding else weight)
    return max(tokens * kept + max(held + passing, waiting + in_backward), at_end)


def remedy(config: TrainConfig, model: ModelFacts, plan: Plan) -> dict[str, Any] | None:
    """The overrides of the nearest job that fits the same hardware, if there is one."""
    assert config.data.seq_len
    hardware, most = plan.hardware, config.train.micro_batch
    # Later choices cost less speed, so they vary first. Each list starts with the job's present value.
    choices: dict[str, list[Any]] = {
        "parallel.offload": [plan.offload, True],
        "train.recompute": [plan.recompute, "full"] if "recompute" in model.options else [plan.recompute],
        "parallel.zero": list(range(plan.zero, 4)),
        "parallel.tp": [
            tp for tp in range(plan.tp, max(plan.tp, RANKS_IN_A_NODE) + 1) if hardware.ranks % tp == 0
        ],
        "train.micro_batch": [most >> halvings for halvings in range(most.bit_length())],
    }
    models = {plan.tp: model}
    for values in itertools.product(*choices.values()):
        overrides = {key: new for key, new in zip(choices, values, strict=True) if new != choices[key][0]}
        other = overridden(config, overrides)
        tp = other.parallel.tp
        try:
            if tp not in models:
                models[tp] = ModelFacts.of(model.blueprint, tp)
            other_plan = make_plan(other, models[tp], hardware)
        except StrettoError:
            continue  # a job that would be refused is no remedy
        if fits(models[tp], other_plan, config.data.seq_len):
            return dict(sorted(overrides.items()))
    return None
