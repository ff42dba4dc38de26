"""`parallel.slices=auto`: time a few blocks of the model's shape on the real link, and keep the best."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.comm import Group
from stretto.comm.links import Link
from stretto.comm.mesh import Mesh
from stretto.models.language_model import build_block
from stretto.nn import Packing, ParallelContextDecoder
from stretto.nn.guards import Guards
from stretto.nn.linear import parallel_linears
from stretto.nn.passes import Pass
from stretto.ops import int8
from stretto.overlap.gradients import WeightGradients
from stretto.planning.blueprint import Blueprint
from stretto.planning.plan import Plan
from stretto.runtime.capture import Recorder, everywhere
from stretto.runtime.private import compiler_settings

BLOCKS = 4
CANDIDATES = (1, 2, 3, 4, 6, 8)
# A short stack flatters many slices, which shorten its fill and drain. So more must win by this much.
MARGIN = 1.03
SECONDS, ROUNDS = 1.5, (3, 9)  # timing goes on for this long, within these counts


@dataclass(frozen=True)
class Timings:
    """Seconds for a forward and backward pass of the sample blocks."""

    by_slices: dict[int, float]
    compute: float  # with nothing exchanged
    int8: float | None  # the share of the bytes that the int8 wire would send; None if that is the wire
    tp: int

    @property
    def slices(self) -> int:
        return fewest_good(self.by_slices)

    def describe(self) -> str:
        blocking, best = self.by_slices[1], self.by_slices[self.slices]
        compute, wire = self.compute, max(blocking - self.compute, 0)
        hidden = min((blocking - best) / wire, 1) if wire else 1
        notes = [f"communication takes {wire / compute:.2f}x the compute, {hidden:.0%} of it hidden"]
        if self.int8 is not None:
            limit = max(compute, wire * self.int8)
            notes.append(f"parallel.wire=int8 at up to {max(best / limit, 1):.2f}x this speed")
        # Half the ranks take half the tokens, and a ring among n sends (n - 1) / n of them.
        smaller = max(n for n in range(1, self.tp) if self.tp % n == 0)
        limit = max(compute, wire * (smaller - 1) / (self.tp - 1))
        notes.append(
            f"parallel.tp={smaller} at up to {max(best / limit, 1):.2f}x, before its replicas' traffic"
        )
        return "\n".join(notes)


def fewest_good(seconds: dict[int, float]) -> int:
    return min(count for count, time in seconds.items() if time <= MARGIN * min(seconds.values()))


def measure(blueprint: Blueprint, plan: Plan, seq_len: int, mesh: Mesh) -> Timings:
    """Every rank calls it, and all get the same timings."""
    probe, rows = _Probe(blueprint, plan, seq_len, mesh), plan.micro_batch
    # Rows that do not divide evenly leave one slice waiting for another.
    counts = [n for n in CANDIDATES if n <= 2 or rows % n == 0 or n % rows == 0]
    trials = {count: probe.passes(count) for count in counts}
    *times, compute = _time([*trials.values(), probe.compute_alone()], mesh)
    by_slices = dict(zip(counts, times, strict=True))
    if plan.compilation:  # or the job would find this code for any length, and not compile for its own
        torch.compiler.reset()
    if probe.queue:
        probe.queue.close()
    if mesh.device.type == "cuda":  # the run's peak is reported, and decides whether graphs have room
        torch.cuda.reset_peak_memory_stats()
    values = 8 * int8.BLOCK
    int8_bytes = int8.encoded_size(values) / (values * plan.dtype.itemsize) if plan.wire == "exact" else None
    return Timings(by_slices, compute, int8_bytes, plan.tp)


class _Probe:
    """Sample blocks. They run as the job's will, but compiled for any length, so candidates share code."""

    def __init__(self, blueprint: Blueprint, plan: Plan, seq_len: int, mesh: Mesh) -> None:
        shape = replace(blueprint.architecture, layers=min(BLOCKS, blueprint.architecture.layers))
        factory: dict[str, Any] = {"device": mesh.device, "dtype": plan.dtype}
        blocks = [build_block(shape, mesh.tp_group, **factory) for _ in range(shape.layers)]
        self.decoder = ParallelContextDecoder(
            blocks, wire=plan.wire, recompute=plan.recompute, compiled=bool(plan.compilation)
        )
        for layer in parallel_linears(blocks):
            layer.fp8 = plan.precision == "fp8"
        blueprint.adapt_blocks(self.decoder)
        self.packing = Packing.of(plan.micro_batch, seq_len)
        self.x = torch.randn(plan.micro_batch * seq_len, shape.hidden_size, **factory)
        self.mesh, self.recorder = mesh, Recorder() if plan.graphs else None
        self.queue = None
        if plan.deferred_gradients:
            sums: dict[Tensor, Tensor] = {
                p: torch.zeros_like(p, dtype=torch.float32)
                for p in self.decoder.parameters()
                if p.requires_grad
            }
            self.queue = WeightGradients(sums, torch.ones((), device=mesh.device))

    def passes(self, count: int) -> Callable[[], Tensor]:
        self.decoder.slices = count
        slices = [replace(slice, varies=True) for slice in self.decoder.cut(self.packing, self.x.device)]
        return self._trial(lambda x: self.decoder(x, slices=slices, gradients=self.queue))

    def compute_alone(self) -> Callable[[], Tensor]:
        """The schedule of a single rank, which takes this rank's term for the whole sum."""
        slices = self.packing.cut([0, len(self.x)], self.x.device)
        steps = [step for block in self.decoder.blocks for step in block.steps()]
        run = self.decoder.runner(slices, self.x.dtype, self.decoder.backend)

        def forward(x: Tensor) -> Tensor:
            this = Pass([], steps, slices, Link(Group()), run, Guards(), self.queue)
            with compiler_settings() if run.backend else nullcontext(), this.forward() as schedule:
                handles = schedule.enter(x, 0.0)
                for block in self.decoder.blocks:
                    handles = block(handles, schedule=schedule)
                return next(schedule.leave(handles))

        return self._trial(forward)

    def _trial(self, forward: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
        def run() -> Tensor:
            forward(self.x.detach().requires_grad_()).backward(self.x)
            if self.queue:
                self.queue.flush()
            return self.x

        run()
        if self.recorder and everywhere(self.recorder.has_room(), self.mesh.tp_group, self.mesh.device):
            return self.recorder.capture(run)
        return run


def _time(trials: list[Callable[[], Any]], mesh: Mesh) -> list[float]:
    """Each trial's best time on the slowest rank. They take turns, so that drift hits all alike."""
    rounds: list[Tensor] = []
    while len(rounds) < ROUNDS[0] or (len(rounds) < ROUNDS[1] and sum(map(sum, rounds)) < SECONDS):
        seconds = torch.zeros(len(trials), dtype=torch.float64)
        for index, trial in enumerate(trials):
            dist.barrier(mesh.control)
            start = time.perf_counter()
            trial()
            torch.get_device_module(mesh.device).synchronize()
            seconds[index] = time.perf_counter() - start
        dist.all_reduce(seconds, dist.ReduceOp.MAX, mesh.control)
        rounds.append(seconds)
    return torch.stack(rounds).amin(0).tolist()
