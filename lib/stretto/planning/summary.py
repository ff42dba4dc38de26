"""The start-up summary, for a real job and for a dry run."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from stretto.config import TrainConfig
from stretto.overlap.pipeline import Stage
from stretto.overlap.split import split
from stretto.planning.advice import Advice, advise
from stretto.planning.estimate import memory
from stretto.planning.facts import ModelFacts
from stretto.planning.formatting import arithmetic, counted, digits, duration, size
from stretto.planning.hardware import Hardware
from stretto.planning.host_memory import host_memory
from stretto.planning.layout import Layout
from stretto.planning.length import Length
from stretto.planning.overrides import as_typed
from stretto.planning.pipeline import PipelinePlan
from stretto.planning.plan import Plan
from stretto.planning.rates import Rates
from stretto.planning.search import Choice

INDENT = 11  # columns for the headings
WIDTH = 100  # columns after which a list goes on in the next line
LISTED_RANKS = 8  # of a longer pipeline, only the first two and the last are shown
NOTABLE = 0.005  # the least share of a step that is listed


def summary(
    config: TrainConfig, choice: Choice, details: dict[str, str], length: Length | None = None
) -> str:
    """`details` holds further lines by their headings. `length` is None if the data was not read."""
    model, plan, seq_len = choice.model, choice.plan, config.data.seq_len
    assert seq_len is not None
    lines = {
        "model": _model(model),
        **details,
        "hardware": _hardware(plan.hardware, choice.rates),
        "layout": f"{plan.hardware.device}, {_ranks(plan)}, {_engine(plan)}",
        "plan": f"slices {plan.slices}, wire {plan.wire}, {plan.precision}, recompute {plan.recompute}",
        **(_pipeline(model, plan, plan.pipeline, seq_len) if plan.pipeline else {}),
        "chosen": _chosen(choice),
        "others": _runners_up(choice),
        "unused": _unused(config, plan),
        "on": _paths_on(plan),
        "off": _paths_off(plan),
        "steps": _steps(config, plan, length),
        "rate": _rate(config),
        "time": _time(config, choice, length),
        "memory": _memory(memory(model, plan, seq_len), plan.hardware.memory, "rank"),
        "host": _host(model, plan),
        "fits": "yes" if choice.fits else _advice(config, choice),
        "run_dir": config.run_dir,
    }
    return "\n".join(
        heading.ljust(INDENT) + text.replace("\n", "\n" + INDENT * " ")
        for heading, text in lines.items()
        if text
    )


def _hardware(hardware: Hardware, rates: Rates) -> str:
    devices = counted(hardware.ranks, "GPU" if hardware.device == "cuda" else "CPU rank")
    nodes = f" in {hardware.nodes:,} nodes" if hardware.nodes > 1 else ""
    matmuls = f"matmuls {arithmetic(max(rates.matmul))} from about {rates.efficient_tokens:,} tokens"
    links = [f"bus {digits(rates.bus.rate / 1e9)} GB/s"] * (hardware.per_node > 1)
    links += [f"network {digits(rates.network.rate / 1e9)} GB/s a node"] * (hardware.nodes > 1)
    return _wrapped([f"{devices}{nodes}: {matmuls}", f"attention {arithmetic(rates.attention)}", *links])


def _chosen(choice: Choice) -> str:
    """As overrides, with which a job gets the same layout on any hardware."""
    overrides = {key: value for key, value in choice.best.layout.overrides().items() if key in choice.chosen}
    return "\n".join(filter(None, [_wrapped(as_typed(overrides), separator=""), *choice.notes]))


def _runners_up(choice: Choice) -> str:
    best = choice.best.time.seconds
    return "\n".join(
        f"{_ranks(layout)}, ZeRO-{layout.zero}, recompute {layout.recompute}: "
        f"{duration(time.seconds)} ({time.seconds / best - 1:+.0%}), {size(needs)}"
        for layout, time, needs in choice.runners_up
    )


def _time(config: TrainConfig, choice: Choice, length: Length | None) -> str:
    assert config.data.seq_len
    time, steps = choice.best.time, config.train.steps
    names = {"exchanges": "waits for exchanges", "replicas": "waits for replicas"}
    shares = [
        f"{names.get(name, name)} {seconds / time.seconds:.0%}"
        for name, seconds in time._asdict().items()
        if seconds > NOTABLE * time.seconds
    ]
    totals = [f"{digits(config.train.global_batch * config.data.seq_len / time.seconds)} tokens/s"]
    if steps and length and length.done:
        totals.append(f"{duration(max(steps - length.done, 0) * time.seconds)} for the remaining steps")
    elif steps:
        totals.append(f"{duration(steps * time.seconds)} for all steps")
    return f"about {duration(time.seconds)} a step: {', '.join(shares)}\n{', '.join(totals)}"


def _memory(needs: dict[str, float], room: float | None, unit: str) -> str:
    total = f"about {size(sum(needs.values()))}" + (f" of {size(room)}" if room else "")
    first, *others = (f"{name} {size(count)}" for name, count in needs.items())
    return ", ".join([f"{total} a {unit}: {first}", *others])


def _host(model: ModelFacts, plan: Plan) -> str:
    """A CPU rank has only one memory."""
    if plan.hardware.device != "cuda":
        return ""
    needs, room = host_memory(model, plan), plan.hardware.host_memory
    warning = "\nthat is more than a node has: use more nodes, or lora.rank"
    return _memory(needs, room, "node") + (warning if room and sum(needs.values()) > room else "")


def _advice(config: TrainConfig, choice: Choice) -> str:
    hardware = choice.plan.hardware

    def in_words(advice: Advice) -> str:
        ranks = f"cluster.ranks={advice.ranks}" if config.dry_run else f"{advice.ranks:,} ranks"
        return " ".join([ranks] * (advice.ranks != hardware.ranks) + as_typed(advice.overrides))

    found = advise(config, choice.model.blueprint, hardware, choice.rates)
    if not found:
        return "no, nor with more ranks, shorter rows or LoRA: it needs devices with more memory"
    return "no, but with " + "\nor with ".join(map(in_words, found))


def _model(model: ModelFacts) -> str:
    blueprint, shape, counts = model.blueprint, model.blueprint.architecture, model.parameters
    name = blueprint.target or blueprint.pretrained or "new"
    trained = f", {counts.trained:,} trained" if counts.frozen else ""
    return (
        f"{name}, {counts.trained + counts.frozen:,} parameters{trained}, "
        f"{shape.layers} layers of width {shape.hidden_size}"
    ) + "".join(f"\n{note}" for note in blueprint.notes())


def _ranks(plan: Plan | Layout) -> str:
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
    return lines


def _unused(config: TrainConfig, plan: Plan) -> str:
    """It is no error, because a sweep over `parallel.pp` may include 1."""
    if plan.pipeline or config.parallel.stages == "auto":
        return ""
    return f"parallel.stages={config.parallel.stages}: there is no pipeline without parallel.pp above 1"


def _span(least: int, most: int) -> str:
    return f"{most:,}" if least == most else f"{least:,} to {most:,}"


def _held(model: ModelFacts, stages: Sequence[Stage], rank: int) -> str:
    """A stage can start or end within a layer, so each step counts as its share, like a mark on a ruler."""
    last = len(model.parts) - 1
    marks = np.append(0, np.cumsum(1 / np.bincount(model.layers)[model.layers]))  # before each step
    own = [part for stage in stages if stage.rank == rank for part in stage.parts]
    steps = [part - 1 for part in own if 0 < part < last]
    starts, stops = [s for s in steps if s - 1 not in steps], [s + 1 for s in steps if s + 1 not in steps]
    spans = ", ".join(
        f"{a:g}-{b:g}" for a, b in zip(marks[starts].round(1), marks[stops].round(1), strict=True)
    )
    layers = round(float(marks[stops].sum() - marks[starts].sum()), 1)
    count = f"{layers:g} {'layer' if layers == 1 else 'layers'}"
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
    batches = counted(plan.micro_batches, "micro-batch", "micro-batches")
    return f"{batches} of {counted(plan.micro_batch, 'row')} a replica"


def _paths_on(plan: Plan) -> str:
    return _wrapped([path.name for path in plan.fast_paths if path])


def _paths_off(plan: Plan) -> str:
    """The paths are grouped by their reason, which follows each group."""
    names: dict[str, list[str]] = {}
    for path in plan.fast_paths:
        if path.off_because:
            names.setdefault(path.off_because, []).append(path.name)
    return "\n".join(_wrapped([*others, f"{last}: {reason}"]) for reason, (*others, last) in names.items())


def _wrapped(items: list[str], separator: str = ",") -> str:
    """A list whose lines break only between items."""
    lines: list[str] = []
    for item in items:
        if lines and INDENT + len(f"{lines[-1]}{separator} {item}{separator}") <= WIDTH:
            lines[-1] += f"{separator} {item}"
        else:
            lines.append(item)
    return f"{separator}\n".join(lines)
