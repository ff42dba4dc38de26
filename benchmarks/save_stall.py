"""How long `Checkpoints.save` holds training up, beside a bare copy of the same bytes to host memory.

The bare copy is the fastest there is: one flat tensor into memory that is ready for it, pinned for a GPU.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.replicas import MIB, on_replicas, random_batch, start
from benchmarks.tables import table
from stretto.comm.mesh import Mesh
from stretto.nn import GPTConfig, LanguageModel
from stretto.training.checkpoint import Checkpoints


def seconds(mesh: Mesh, action: Callable[..., object], *args: object) -> float:
    settle = torch.cuda.synchronize if mesh.device.type == "cuda" else lambda: None
    settle()
    if mesh.control is not None:
        dist.barrier(mesh.control)
    begin = time.perf_counter()
    action(*args)
    settle()
    return time.perf_counter() - begin


def measure(mesh: Mesh, config: GPTConfig, zero: int, saves: int, run_dir: str) -> list[object]:
    engine, checkpoints = (
        start(LanguageModel(config, device="meta"), mesh, zero=zero),
        Checkpoints(run_dir, mesh, keep=1),
    )
    checkpoints.restore(engine)
    engine.accumulate([random_batch(config, 1, 8, 0)], 1.0)
    engine.step(1e-3)
    count = sum(len(view.values) for view in engine.views() if view.writes)
    source = torch.ones(count, device=mesh.device)
    host = torch.zeros(count, pin_memory=source.is_cuda)
    copies, stalls, writes = [], [], []
    for step in range(1, saves + 1):
        copies.append(seconds(mesh, host.copy_, source))
        stalls.append(seconds(mesh, checkpoints.save, step, engine, {}))
        writes.append(seconds(mesh, checkpoints.wait))
    copy, stall, write = map(statistics.median, (copies, stalls, writes))
    times = (f"{1000 * x:,.1f}" for x in (copy, stall, write))
    return [
        zero,
        mesh.replicas,
        f"{source.nbytes / MIB:,.0f}",
        *times,
        f"{stall / copy:.2f}",
        f"{stalls[0] / copy:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--stages", nargs="+", type=int, default=[0, 1, 3])
    parser.add_argument("--hidden", type=int, default=768)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    config, rows = GPTConfig(8192, args.hidden, args.layers, heads=8, max_positions=8), []
    for zero in args.stages:
        with tempfile.TemporaryDirectory() as run_dir:
            rows.append(on_replicas(args.replicas, args.device, measure, config, zero, args.saves, run_dir))
    print(f"Medians of {args.saves} saves, on the first rank.\n")
    header = ["Stage", "Replicas", "MiB", "Copy, ms", "Stall, ms", "Background write, ms", "Stall / copy"]
    print(table([*header, "First save / copy"], rows))


if __name__ == "__main__":
    main()
