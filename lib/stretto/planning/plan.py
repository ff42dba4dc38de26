"""What the `auto` settings come to, on given hardware."""

from dataclasses import dataclass

import torch

from stretto.config import PrecisionConfig, TensorParallelConfig, TrainConfig
from stretto.errors import StrettoError


def choose_precision(config: PrecisionConfig, device: str) -> str:
    if config.precision == "auto":
        return "bf16" if device == "cuda" else "fp32"
    return config.precision


def weight_dtype(precision: str) -> torch.dtype:
    """In fp8 only the blocks' matrix products are narrower than bf16."""
    return torch.float32 if precision == "fp32" else torch.bfloat16


def choose_slices(parallel: TensorParallelConfig) -> int:
    """Without a measurement, which only a training run repays."""
    if isinstance(parallel.slices, int):
        return parallel.slices
    return 2 if parallel.tp > 1 else 1


@dataclass(frozen=True)
class Layout:
    """How a training job lies on its ranks. A resume at an equal layout keeps its slice plan."""

    device: str
    tp: int
    replicas: int
    micro_batch: int
    zero: int
    offload: bool
    wire: str
    precision: str
    recompute: str
    compiled: bool
    graphs: bool  # as far as the settings go; the model has its say too

    @classmethod
    def of(cls, config: TrainConfig, device: str, ranks: int) -> "Layout":
        train, parallel = config.train, config.parallel
        replicas, extra = divmod(ranks, parallel.tp)
        if extra:
            raise StrettoError(f"parallel.tp={parallel.tp} does not divide {ranks} ranks. Change either.")
        # Sparse gradients are a feature of the plain engine, and offload is one of DeepSpeed.
        auto_zero = int(parallel.offload or (replicas > 1 and not train.sparse_embedding))
        zero = parallel.zero if isinstance(parallel.zero, int) else auto_zero
        if zero and train.sparse_embedding:
            raise StrettoError("train.sparse_embedding=true needs parallel.zero=0 and no parallel.offload.")
        return cls(
            device=device,
            tp=parallel.tp,
            replicas=replicas,
            micro_batch=min(train.micro_batch, -(-train.global_batch // replicas)),
            zero=zero,
            offload=parallel.offload,
            wire=parallel.wire,
            precision=choose_precision(train, device),
            recompute=train.recompute,
            compiled=device == "cuda" if train.compile is None else train.compile,
            graphs=train.graphs
            and device == "cuda"
            and not (zero or train.sparse_embedding or config.model._target_),
        )

    @property
    def dtype(self) -> torch.dtype:
        return weight_dtype(self.precision)
