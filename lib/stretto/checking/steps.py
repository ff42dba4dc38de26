"""Training steps of the sample on the job's engine, against the plain route."""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.checking.bench import Bench, Finding
from stretto.checking.hazards import hold_up, late_exchanges, late_messages, poison_gpu
from stretto.checking.reference import LOSS, Reference, build_sample, draw_batches, name_of
from stretto.checking.tolerance import FLOORS, Difference, Results, compare, compare_all
from stretto.comm.mesh import host_sum
from stretto.config import OptimConfig
from stretto.data import Batch
from stretto.planning.plan import engine_options
from stretto.training.engines import Engine, build_engine
from stretto.training.graphs import WARM_UP

RATE = 0.05
# Without momentum or clipping, Adam's first moment is the gradient, and every engine shows that.
OPTIM = OptimConfig(lr=RATE, betas=[0.0, 0.0], eps=1e-6, weight_decay=0.0, clip=0.0)
LATE_REPLICA = 0.05  # seconds
DRAWS = 200  # in search of a batch that has the reference's static shapes


def step(bench: Bench) -> Iterator[Finding]:
    """Warm up on other weights and other data, and then take the reference's step.

    Whatever is left over from the warm-up is then wrong: a graph's input, a sum, weights not yet gathered.
    """
    plan, reference = bench.job.plan, Reference.of(bench)
    if bench.device.type == "cuda":
        poison_gpu(bench.device)
    model = build_sample(
        bench,
        slices=plan.slices,
        wire=plan.wire,
        recompute="none" if plan.recompute == "slice" else plan.recompute,
        compiled=bool(plan.compilation),
        fp8=plan.precision == "fp8",
        sparse_embedding=plan.sparse_embedding and not bench.job.shape.tied,
    )
    options: dict[str, Any] = engine_options(plan) | {"pipeline": bench.pipeline}
    engine = build_engine(model, reference.fill, bench.mesh, OPTIM, **options)
    _restart(engine, -0.5)
    others = _batches_like(reference.batches, model, bench) if plan.graphs else draw_batches(bench)
    for _ in range(WARM_UP + 1 if plan.graphs else 1):
        engine.accumulate(others, 2 * reference.scale)
        engine.step(0.0)
    graphs: Any = getattr(engine, "graphs", None)
    if plan.graphs and graphs.training.has_room is False:
        yield "CUDA graphs were not tried: the GPU has no room for them, so training will have none either"
    elif plan.graphs and not graphs.training.graphs:
        yield Difference("no graph was captured", math.inf, 1.0)
    elif plan.graphs:
        yield from _replay_whole_rows(engine, reference)
    _restart(engine, -2.0)
    if bench.mesh.replica % 2:  # the others' collectives then end late, so that a missing wait shows
        time.sleep(LATE_REPLICA)
        hold_up(bench.device, LATE_REPLICA)
    with late_exchanges() if plan.exchange_overlap and not plan.graphs else nullcontext(), late_messages():
        loss = engine.accumulate(reference.batches, reference.scale)
    if bench.mesh.pp_group is not None:
        dist.all_reduce(loss, group=bench.mesh.pp_group)
    norm = engine.step(RATE)
    grads = _whole(engine, "exp_avg")
    found = {LOSS: loss} | {f"gradient of {name}": grad for name, grad in grads.items()}
    yield from compare_all(found, reference.plain, reference.exact, FLOORS[plan.dtype])
    yield from _compare_update(engine, reference.weights, grads, norm)
    engine.release()


def _replay_whole_rows(engine: Engine, reference: Reference) -> Iterator[Difference]:
    """Rows of one document, all of it targets, have graphs and kernels of their own, such as cuDNN's."""
    batches, results = [], []
    for ids in (batch.ids for batch in reference.batches):
        batches.append(Batch(ids, ids, torch.arange(0, ids.numel() + 1, ids.shape[1])))
    for _ in range(WARM_UP + 1):
        loss = engine.accumulate(batches, reference.scale)
        results.append({"loss": loss, "norm of the gradient": engine.step(0.0)})
    plain, replayed = results[0], results[-1]
    for what, value in plain.items():
        yield from compare(f"{what} of whole rows", replayed[what], value, value, FLOORS[engine.dtype])


def _restart(engine: Engine, factor: float) -> None:
    """Scale the weights, and clear the moments: a kernel's `v += g * g - v` would round a small `g` away."""
    for partition in engine.partitions:
        partition.master.mul_(factor)
        partition.exp_avg.zero_()
        partition.exp_avg_sq.zero_()
    engine.publish()


def _batches_like(batches: list[Batch], model: Any, bench: Bench) -> list[Batch]:
    """Other tokens, documents and targets, which fit the same graph."""

    def shapes(step: list[Batch]) -> list[int]:
        by_batch = [model.static_shapes(batch.labels, batch.offsets) for batch in step]
        return [max(sizes) for sizes in zip(*by_batch, strict=True)]

    for _ in range(DRAWS):
        if shapes(others := draw_batches(bench)) == shapes(batches):
            return others
    return [Batch(new.ids, old.labels, old.offsets) for new, old in zip(others, batches, strict=True)]


def _whole(engine: Engine, kind: str) -> Results:
    """That kind of state for each trained parameter of this rank, with the other replicas' parts of it."""
    mesh, views, found = engine.mesh, [view for view in engine.views() if view.kind == kind], {}
    for shard in (shard for shard in engine.shards if shard.parameter.requires_grad):
        own = [
            (slice(view.start, view.start + len(view.values)), view.values)
            for view in views
            if view.shard.parameter is shard.parameter
        ]
        values = torch.full((math.prod(shard.local_shape),), -math.inf, device=mesh.device)
        for place, part in own:
            values[place] = part
        if mesh.dp_group is not None:
            dist.all_reduce(values, dist.ReduceOp.MAX, mesh.dp_group)
            for place, part in own:  # another replica's copy must not cover a fault in this one's
                values[place] = part
        found[name_of(shard)] = values.view(shard.local_shape)
    return found


def _compare_update(engine: Engine, before: Results, grads: Results, norm: Tensor) -> Iterator[Difference]:
    """The norm and the new weights must follow from the engine's own gradients."""
    squares = 0.0
    with engine.whole():
        for shard in (shard for shard in engine.shards if shard.parameter.requires_grad):
            name, weight = name_of(shard), shard.parameter.detach()
            grad = grads[name]
            squares += shard.owner * float(grad.square().sum())
            exact = before[name] - RATE * grad / (grad.abs() + OPTIM.eps)
            yield from compare(f"updated {name}", weight, exact.to(weight.dtype), exact, FLOORS[weight.dtype])
    expected = norm.new_tensor(math.sqrt(host_sum(engine.mesh, squares)[0] / engine.mesh.replicas))
    yield from compare("norm of the gradient", norm, expected, expected, 1e-3)
