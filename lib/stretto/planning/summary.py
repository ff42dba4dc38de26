"""The start-up summary, for a real job and for a dry run."""

import itertools
from collections import Counter
from collections.abc import Sequence

from stretto.config import TrainConfig
from stretto.overlap.pipeline import Stage
from stretto.overlap.split import split
from stretto.planning.estimate import fits, memory
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import GIB
from stretto.planning.length import Length
from stretto.planning.pipeline import PipelinePlan
from stretto.planning.plan import Plan
from stretto.planning.remedy import remedy

INDENT = 11  # columns for the headings
WIDTH = 100  # columns after which a list of fast paths goes on in the next line
LISTED_RANKS = 8  # of a longer pipeline, only the first two and the last are shown


def summary(
    config: TrainConfig, model: ModelFacts, plan: Plan, details: dict[str, str], length: Length | None = None
) -> str:
    """`details` holds further lines by their headings. `length` is None if the data was not read."""
    seq_len = config.data.seq_len
    assert seq_len is not None
    needs = memory(model, plan, seq_len)
    is_provisional = plan.needs_probe and not plan.pipeline  # a pipeline has a line of its own for that
    slices = f"{plan.slices} (a real run measures the best count)" if is_provisional else plan.slices
    lines = {
        "model": _model(model),
        **details,
        "layout": f"{plan.hardware.device}, {_ranks(plan)}, {_engine(plan)}",
        "plan": f"slices {slices}, wire {plan.wire}, {plan.precision}, recompute {plan.recompute}",
        **(_pipeline(model, plan, plan.pipeline, seq_len) if plan.pipeline else {}),
        "unused": _unused(config, plan),
        "on": _paths_on(plan),
        "off": _paths_off(plan),
        "steps": _steps(config, plan, length),
        "rate": _rate(config),
        "memory": f"about {_size(sum(needs.values()))} of {_size(plan.hardware.memory)} a rank: "
        + ", ".join(f"{name} {_size(size)}" for name, size in needs.items()),
        "fits": "yes" if fits(model, plan, seq_len) else _remedy(config, model, plan),
        "run_dir": config.run_dir,
    }
    return "\n".join(
        heading.ljust(INDENT) + text.replace("\n", "\n" + INDENT * " ")
        for heading, text in lines.items()
        if text
    )


def _size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"


def _model(model: ModelFacts) -> str:
    blueprint, shape, counts = model.blueprint, model.blueprint.architecture, model.parameters
    name = blueprint.target or blueprint.pretrained or "new"
    trained = f", {counts.trained:,} trained" if counts.frozen else ""
    return (
        f"{name}, {counts.trained + counts.frozen:,} parameters{trained}, "
        f"{shape.layers} layers of width {shape.hidden_size}"
    ) + "".join(f"\n{note}" for note in blueprint.notes())


def _ranks(plan: Plan) -> str:
    return (f"PP {plan.pp} x " if plan.pp > 1 else "") + f"TP {plan.tp} x DP {plan.replicas}"


def _engine(plan: Plan) -> str:
    engine = "DeepSpeed" if plan.deepspeed else "Stretto's engine"
    offload = " with offload" if plan.offload else ""
    return f"ZeRO-{plan.zero}{offload} on {engine}"


def _pipeline(model: ModelFacts, plan: Plan, pipeline: PipelinePlan, seq_len: int) -> dict[str, str]:
    cuts = split(range(0, plan.micro_batch * seq_len + 1, seq_len), pipeline.slices, pipeline.horizon)
    sizes = [stop - start for start, stop in itertools.pairwise(cuts)]
    lines = {"slices": f"{_span(min(sizes), max(sizes))} {'token' if max(sizes) == 1 else 'tokens'} each"}
    if sizes[0] > 1.1 * sizes[-1] and plan.micro_batch == 1:
        lines["slices"] += ", shorter along the row as attention grows"
    if plan.pp > 1:
        counts = Counter(stage.rank for stage in pipeline.stages).values()
        stages = f"{_span(min(counts), max(counts))} {'stage' if max(counts) == 1 else 'stages'} a rank"
        ranks = [f"rank {rank}: {_held(model, pipeline.stages, rank)}" for rank in range(plan.pp)]
        if len(ranks) > LISTED_RANKS:
            ranks[2:-1] = ["..."]
        lines["pipeline"] = "\n".join([f"{stages}, predicted bubble {pipeline.timeline.bubble:.1%}", *ranks])
    if plan.needs_probe:
        lines["chosen"] = (
            "for typical rates; a real run measures its own, and chooses slices and stages by them"
        )
    return lines


