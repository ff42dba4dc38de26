"""One forward pass through some blocks: its schedule, its aliases and its random numbers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from stretto.comm import Group
from stretto.comm.links import Link
from stretto.nn.norm import fused
from stretto.nn.replicated import summed_gradients
from stretto.nn.sharding import is_foreign
from stretto.overlap import Slice
from stretto.overlap.schedule import ParallelSchedule, Schedule
from stretto.overlap.steps import Runner, Step
from stretto.runtime.private import is_tracing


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
    with (
        _own_random_numbers(modules, group, slices[0].positions.device),
        summed_gradients(modules, group) as borrowed,
    ):
        # An exchange applies the next step's norm, before that step's block is called. A norm
        # whose weights are not there yet, or whose input needs no exchange, runs in its step.
        norms = [steps[0].norm if from_partial else None, *(step.norm for step in steps[1:]), final_norm]
        fusible = [None if norm in borrowed else fused(norm) for norm in norms]
        yield ParallelSchedule(steps, slices, run, link, fusible, ordinary=not to_replicated)


@contextmanager
def _own_random_numbers(roots: Sequence[nn.Module], group: Group, device: torch.device) -> Iterator[None]:
    """Ranks drop different tokens and heads, and draw unequal amounts; the caller's stream stays in step."""
    training = [module for root in roots for module in root.modules() if module.training]
    drawn = any(isinstance(module, nn.Dropout) and module.p for module in training)
    # A user's module may draw as well, by F.dropout for one. That shows only afterwards.
    if not drawn and (not any(map(is_foreign, training)) or _is_capturing(device)):
        yield
        return
    common = torch.default_generator.clone_state()
    seed = int(torch.randint(2**31, (group.size,), generator=common, device="cpu")[group.rank])
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        own = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        start = own.manual_seed(seed).get_state()
        yield
        drawn = drawn or not torch.equal(start, own.get_state())
    if drawn:
        torch.set_rng_state(common.get_state())


def _is_capturing(device: torch.device) -> bool:
    return is_tracing() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
