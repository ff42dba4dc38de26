"""Every key of every command. A field's explanation is its entry in `--help`."""

from stretto.config.commands import (
    SETTINGS,
    EvaluateConfig,
    ExportConfig,
    GenerateConfig,
    PrepareConfig,
    TrainConfig,
    TrainedModelConfig,
)
from stretto.config.execution import ModelParallelConfig, PrecisionConfig
from stretto.config.model import ModelConfig
from stretto.config.training import SCHEDULES, OptimConfig

__all__ = [
    "SCHEDULES",
    "SETTINGS",
    "EvaluateConfig",
    "ExportConfig",
    "GenerateConfig",
    "ModelConfig",
    "ModelParallelConfig",
    "OptimConfig",
    "PrecisionConfig",
    "PrepareConfig",
    "TrainConfig",
    "TrainedModelConfig",
]
