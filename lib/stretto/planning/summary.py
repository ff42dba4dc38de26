"""The start-up summary, for a real job and for one that is only planned."""

import os

from stretto.config import TrainConfig
from stretto.data import load_tokenizer
from stretto.errors import StrettoError
from stretto.planning.blueprint import Blueprint
from stretto.planning.estimate import Census, memory, remedy
from stretto.planning.plan import Layout, choose_slices
from stretto.runtime.launch import choose_device
from stretto.runtime.meter import device_memory
from stretto.runtime.progress import announce

GIB = 2**30
ADVISED = ("parallel.tp", "parallel.zero", "parallel.offload", "train.micro_batch", "train.recompute")


def summary(
    config: TrainConfig, layout: Layout, census: Census, slices: int, capacity: float, data: dict[str, str]
) -> str:
    """`capacity` is a rank's memory in bytes, and `data` holds further lines by their headings."""
    train, seq_len = config.train, config.data.seq_len
    engine = f"DeepSpeed ZeRO-{layout.zero}" if layout.zero else "plain PyTorch"
    needs = memory(census, layout, seq_len)
    lines = {
        "model": _model(census),
        **data,
        "layout": f"{layout.device}, TP {layout.tp} x DP {layout.replicas}, {engine}"
        + layout.offload * " with offload",
        "plan": f"slices {slices}, wire {layout.wire}, {layout.precision}, "
        f"{'compiled' if layout.compiled else 'eager'}, recompute {layout.recompute}",
        "steps": f"{train.steps:,} of {train.global_batch} x {seq_len:,} tokens, "
        f"at most {layout.micro_batch} rows a pass, peak rate {config.optim.lr:g}",
        "memory": f"about {_size(sum(needs.values()))} of {_size(capacity)} a rank: "
        + ", ".join(f"{name} {_size(size)}" for name, size in needs.items()),
        "fits": _verdict(layout, remedy(census, layout, seq_len, capacity)),
        "run_dir": config.run_dir,
    }
    return "\n".join(
        heading.ljust(11) + text.replace("\n", "\n" + 11 * " ") for heading, text in lines.items()
    )


def _size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"


def _model(census: Census) -> str:
    blueprint, shape = census.blueprint, census.blueprint.architecture
    name = blueprint.target or blueprint.pretrained or "new"
    trained = f", {census.trained:,} trained" if census.frozen else ""
    return (
        f"{name}, {census.trained + census.frozen:,} parameters{trained}, "
        f"{shape.layers} layers of width {shape.hidden_size}"
    )


def _verdict(layout: Layout, fitting: Layout | None) -> str:
    if fitting == layout:
        return "yes"
    if fitting is None:
        return "no: use more ranks, a lower data.seq_len, or lora.rank"
    values = {key: [getattr(each, key.partition(".")[2]) for each in (layout, fitting)] for key in ADVISED}
    return "no, but with " + " ".join(
        f"{key}={new}".lower() for key, (old, new) in values.items() if new != old
    )


def dry_run(config: TrainConfig) -> None:
    """Print the summary of the job on the `cluster`. It reads no data or weights, and writes nothing."""
    cluster = config.cluster
    if cluster.gpu_gib is None:
        if config.device == "cuda" and choose_device("auto").type != "cuda":
            raise StrettoError("There is no GPU here to plan for. Give its memory, as in cluster.gpu_gib=80.")
        device = choose_device(config.device)
        kind, capacity = device.type, float(device_memory(device))
    else:
        kind, capacity = "cuda", cluster.gpu_gib * GIB
    layout = Layout.of(config, kind, cluster.ranks or int(os.environ.get("WORLD_SIZE", config.parallel.tp)))
    census = Census.of(Blueprint.of(config, load_tokenizer(config.tokenizer)), layout.tp)
    announce(summary(config, layout, census, choose_slices(config.parallel), capacity, {}))