def _unused(config: TrainConfig, plan: Plan) -> str:
    """It is no error, because a sweep over `parallel.pp` may include 1."""
    if plan.pipeline or config.parallel.stages == "auto":
        return ""
    return f"parallel.stages={config.parallel.stages}: there is no pipeline without parallel.pp above 1"


def _span(least: int, most: int) -> str:
    return f"{most:,}" if least == most else f"{least:,} to {most:,}"


def _held(model: ModelFacts, stages: Sequence[Stage], rank: int) -> str:
    """A stage can start or end within a layer, so layers are counted in halves, like marks on a ruler."""
    last = len(model.parts) - 1
    per_layer = (last - 1) / model.blueprint.architecture.layers
    own = [part for stage in stages if stage.rank == rank for part in stage.parts]
    steps = [part - 1 for part in own if 0 < part < last]
    starts, stops = [s for s in steps if s - 1 not in steps], [s + 1 for s in steps if s + 1 not in steps]
    spans = ", ".join(f"{a / per_layer:g}-{b / per_layer:g}" for a, b in zip(starts, stops, strict=True))
    count = f"{len(steps) / per_layer:g} {'layer' if len(steps) == per_layer else 'layers'}"
    return ", ".join(
        filter(None, [(0 in own) * "embedding", spans and f"{count} ({spans})", (last in own) * "head"])
    )


def _steps(config: TrainConfig, plan: Plan, length: Length | None) -> str:
    train = config.train
    count = f"{train.steps:,}" if train.steps else "as many as the data needs,"
    epochs = length.epochs_in_all if length else train.epochs
    passes = ""
    if epochs:
        rounded = round(epochs, 2) if epochs >= 1 else float(f"{epochs:.2g}")
        passes = f" ({rounded:g} {'epoch' if rounded == 1 else 'epochs'})"
    return f"{count} of {train.global_batch} x {config.data.seq_len:,} tokens{passes}, {_micro_batches(plan)}"


def _rate(config: TrainConfig) -> str:
    optim, steps = config.optim, config.train.steps
    if steps and optim.warmup and optim.warmup > steps:
        return f"peak {optim.lr:g}, never reached: optim.warmup={optim.warmup} is longer than the run"
    return (
        f"peak {optim.lr:g}" + (f" at step {optim.warmup:,}" if optim.warmup else "") + f", {optim.schedule}"
    )


def _micro_batches(plan: Plan) -> str:
    batches = "micro-batch" if plan.micro_batches == 1 else "micro-batches"
    rows = "row" if plan.micro_batch == 1 else "rows"
    return f"{plan.micro_batches} {batches} of {plan.micro_batch} {rows} a replica"


def _paths_on(plan: Plan) -> str:
    return _wrapped([path.name for path in plan.fast_paths if path])


def _paths_off(plan: Plan) -> str:
    """The paths are grouped by their reason, which follows each group."""
    names: dict[str, list[str]] = {}
    for path in plan.fast_paths:
        if path.off_because:
            names.setdefault(path.off_because, []).append(path.name)
    return "\n".join(_wrapped([*others, f"{last}: {reason}"]) for reason, (*others, last) in names.items())


def _wrapped(items: list[str]) -> str:
    """A list with commas, whose lines break only between items."""
    lines: list[str] = []
    for item in items:
        if lines and INDENT + len(f"{lines[-1]}, {item},") <= WIDTH:
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    return ",\n".join(lines)


def _remedy(config: TrainConfig, model: ModelFacts, plan: Plan) -> str:
    overrides = remedy(config, model, plan)
    if overrides is None:
        if model.parameters.frozen:
            return "no: use more ranks, or a lower data.seq_len"
        return "no: use more ranks, a lower data.seq_len, or lora.rank"
    return "no, but with " + " ".join(f"{key}={value}".lower() for key, value in overrides.items())
