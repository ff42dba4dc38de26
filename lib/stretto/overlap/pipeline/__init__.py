"""Where a pipeline is cut and in which order it works. Nothing here touches a tensor."""

from stretto.overlap.pipeline.actions import Action, Kind, Work, Workload, chains_of, forward_only, units_of
from stretto.overlap.pipeline.scheduler import Timeline, schedule
from stretto.overlap.pipeline.stages import Stage, cut_stages

__all__ = [
    "Action",
    "Kind",
    "Stage",
    "Timeline",
    "Work",
    "Workload",
    "chains_of",
    "cut_stages",
    "forward_only",
    "schedule",
    "units_of",
]
