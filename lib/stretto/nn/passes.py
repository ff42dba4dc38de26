"""One forward pass through some blocks: its schedule, its aliases and its random numbers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from stretto.comm import Group
from stretto.comm.links import Link
from stretto.nn.norm import fused
from stretto.nn.replicated import summed_gradients
from stretto.overlap import Slice
from stretto.overlap.schedule import ParallelSchedule, Schedule
from stretto.overlap.steps import Runner, Step


@contextmanager
def forward_pass(
    modules: Sequence[nn.Module],
    steps: Sequence[Step],
    slices: Sequence[Slice],
    run: Runner,
    link: Link,
    *,
    from_partial: bool = False,
    to_replicated: bool = False,
    final_norm: nn.Module | None = None,
) -> Iterator[Schedule]:
    """The schedule for `steps`, whose parameters lie in `modules`.

    It starts from an ordinary tensor and ends with one, unless told otherwise.
    """
    group = link.group
    if group.size == 1:
        yield Schedule(steps, slices, run)
        return
    random = any(isinstance(m, nn.Dropout) and m.p and m.training for root in modules for m in root.modules())
    with (
        _own_random_numbers(group, slices[0].positions.device) if random else nullcontext(),
        summed_gradients(modules, group) as borrowed,
    ):
        # An exchange applies the next step's norm, before that step's block is called. A norm
        # whose weights are not there yet, or whose input needs no exchange, runs in its step.
        norms = [steps[0].norm if from_partial else None, *(step.norm for step in steps[1:]), final_norm]
        fusible = [None if norm in borrowed else fused(norm) for norm in norms]
        yield ParallelSchedule(steps, slices, run, link, fusible, ordinary=not to_replicated)


@contextmanager
def _own_random_numbers(group: Group, device: torch.device) -> Iterator[None]:
    """Ranks drop different tokens and heads, and draw unequal amounts; the caller's stream stays in step."""
    seed = int(torch.randint(2**31, (group.size,), device="cpu")[group.rank])
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        generator.manual_seed(seed)
        yield
