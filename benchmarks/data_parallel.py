"""Replicas: Stretto's engine beside torch's DDP.

sudo python -m benchmarks.data_parallel                      # two CPU cores, a real shaped link
torchrun --nproc-per-node 8 -m benchmarks.data_parallel      # the machine's own GPUs and link

Both train the same model on the same kernels, and take whole steps: passes, clipping and AdamW. On GPUs
that is in bf16 with compiled blocks, and Stretto's engine has its CUDA graphs.
"""

import argparse
import contextlib
import gc
import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.links import namespaces
from benchmarks.links.link import Link
from benchmarks.links.real import RealLink
from benchmarks.links.shaped import ShapedLink
from benchmarks.overlap.results import Timing
from benchmarks.replicas import MIB, random_batch, start
from benchmarks.tables import row, table
from stretto.comm.mesh import Mesh
from stretto.config import OptimConfig
from stretto.data import Batch
from stretto.nn import GPTConfig, LanguageModel, initializer, materialize
from stretto.runtime.faults import leave
from stretto.training.graphs import WARM_UP

LLAMA = GPTConfig(
    4096, 512, 8, 8, kv_heads=2, ffn_size=1792, norm="rms", activation="silu", gated=True, positions="rope",
    qkv_bias=False, out_bias=False, ffn_bias=False, tied=False,
)  # fmt: skip
# The model, and the rows and length of one replica's micro-batch.
SHAPES = {
    "llama": (LLAMA, 4, 512),
    "gpt2": (GPTConfig(16384, 384, 4, 6), 4, 256),  # half of it is the tied embedding
    "deep": (replace(LLAMA, hidden_size=192, head_size=24, ffn_size=512, layers=24), 2, 128),
    "tiny": (replace(LLAMA, hidden_size=64, head_size=8, ffn_size=128, layers=2), 2, 32),
    "gpt2-124m": (GPTConfig(50257, 768, 12, 12), 8, 1024),
    "llama-250m": (
        replace(LLAMA, vocab_size=32768, hidden_size=1024, head_size=128, ffn_size=4096, layers=12), 4, 2048
    ),
}  # fmt: skip
DDP_BUCKETS = (25, 4)  # MiB: its default, and smaller ones


class Trainer(NamedTuple):
    step: Callable[[], torch.Tensor]  # returns the gradient's norm
    optimizer_bytes: Callable[[], int]
    release: Callable[[], None] = lambda: None


def stretto(config: GPTConfig, batches: list[Batch], scale: float, mesh: Mesh, zero: int) -> Trainer:
    gpu = mesh.device.type == "cuda"
    model = LanguageModel(config, device="meta", compiled=gpu)
    engine = start(model, mesh, zero=zero, graphs=gpu, dtype=torch.bfloat16 if gpu else torch.float32)

    def step() -> torch.Tensor:
        engine.accumulate(batches, scale)
        return engine.step(engine.optim.lr)

    moments = [x for part in engine.partitions for x in (part.exp_avg, part.exp_avg_sq)]
    return Trainer(step, lambda: sum(x.nbytes for x in moments), engine.release)


def ddp(config: GPTConfig, batches: list[Batch], scale: float, mesh: Mesh, bucket: int) -> Trainer:
    gpu = mesh.device.type == "cuda"
    model, optim = LanguageModel(config, device="meta", compiled=gpu), OptimConfig()
    torch._dynamo.config.optimize_ddp = False  # it cuts a whole model's graph at buckets; these are sublayers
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
                with torch.autocast(mesh.device.type, torch.bfloat16, enabled=gpu):
                    loss = wrapped(batch.ids, batch.labels, reduction="sum")
                (loss * scale * mesh.replicas).backward()  # DDP takes the mean over replicas
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip)
        adam.step()
        adam.zero_grad()
        return norm

    return Trainer(
        step, lambda: sum(s["exp_avg"].nbytes + s["exp_avg_sq"].nbytes for s in adam.state.values())
    )


def race(link: Link, mesh: Mesh, shape: str, count: int, options: argparse.Namespace) -> list[object]:
    config, rows, length = SHAPES[shape]
    batches = [random_batch(config, rows, length, mesh.replicas * i + mesh.replica) for i in range(count)]
    job = config, batches, 1 / (mesh.replicas * count * rows * length), mesh
    link.set_rate(None)
    trainers = [stretto(*job, zero) for zero in options.stages] + [ddp(*job, size) for size in DDP_BUCKETS]
    gpu = mesh.device.type == "cuda"
    # DDP lays its buckets out anew after its first step, and a graph is captured after its warm-up.
    for number in range(WARM_UP + 2 if gpu else 2):
        norms = torch.stack([trainer.step() for trainer in trainers])
        # Adam soon magnifies the differences of rounding in bf16.
        if not (gpu and number) and not torch.allclose(norms, norms[0], rtol=0.05 if gpu else 1e-3):
            raise SystemExit(
                f"The contenders disagree on {shape}: their gradient norms are {norms.tolist()}."
            )
    link.set_rate(options.rate * 1e6 / 8 if options.link == "shaped" else None)
    timings = [Timing([]) for _ in trainers]
    for _ in range(options.rounds):
        for trainer, timing in zip(trainers, timings, strict=True):
            timing.seconds.append(link.seconds(trainer.step))
    for trainer in trainers:
        trainer.release()  # NCCL cannot shut down while a graph holds its collectives
    ours, peer = options.stages.index(1), min(timings[-len(DDP_BUCKETS) :], key=lambda timing: timing.median)
    state = " / ".join(f"{trainers[i].optimizer_bytes() / MIB:.0f}" for i in (ours, -1))
    label = f"{shape}, {count} x {rows} x {length}"
    return [label, *timings, f"{peer.median / timings[ours].median:.2f}", state]


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--link", choices=["shaped", "real"], default="real" if "RANK" in os.environ else "shaped"
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, help="by default, those that suit the device")
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[1, 3])
    parser.add_argument("--stages", nargs="+", type=int, default=[0], help="besides stage 1")
    parser.add_argument("--rate", type=float, default=400, help="Mbit/s, of a shaped link")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    options.stages = sorted({1, *options.stages})
    if options.link == "real" and "RANK" not in os.environ:
        parser.error("start a real link with torchrun --nproc-per-node N -m benchmarks.data_parallel")
    gpu = options.link == "real" and torch.cuda.is_available()
    options.shapes = options.shapes or (["gpt2-124m", "llama-250m"] if gpu else ["llama", "gpt2", "deep"])
    return options


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    if "RANK" not in os.environ:
        with namespaces.joined_namespaces() as names:
            namespaces.run_ranks(names, ["-m", "benchmarks.data_parallel", "--link", "shaped", *arguments])
        return
    link = ShapedLink() if options.link == "shaped" else RealLink()
    mesh = Mesh(1, link.device)
    header = [
        "model, micro-batches x rows x length",
        *(f"stage {stage}, ms" for stage in options.stages),
        *(f"DDP at {size} MiB, ms" for size in DDP_BUCKETS),
        "stage 1 against the better DDP",
        "Adam's moments a rank, MiB: stage 1 / DDP",
    ]
    if mesh.rank == 0:
        print(f"{mesh.replicas} replicas on a {link.description}.\n\n{table(header, [])}", flush=True)
    for shape, count in itertools.product(options.shapes, options.micro_batches):
        cells = race(link, mesh, shape, count, options)
        if mesh.rank == 0:
            print(row(cells), flush=True)
        gc.collect()  # its models must go before the next ones come
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
    leave()
