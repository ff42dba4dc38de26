"""What the benchmarks of engines and checkpoints share: local replicas, a model and batches."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from stretto.comm.mesh import Mesh
from stretto.config import OptimConfig
from stretto.data import Batch
from stretto.nn import GPTConfig, LanguageModel, initializer
from stretto.training.engines import Engine, build_engine

MIB = 2**20


def on_replicas(replicas: int, device: str, measure: Callable[..., Any], *args: Any) -> Any:
    """The first replica's result of `measure(mesh, *args)`, with each replica in a new process."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_serve, (replicas, device, scratch, results, measure, args), replicas)
    return results.get()


def _serve(rank: int, replicas: int, kind: str, scratch: str, results: Any, measure: Any, args: Any) -> None:
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{scratch}/store", rank=rank, world_size=replicas)
    result = measure(Mesh(1, device), *args)
    if rank == 0:
        results.put(result)
    dist.destroy_process_group()


def start(model: LanguageModel, mesh: Mesh, **options: Any) -> Engine:
    return build_engine(model, initializer(model, 0), mesh, OptimConfig(), **options)


def random_batch(config: GPTConfig, rows: int, length: int, seed: int) -> Batch:
    ids = torch.randint(config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(seed))
    return Batch(ids, ids, torch.arange(rows + 1) * length)
