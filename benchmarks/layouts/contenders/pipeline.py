"""torch.distributed.pipelining, with a row in each micro-batch and cuts between any two sublayers."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from benchmarks.layouts.contenders.llama import Llama
from benchmarks.layouts.contenders.peer import Peer
from benchmarks.layouts.contenders.splits import Action, Simulation, unit_costs
from benchmarks.overlap.contenders import CannotRun
from stretto.comm.mesh import gather

SINGLE = {"gpipe": pipelining.ScheduleGPipe, "1f1b": pipelining.Schedule1F1B}
LOOPED = {
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "interleaved-zb": pipelining.ScheduleInterleavedZeroBubble,
}
V_SHAPED = {"zbv": pipelining.ScheduleZBVZeroBubble, "dualpipev": pipelining.ScheduleDualPipeV}
CORE_FLOPS = 80e9  # about what a real core reaches; it only weighs transfers in the search for cuts


class LastStage(nn.Module):
    """The head belongs to it, but runs as the schedule's loss function, which has the targets."""

    def __init__(self, sublayers: list[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.sublayers, self.head = nn.Sequential(*sublayers), head

    def forward(self, x: Tensor) -> Tensor:
        return self.sublayers(x) if self.sublayers else x.clone()


class Pipeline(Peer):
    def build(self) -> nn.Module:
        self.kind = next(iter(self.options))
        if self.kind in V_SHAPED:
            self.count, self.mine = 2 * self.world, [self.rank, 2 * self.world - 1 - self.rank]
        else:
            self.count = self.world * (1 if self.kind in SINGLE else int(self.options.get("stages", 2)))
            self.mine = list(range(self.rank, self.count, self.world))
        whole = Llama(self.problem, self.recompute)
        whole.head.fused = "plain-head" not in self.options
        units, cuts = [whole.embedding, *whole.sublayers(), whole.head], self._cuts(whole.head.fused)
        parts = [units[cuts[stage] : cuts[stage + 1]] for stage in self.mine]
        modules = [LastStage(p[:-1], p[-1]) if p[-1] is whole.head else nn.Sequential(*p) for p in parts]
        self.is_last = self.count - 1 in self.mine
        self.schedule = self._schedule(modules)
        # In a V one rank has both ends. Otherwise two hold a tied weight, and add up its gradients.
        is_shared = self.config.tied and self.kind not in V_SHAPED
        self.ends = self.new_group([[0, self.world - 1]]) if is_shared else None
        self.tied = whole.head.weight if self.ends else None
        return nn.ModuleList(modules)

    def _schedule(self, modules: list[nn.Module]) -> Any:
        ids = self.problem.ids[:1]
        x = torch.empty(*ids.shape, self.config.hidden_size, requires_grad=True)
        stages = [
            pipelining.PipelineStage(module, stage, self.count, x.device, x if stage else ids, x)
            for module, stage in zip(modules, self.mine, strict=True)
        ]
        try:
            return (SINGLE | LOOPED | V_SHAPED)[self.kind](
                stages[0] if self.kind in SINGLE else stages,
                self.case.rows,
                loss_fn=lambda x, targets: modules[-1].head(x, targets),
                scale_grads=False,
            )
        except ValueError as error:
            raise CannotRun(str(error)) from None

    def _cuts(self, fused_head: bool) -> list[int]:
        case = self.case
        costs, rate = unit_costs(case, fused_head, self.recompute), case.rate(case.link) or torch.inf
        if self.count > len(costs):
            raise CannotRun(f"the model has too few layers for {self.count} stages.")
        empty = self._schedule([nn.Identity() for _ in self.mine])
        found = None
        if self.rank == 0:
            speed = case.gflops * 1e9 or CORE_FLOPS
            transfer = 4 * case.seq_len * self.config.hidden_size / rate * speed
            simulation = Simulation(self._orders(empty), costs, transfer)
            cuts = simulation.best_cuts()
            found = cuts, simulation.length(cuts) / speed
        cuts, seconds = gather(found, dist.group.WORLD)[0]
        inner = [min(max(cut - 1, 0), len(costs) - 2) for cut in cuts]  # counted in sublayers
        self.note = "layers " + " ".join(f"{(b - a) / 2:g}" for a, b in itertools.pairwise(inner))
        if case.is_scaled:
            self.note += f"; {seconds:.2f} s if simulated"
        return cuts

    def _orders(self, schedule: Any) -> list[list[Action]]:
        if self.kind in SINGLE:
            return [self._single_order(rank) for rank in range(self.world)]
        return [
            [
                Action(part.computation_type.value, part.stage_index, part.microbatch_index)
                for action in filter(None, schedule.pipeline_order[rank])
                for part in action.sub_actions or [action]
            ]
            for rank in range(self.world)
        ]

    def _single_order(self, rank: int) -> list[Action]:
        """These two schedules are loops, and not lists of actions."""
        rows = self.case.rows
        ahead = rows if self.kind == "gpipe" else self.world - 1 - rank
        timed = [(row, 0, Action("F", rank, row)) for row in range(rows)]
        timed += [(row + ahead, 1, Action("B", rank, row)) for row in range(rows)]
        return [action for *_, action in sorted(timed)]

    def passes(self) -> float:
        losses: list[Tensor] = []
        inputs = [self.problem.ids] if 0 in self.mine else []
        last = {"target": self.problem.targets, "losses": losses} if self.is_last else {}
        self.schedule.step(*inputs, **last, return_outputs=False)
        if self.tied is not None:
            dist.all_reduce(self.tied.grad, group=self.ends)
        return sum(loss.item() for loss in losses)

    def copies(self, parameter: Tensor) -> int:
        return 2 if parameter is self.tied else 1
