"""What a job on GPUs needs of its nodes' own memory."""

from collections import Counter

from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import GIB
from stretto.planning.plan import Plan

PROCESS = 4 * GIB  # an allowance for Python, CUDA's libraries and the compiler's workers


def host_memory(model: ModelFacts, plan: Plan) -> dict[str, float]:
    """Bytes on the fullest node, by what they hold."""
    by_stage = [_of_rank(model, plan, rank) for rank in range(plan.pp)]
    ranks, per_node = plan.hardware.ranks, plan.hardware.per_node
    nodes: list[dict[str, float]] = []
    # Nodes that lie within one pipeline rank are alike, so those at its two ends stand for all.
    starts = range(0, ranks, ranks // plan.pp)
    for node in {(start + shift) % ranks // per_node for start in starts for shift in (0, -1, per_node)}:
        members = range(node * per_node, min((node + 1) * per_node, ranks))
        counts = Counter(rank * plan.pp // ranks for rank in members)
        nodes.append({key: sum(by_stage[s][key] * n for s, n in counts.items()) for key in by_stage[0]})
    fullest = max(nodes, key=lambda needs: sum(needs.values()))
    return {key: size for key, size in fullest.items() if size}


def _of_rank(model: ModelFacts, plan: Plan, pipeline_rank: int) -> dict[str, float]:
    counts = model.parameters
    trained, frozen = counts.local_trained, counts.local_frozen
    if plan.pipeline:
        stages = [stage for stage in plan.pipeline.stages if stage.rank == pipeline_rank]
        parts = [model.parts[index] for stage in stages for index in stage.parts]
        trained, frozen = sum(p.local_trained for p in parts), sum(p.local_frozen for p in parts)
    return {
        # Replicas share the saving: fp32 weights and both moments, and frozen weights as they are.
        "checkpoint copies": (12 * trained + plan.dtype.itemsize * frozen) / plan.replicas,
        # The same three, and the gradient.
        "offloaded optimizer": plan.offload * 16 * trained / plan.replicas,
        # A user's class is built in fp32 on the CPU, with all of its stages.
        "your class's start": bool(model.blueprint.target) * 4 * (counts.local_trained + counts.local_frozen),
        "processes": PROCESS,
    }
