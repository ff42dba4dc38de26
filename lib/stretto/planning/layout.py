"""The choices that decide a job's speed and memory, and leave its maths alone."""

from typing import Any, NamedTuple

from stretto.comm.mesh import count_replicas
from stretto.config import ModelParallelConfig, TrainConfig
from stretto.data import split_into_micro_batches
from stretto.errors import StrettoError
from stretto.planning.facts import ModelFacts

KEYS = {
    "pp": "parallel.pp",
    "tp": "parallel.tp",
    "zero": "parallel.zero",
    "recompute": "train.recompute",
    "micro_batch": "train.micro_batch",
    "slices": "parallel.slices",
    "stages": "parallel.stages",
}


class Layout(NamedTuple):
    pp: int
    tp: int
    replicas: int
    zero: int
    recompute: str
    micro_batch: int  # rows in one pass
    slices: int  # of a micro-batch
    stages: int  # on each rank of a pipeline

    @classmethod
    def simplest(
        cls, config: TrainConfig, model: ModelFacts, ranks: int, pp: int | None = None, **given: Any
    ) -> "Layout":
        """At the model's `tp`, with the plainest value for each `auto` that is not `given`."""
        train, parallel, pp = config.train, config.parallel, pp or config.parallel.least_pp
        replicas = count_replicas(ranks, model.tp, pp)
        recompute = given.get("recompute", "none" if train.recompute == "auto" else train.recompute)
        rows, _ = split_into_micro_batches(train.global_batch, train.micro_batch, replicas)
        slices, stages = choose_slices(parallel, model.tp), 1
        if pp > 1 or recompute == "slice":
            stages = _fewest_stages(config, model, pp)
        elif "slices" not in model.options:
            slices = model.default_slices
        zero = _plainest_zero(config, replicas)
        return cls(pp, model.tp, replicas, zero, recompute, rows, slices, stages)._replace(**given)

    @property
    def is_staged(self) -> bool:
        """Whether it runs on a pipeline's schedule, as one rank does that recomputes slices."""
        return self.pp > 1 or self.recompute == "slice"

    def overrides(self) -> dict[str, Any]:
        """The keys that ask for just this layout."""
        return {key: getattr(self, name) for name, key in KEYS.items() if self.is_staged or name != "stages"}


def asked_keys(config: TrainConfig) -> dict[str, Any]:
    """The config's values for the keys of a layout."""
    return {key: getattr(getattr(config, key.partition(".")[0]), name) for name, key in KEYS.items()}


def choose_slices(parallel: ModelParallelConfig, tp: int | None = None) -> int:
    """The count where none is searched for."""
    if isinstance(parallel.slices, int):
        return parallel.slices
    return 2 if (tp or parallel.least_tp) > 1 else 1


def _plainest_zero(config: TrainConfig, replicas: int) -> int:
    parallel, sparse = config.parallel, config.train.sparse_embedding
    if isinstance(parallel.zero, int):
        zero = parallel.zero
    else:
        # Offload needs a stage, and sparse gradients need every replica to hold the whole optimizer.
        zero = 1 if parallel.offload or (replicas > 1 and not sparse) else 0
    if zero and sparse:
        raise StrettoError("train.sparse_embedding=true needs parallel.zero=0 and no parallel.offload.")
    if parallel.offload and not zero:
        raise StrettoError("parallel.offload=true needs a ZeRO stage. Set parallel.zero to 1, 2 or 3.")
    return zero


def _fewest_stages(config: TrainConfig, model: ModelFacts, pp: int) -> int:
    """Stages run to the last rank and back, so an even number ends where the embedding is."""
    asked, needs_even = config.parallel.stages, model.blueprint.architecture.tied and pp > 1
    if not isinstance(asked, int):
        return 2 if needs_even else 1
    if needs_even and asked % 2:
        raise StrettoError(
            "A tied embedding and head must lie on one rank. "
            f"Set parallel.stages to an even number, not {asked}."
        )
    return asked
