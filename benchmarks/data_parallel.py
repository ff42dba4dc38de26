"""Two replicas across a shaped link: Stretto's engine beside torch's DDP. Needs root.

Both train the same model on the same kernels, and take whole steps: passes, clipping and AdamW.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.links import namespaces
from benchmarks.links.shaped import ShapedLink
from benchmarks.overlap.results import Timing
from benchmarks.replicas import MIB, random_batch, start
from benchmarks.tables import table
from stretto.comm.mesh import Mesh
from stretto.config import OptimConfig
from stretto.data import Batch
from stretto.nn import GPTConfig, LanguageModel, initializer, materialize
from stretto.runtime.faults import leave

LLAMA = GPTConfig(
    4096, 512, 8, 8, kv_heads=2, ffn_size=1792, norm="rms", activation="silu", gated=True, positions="rope",
    qkv_bias=False, out_bias=False, ffn_bias=False, tied=False,
)  # fmt: skip
# The model, and the rows and length of one replica's micro-batch.
SHAPES = {
    "llama": (LLAMA, 4, 512),
    "gpt2": (GPTConfig(16384, 384, 4, 6), 4, 256),  # half of it is the tied embedding
    "deep": (replace(LLAMA, hidden_size=192, head_size=24, ffn_size=512, layers=24), 2, 128),
}
DDP_BUCKETS = (25, 4)  # MiB: its default, and smaller ones

# One step, which returns the gradient's norm; and a function that gives the optimizer's bytes.
Trainer = tuple[Callable[[], torch.Tensor], Callable[[], int]]


def stretto(config: GPTConfig, batches: list[Batch], scale: float, mesh: Mesh, zero: int) -> Trainer:
    engine = start(LanguageModel(config, device="meta"), mesh, zero=zero)

    def step() -> torch.Tensor:
        engine.accumulate(batches, scale)
        return engine.step(engine.optim.lr)

    return step, lambda: sum(part.exp_avg.nbytes + part.exp_avg_sq.nbytes for part in engine.partitions)


def ddp(config: GPTConfig, batches: list[Batch], scale: float, mesh: Mesh, bucket: int) -> Trainer:
    model, optim = LanguageModel(config, device="meta"), OptimConfig()
    materialize(model, initializer(model, 0), mesh.device)
    wrapped = DistributedDataParallel(model, bucket_cap_mb=bucket, gradient_as_bucket_view=True)
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, optim.weight_decay), (False, 0.0))
    ]
    adam = torch.optim.AdamW(groups, optim.lr, tuple(optim.betas), optim.eps, fused=True)

    def step() -> torch.Tensor:
        for batch in batches:
            with contextlib.nullcontext() if batch is batches[-1] else wrapped.no_sync():
                # DDP takes the mean over replicas.
                (wrapped(batch.ids, batch.labels, reduction="sum") * scale * mesh.replicas).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip)
        adam.step()
        adam.zero_grad()
        return norm

    return step, lambda: sum(s["exp_avg"].nbytes + s["exp_avg_sq"].nbytes for s in adam.state.values())


def race(link: ShapedLink, mesh: Mesh, shape: str, count: int, options: argparse.Namespace) -> list[object]:
    config, rows, length = SHAPES[shape]
    batches = [random_batch(config, rows, length, mesh.replicas * i + mesh.replica) for i in range(count)]
    job = config, batches, 1 / (mesh.replicas * count * rows * length), mesh
    link.set_rate(None)
    trainers = [stretto(*job, zero) for zero in options.stages] + [ddp(*job, size) for size in DDP_BUCKETS]
    for _ in range(2):  # DDP lays its buckets out anew after its first step
        norms = torch.stack([step() for step, _ in trainers])
    if not torch.allclose(norms, norms[0], rtol=1e-3):
        raise SystemExit(f"The contenders disagree on {shape}: their gradient norms are {norms.tolist()}.")
    link.set_rate(options.rate * 1e6 / 8)
    timings = [Timing([]) for _ in trainers]
    for _ in range(options.rounds):
        for (step, _), timing in zip(trainers, timings, strict=True):
            timing.seconds.append(link.seconds(step))
    ours, peer = options.stages.index(1), min(timings[-len(DDP_BUCKETS) :], key=lambda timing: timing.median)
    state = " / ".join(f"{trainers[i][1]() / MIB:.0f}" for i in (ours, -1))
    label = f"{shape}, {count} x {rows} x {length}"
    return [label, *timings, f"{peer.median / timings[ours].median:.2f}", state]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[1, 3])
    parser.add_argument("--stages", nargs="+", type=int, default=[0], help="besides stage 1")
    parser.add_argument("--rate", type=float, default=400, help="Mbit/s")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    options.stages = sorted({1, *options.stages})
    if "RANK" not in os.environ:
        with namespaces.joined_namespaces() as names:
            namespaces.run_ranks(names, ["-m", "benchmarks.data_parallel", *arguments])
        return
    link = ShapedLink()
    mesh = Mesh(1, link.device)
    rows = [
        race(link, mesh, shape, count, options) for shape in options.shapes for count in options.micro_batches
    ]
    header = [
        "model, micro-batches x rows x length",
        *(f"stage {stage}, ms" for stage in options.stages),
        *(f"DDP at {size} MiB, ms" for size in DDP_BUCKETS),
        "stage 1 against the better DDP",
        "Adam's moments a rank, MiB: stage 1 / DDP",
    ]
    if mesh.rank == 0:
        print(table(header, rows), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
    leave()
