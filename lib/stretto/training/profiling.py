"""What `profile=true` writes: a trace of a few steps for Perfetto, and a pipeline's schedule."""

from collections.abc import Iterator
from pathlib import Path

from torch import profiler

from stretto.overlap.pipeline.drawing import drawing
from stretto.planning.pipeline import PipelinePlan
from stretto.runtime.files import write_text

SKIPPED, TRACED = 3, 3  # steps; the first ones compile and allocate


def traced(steps: Iterator[int], count: int, path: Path) -> Iterator[int]:
    """Run through `count` steps, and write a trace of some early ones to `path`."""
    path.parent.mkdir(exist_ok=True)
    skipped = min(SKIPPED, count - 1)
    warmup = min(1, skipped)
    with profiler.profile(
        schedule=profiler.schedule(wait=skipped - warmup, warmup=warmup, active=TRACED, repeat=1),
        on_trace_ready=lambda trace: trace.export_chrome_trace(str(path)),
        # On a CPU, collectives run on threads of their own.
        experimental_config=profiler._ExperimentalConfig(profile_all_threads=True),
    ) as profile:
        for step in steps:
            profile.step()
            yield step


def draw_schedule(plan: PipelinePlan, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    covered = f"{plan.micro_batches} micro-batches" if plan.micro_batches else "One step"
    caption = f"{covered} as planned: {plan.timeline.seconds:.3g} s, with {plan.timeline.bubble:.0%} idle"
    write_text(path, drawing(plan.timeline.actions, plan.stages, caption))
