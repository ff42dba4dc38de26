"""What travels between ranks, against sums that each rank can work out alone."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from stretto.checking.bench import Bench
from stretto.checking.hazards import late_exchanges, late_messages
from stretto.checking.tolerance import FLOORS, Difference, compare, wider
from stretto.comm import Group
from stretto.comm.links import BOTH, Halves, Link, all_gather, reduce_scatter
from stretto.comm.mesh import Mesh, gather
from stretto.comm.pipe import OUTBOX, Pipe
from stretto.ops import int8
from stretto.runtime.sizes import round_up

IN_FLIGHT = 3  # exchanges at once
REPEATS = 5  # of each timed transfer


def collectives(bench: Bench) -> Iterator[Difference]:
    """The library's own, blocking. The terms are small whole numbers, so every sum is exact."""
    for name, group in _groups(bench.mesh).items():
        size, rank = group.size(), group.rank()
        base = (100 * _common_values(bench, size, bench.job.budget.tokens**2 // size)).floor()
        mine, total = base + rank, size * base + size * (size - 1) // 2
        reduced, own, joined = (
            mine.clone(),
            torch.full_like(base[0], math.nan),
            torch.full_like(base, math.nan),
        )
        dist.all_reduce(reduced, group=group)
        reduce_scatter(own, mine.flatten(), group=group)
        all_gather(joined.view(-1), base[rank], group=group)
        results = {
            "all-reduce": (reduced, total),
            "reduce-scatter": (own, total[rank]),
            "all-gather": (joined, base),
        }
        for what, (found, exact) in results.items():
            yield from compare(f"{what} over {name}", found, exact, exact, 1e-7)


def _common_values(bench: Bench, *shape: int) -> Tensor:
    """Between 0 and 1, and equal on all ranks. Unlike cards would draw unlike values from one seed."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(bench.seed)).to(bench.device)


def rates(bench: Bench) -> Iterator[str]:
    """Bus rates as nccl-tests defines them: a ring among n ranks sends (n - 1) / n of the bytes, or twice."""
    values = 16 * bench.job.budget.tokens**2
    x = torch.rand(values, device=bench.device)
    seconds = _time(bench, partial(torch.empty_like(x).copy_, x))
    yield f"copy in a rank's memory: {2 * x.nbytes / seconds / 1e9:.3g} GB/s, read and written"
    for name, group in _groups(bench.mesh).items():
        size = group.size()
        whole = x[: values // size * size]
        part, sent = whole[: values // size].clone(), whole.nbytes * (size - 1) / size / 1e9
        transfers = {
            "all-reduce": (2 * sent, partial(dist.all_reduce, whole, group=group)),
            "reduce-scatter": (sent, partial(reduce_scatter, part, whole, group=group)),
            "all-gather": (sent, partial(all_gather, whole, part, group=group)),
        }
        found = ", ".join(f"{what} {gb / _time(bench, work):.3g}" for what, (gb, work) in transfers.items())
        yield f"bus of {name}, in GB/s: {found}"


def _time(bench: Bench, work: Callable[[], object]) -> float:
    """Seconds for one call on the slowest rank."""
    synchronize = torch.get_device_module(bench.device).synchronize
    work()
    synchronize()
    start = time.perf_counter()
    for _ in range(REPEATS):
        work()
    synchronize()
    return max(gather(time.perf_counter() - start, bench.mesh.control)) / REPEATS


def _groups(mesh: Mesh) -> dict[str, ProcessGroup]:
    groups = {"TP": mesh.tp_group, "DP": mesh.dp_group, "PP": mesh.pp_group}
    return {f"{axis} {group.size()}": group for axis, group in groups.items() if group is not None}


def messages(bench: Bench) -> Iterator[Difference]:
    """Late messages along the pipeline and back, in one order on all ranks as in a schedule.

    Each pair has more in flight than a rank's outbox holds, in both directions, and no two are alike.
    """
    mesh, pipe = bench.mesh, Pipe(bench.mesh.pp_group)
    values = _common_values(bench, bench.length, bench.job.shape.hidden_size).to(bench.dtype)
    route = [*range(mesh.pp), *reversed(range(mesh.pp - 1))]
    received = []
    with late_messages():
        for number, (sender, receiver) in enumerate(list(itertools.pairwise(route)) * (OUTBOX + 1)):
            if mesh.pp_rank in (sender, receiver):
                message = values.roll(number)[number % 3 :]
            if mesh.pp_rank == sender:
                pipe.send(message, receiver)
            elif mesh.pp_rank == receiver:
                wait = pipe.receive(torch.full_like(message, math.nan), sender)
                received.append((f"message from pipeline rank {sender} to {receiver}", wait, message))
                if number >= OUTBOX * (len(route) - 1):  # the last lap; its message is the latest
                    yield from _compare_messages(received)
    pipe.finish()


def _compare_messages(received: list[tuple[str, Callable[[], Tensor], Tensor]]) -> Iterator[Difference]:
    """The newest first, which a missing wait is likeliest to spoil."""
    while received:
        what, wait, exact = received.pop()
        yield from compare(what, wait().clone(), exact, exact, 1e-7)


def side_stream(bench: Bench) -> Iterator[Difference]:
    yield from _exchanges(bench, "exact", background=True)


def int8_wire(bench: Bench) -> Iterator[Difference]:
    yield from _exchanges(bench, "int8", background=bool(bench.job.plan.exchange_overlap))


def inner_sums(bench: Bench) -> Iterator[Difference]:
    """A norm across the ranks' features sends one or two fp32 numbers a token, always on the exact wire."""
    for width in (1, 2):
        yield from _exchanges(bench, "exact", background=True, width=width, dtype=torch.float32)


def stage_borders(bench: Bench) -> Iterator[Difference]:
    plan = bench.job.plan
    halves = Halves(scatters=True, gathers=False), Halves(scatters=False, gathers=True)
    yield from _exchanges(bench, plan.wire, bool(plan.exchange_overlap), halves)


@torch.no_grad()
def _exchanges(
    bench: Bench,
    wire: str,
    background: bool,
    pieces: Sequence[Halves] = (BOTH,),
    width: int | None = None,
    dtype: torch.dtype | None = None,
) -> list[Difference]:
    """Several late exchanges at once, in the tensor-parallel group or else among the replicas."""
    group, dtype = Group(bench.mesh.tp_group or bench.mesh.dp_group), dtype or bench.dtype
    values = (
        _common_values(bench, round_up(bench.length, group.size), width or bench.job.shape.hidden_size) - 0.5
    )

    def term(exchange: int, rank: int) -> Tensor:
        return values.roll(exchange + IN_FLIGHT * rank).to(dtype)

    def sent(x: Tensor) -> Tensor:
        return int8.decode(int8.encode(x), x.shape[-1], dtype) if wire == "int8" else x

    link = Link(group, wire, background)
    found, factor = [term(i, group.rank) for i in range(IN_FLIGHT)], 2 ** len(pieces)
    with late_exchanges():
        for halves in pieces:
            waits = [link.start(x, lambda x: (2 * x, None), dtype, "", halves) for x in found]
            found = [wait()[0].clone() for wait in waits]  # the copy reads each result at once
    differences: list[Difference] = []
    for index, result in enumerate(found):
        plain, exact = torch.zeros_like(result), torch.zeros_like(result, dtype=wider(dtype))
        for x in map(partial(term, index), range(group.size)):
            plain, exact = plain + sent(x), exact + x
        differences += compare("exchanged sum", result, sent(factor * plain), factor * exact, FLOORS[dtype])
    return differences
