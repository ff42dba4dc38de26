"""Engines own the weights, gradients and optimizer state, so that one loop serves every ZeRO stage."""

import os
from functools import partial

import torch
from torch import nn

from stretto.comm.mesh import Mesh
from stretto.config import OptimConfig
from stretto.nn import Fill
from stretto.planning.pipeline import PipelinePlan
from stretto.planning.plan import needs_deepspeed
from stretto.training.engines.base import Engine
from stretto.training.engines.flat import FlatEngine
from stretto.training.engines.pipeline import PipelineEngine

__all__ = ["Engine", "FlatEngine", "build_engine"]


def build_engine(
    model: nn.Module,
    fill: Fill,
    mesh: Mesh,
    optim: OptimConfig,
    *,
    dtype: torch.dtype = torch.float32,
    zero: int = 0,
    offload: bool = False,
    graphs: bool = False,
    carry: bool = True,
    defer: bool = True,
    overlap_reduction: bool = True,
    overlap_gather: bool = True,
    pipeline: PipelinePlan | None = None,
) -> Engine:
    """Take over `model` on every rank. `fill` starts its meta parameters; real ones keep their values.

    The keywords are a plan's `engine_options`.
    """
    if not needs_deepspeed(zero, offload):
        return (partial(PipelineEngine, pipeline) if pipeline else FlatEngine)(
            model,
            fill,
            mesh,
            optim,
            dtype,
            zero,
            graphs=graphs,
            carry=carry,
            defer=defer,
            overlap_reduction=overlap_reduction,
            overlap_gather=overlap_gather,
        )
    os.environ["DS_ACCELERATOR"] = mesh.device.type  # read on import; DeepSpeed would take any GPU it finds
    from stretto.training.engines.deepspeed_engine import ShardedOptimizerEngine, ShardedWeightsEngine

    engine = ShardedWeightsEngine if zero == 3 else ShardedOptimizerEngine
    return engine(model, fill, mesh, optim, dtype, zero, offload, overlap_reduction)
