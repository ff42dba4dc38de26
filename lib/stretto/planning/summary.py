"""The start-up summary, for a real job and for a dry run."""

from stretto.config import TrainConfig
from stretto.planning.estimate import fits, memory, remedy
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import GIB
from stretto.planning.length import Length
from stretto.planning.plan import Plan

INDENT = 11  # columns for the headings
WIDTH = 100  # columns after which a list of fast paths goes on in the next line


def summary(
    config: TrainConfig, model: ModelFacts, plan: Plan, details: dict[str, str], length: Length | None = None
) -> str:
    """`details` holds further lines by their headings. `length` is None if the data was not read."""
    seq_len = config.data.seq_len
    assert seq_len is not None
    needs = memory(model, plan, seq_len)
    slices = f"{plan.slices} (a real run measures the best count)" if plan.needs_probe else plan.slices
    lines = {
        "model": _model(model),
        **details,
        "layout": f"{plan.hardware.device}, {_ranks(plan)}, {_engine(plan)}",
        "plan": f"slices {slices}, wire {plan.wire}, {plan.precision}, recompute {plan.recompute}",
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
        return "no: use more ranks, a lower data.seq_len, or lora.rank"
    return "no, but with " + " ".join(f"{key}={value}".lower() for key, value in overrides.items())
