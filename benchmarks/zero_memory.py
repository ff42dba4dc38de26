"""Memory on one rank against the number of replicas and the ZeRO stage, beside what ZeRO predicts.

Weights are bf16 (2 bytes a parameter), gradients fp32 (4), masters and moments fp32 (12). Stage 1 divides
the last by the replicas, stage 2 the gradients too, and stage 3 all three.
"""

import argparse
import gc
import warnings
from collections.abc import Iterable

import torch

from benchmarks.replicas import MIB, on_replicas, random_batch, start
from benchmarks.tables import table
from stretto.comm.mesh import Mesh
from stretto.nn import GPTConfig, LanguageModel


def held(tensors: Iterable[torch.Tensor]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def live() -> int:
    """The bytes of all tensors in the process, whoever holds them."""
    gc.collect()
    gc.collect()  # the first one ran finalizers, which let go of more
    with warnings.catch_warnings(action="ignore"):  # asking a non-leaf for its gradient warns
        tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
        return held(tensors + [x.grad for x in tensors if x.grad is not None])


def measure(mesh: Mesh, config: GPTConfig, zero: int) -> list[object]:
    before = live()
    engine = start(LanguageModel(config, device="meta"), mesh, dtype=torch.bfloat16, zero=zero)
    for step in range(2):
        engine.accumulate([random_batch(config, 1, 8, step)] * 2, 1.0)
        total = live() - before
        engine.step(1e-3)
    optimizer = held(x for p in engine.partitions for x in (p.master, p.exp_avg, p.exp_avg_sq))
    count = sum(torch.Size(shard.shape).numel() for shard in engine.shards)
    predicted = [
        size * count / (mesh.replicas if zero >= stage else 1) for stage, size in enumerate((12, 4, 2), 1)
    ]
    engine.release()
    sizes = (optimizer, predicted[0], total, sum(predicted))
    return [zero, mesh.replicas, *(f"{size / MIB:,.1f}" for size in sizes)]


def stages(mesh: Mesh, config: GPTConfig) -> list[list[object]]:
    return [measure(mesh, config, zero) for zero in range(4)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    config = GPTConfig(1024, args.hidden, args.layers, heads=8, max_positions=8)
    rows = [row for replicas in args.replicas for row in on_replicas(replicas, args.device, stages, config)]
    print("MiB on the first rank. All tensors are counted between the last backward and the update.\n")
    print(
        table(["Stage", "Replicas", "Optimizer state", "Predicted", "All tensors", "Predicted"], sorted(rows))
    )


if __name__ == "__main__":
    main()
