"""What a job will cost in arithmetic and in memory, worked out without running it."""

import itertools
import math
from typing import Any

from stretto.config import TrainConfig
from stretto.errors import StrettoError
from stretto.models.config import GPTConfig
from stretto.nn.linear import deal_heads
from stretto.ops.cross_entropy import CUDA_ALIGNMENT, chunk_rows
from stretto.planning.facts import ModelFacts
from stretto.planning.overrides import overridden
from stretto.planning.plan import Plan, make_plan

USABLE = 0.9  # of a device's memory; the rest goes to the driver, NCCL and fragmentation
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
    size, trained = plan.dtype.itemsize, model.parameters.local_trained

    def share(stage: int) -> float:
        """The part that one replica holds of the state that ZeRO divides from `stage` on."""
        return 1 / plan.replicas if plan.zero >= stage else 1

    # In Stretto's engine fp32 weights are their own masters. DeepSpeed always keeps a copy.
    masters = 0 if size == 4 and not plan.deepspeed else 4
    # Over Gloo, a reduce-scatter receives the other replicas' terms before it adds them.
    inboxes = 1 - share(1) if plan.hardware.device == "cpu" and not plan.deepspeed else 0
    return {
        "weights": size * (trained + model.parameters.local_frozen) * share(3),
        "gradients": 4 * trained * (share(2) + inboxes),
        "optimizer": 0 if plan.offload else (8 + masters) * trained * share(1),
        "activations": size * _activations(model, plan, plan.micro_batch * seq_len),
    }


def fits(model: ModelFacts, plan: Plan, seq_len: int) -> bool:
    return sum(memory(model, plan, seq_len).values()) <= USABLE * plan.hardware.memory


def _activations(model: ModelFacts, plan: Plan, tokens: int) -> float:
    """Values that the forward pass keeps, and the most that the head or one block's backward adds to them."""
    shape = model.blueprint.architecture
    kept = shape.layers * _block(shape, plan, plan.recompute) + 3 * shape.hidden_size
    in_backward = tokens * _block(shape, plan, "none") * (0.5 if plan.recompute == "none" else 0.75)
    held, passing = _head(model, plan, tokens)
    weight = _head_size(shape, plan)
    waiting = weight if held and shape.tied else 0  # the head's gradient, for the embedding's
    # Backward ends with the embedding's gradient, when the activations are gone.
    at_end = waiting + (0 if model.parameters.frozen or plan.sparse_embedding else weight)
    return max(tokens * kept + max(held + passing, waiting + in_backward), at_end)


def _head_size(shape: GPTConfig, plan: Plan) -> float:
    return shape.vocab_size / plan.tp * shape.hidden_size


def _head(model: ModelFacts, plan: Plan, tokens: int) -> tuple[float, float]:
    """Values that the head holds from forward to backward, and the most that it adds for a moment."""
    shape, cuda = model.blueprint.architecture, plan.hardware.device == "cuda"
    weight, wide = _head_size(shape, plan), 4 / plan.dtype.itemsize  # an fp32 value counts as this many
    in_slice = math.ceil(tokens / plan.slices)
    if not plan.fused_head:  # autograd keeps two copies of all logits in fp32, and works on one of a slice's
        row = wide * shape.vocab_size / plan.tp
        return 2 * tokens * row, in_slice * row + (0 if model.parameters.frozen else weight)
    rows = chunk_rows(cuda, shape.vocab_size if plan.tp == 1 else None)
    logits = min(in_slice, rows) * shape.vocab_size / plan.tp
    # In a group, the next chunk's logits are made while this one's statistics travel.
    passing = logits * (2 if plan.tp > 1 and in_slice > rows else 1)
    if cuda and not plan.triton:  # the plain softmax works on copies in fp32
        passing += logits * (wide if wide == 1 else 2 * wide)
    if cuda and shape.vocab_size % CUDA_ALIGNMENT:  # a padded copy of the weight
        passing += weight
    if model.parameters.frozen:
        return 0, passing
    if cuda and wide > 1 and not plan.matmul_accumulation:  # the product, before it is added
        passing += weight
    if plan.deferred_gradients:  # the gradient goes straight to the sums
        return 0, passing
    # Each slice keeps a gradient of its own in fp32. On a GPU, backward scales it into a copy.
    return plan.slices * wide * weight, max(passing, weight if cuda else 0)


def _block(shape: GPTConfig, plan: Plan, recompute: str) -> float:
    """The values that one block keeps for each token."""
    assert shape.kv_heads and shape.head_size and shape.ffn_size
    q, kv = (len(heads) * shape.head_size for heads in deal_heads(shape.heads, shape.kv_heads, plan.tp)[0])
    hidden, inner = shape.hidden_size, shape.ffn_size / plan.tp
    steps = 2 if shape.block == "sequential" else 1
    inputs = steps * hidden * (1 if plan.tp == 1 else 1 + 1 / plan.tp)  # and the stream's shard
    matmul_results = 2 * q + 2 * kv + (1 + shape.gated) * inner
    if recompute == "full":
        return inputs
    if recompute == "cheap":
        return inputs + matmul_results + (0 if plan.compilation else 2 * hidden)
    normed = steps * hidden if plan.tp == 1 else 0
    unnormed = shape.qk_norm * (q + kv)
    unfused = 0 if plan.compilation else shape.gated * inner  # the gate's activation, as a tensor of its own
    return inputs + normed + matmul_results + inner + unnormed + unfused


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
