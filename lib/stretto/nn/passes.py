"""One micro-batch in flight through some blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from stretto.comm.exchange import Addition
from stretto.comm.links import Link
from stretto.errors import StrettoError
from stretto.nn.builtin import has_builtin_equation, is_builtin
from stretto.nn.costs import turns_of
from stretto.nn.guards import Audits, Guards, StepGuard
from stretto.nn.layer_embedding import FeatureParallelEmbedding
from stretto.nn.linear import parallel_linears
from stretto.nn.norm import fused
from stretto.nn.output_scale import constant_factor
from stretto.nn.replicated import summed_gradients
from stretto.ops.moves import SUM, TRUST
from stretto.overlap import Slice
from stretto.overlap.balance import Balance
from stretto.overlap.carried import TOKEN_IDS
from stretto.overlap.gradients import WeightGradients
from stretto.overlap.history import History
from stretto.overlap.schedule import End, Fusions, ParallelSchedule, Schedule, Start
from stretto.overlap.scope import Loan
from stretto.overlap.slices import Past, upload
from stretto.overlap.steps import Given, Runner, Step, StepResult
from stretto.runtime.capture import is_capturing


class Pass:
    """Owns all that belongs to one forward pass, so that modules hold none of it.

    That is the aliases of replicated parameters, the stand-ins of queued weights, the random numbers and the
    auxiliary losses. `modules` hold the parameters of `steps`. `gradients` is the trainer's queue, for the
    built-in model; without it, autograd makes every gradient. `run` is a `Runner`, except in decoding.

    Given a `history`, it is one action of a pipeline, which decides itself when the queue runs. The actions
    on one micro-batch share their `audits`, and so count as one pass.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        steps: Sequence[Step],
        slices: Sequence[Slice],
        link: Link,
        run: Callable[..., StepResult],
        guards: Guards,
        gradients: WeightGradients | None = None,
        history: History | None = None,
        audits: Audits | None = None,
        ids: Tensor | None = None,
    ) -> None:
        self.modules, self.steps, self.slices, self.link = modules, steps, slices, link
        self.group, self.gradients = link.group, gradients
        self.history, self.staged = history or History(slices), history is not None
        self.overlaps = link.background and self.group.size > 1
        self.ids = _ids_by_slice(ids, slices) if any(TOKEN_IDS in step.reads for step in steps) else {}
        self.losses: list[Tensor] = []
        self.loss_terms: list[Tensor] = []
        self.drops = any(_drops(module) for root in modules for module in root.modules())
        self.foreign: set[tuple[nn.Module, ...]] = set()  # the modules of each step that runs a user's code
        self.run, self.guard = run, None
        if not isinstance(run, Runner):
            return
        if gradients is None:
            self.foreign = {step.modules for step in steps if _runs_own_code(step)}
        if gradients is None and not self.staged:
            guards.compare_ranks(modules, self.group, slices[0].positions.device)
        self.run = runner = replace(run, random=self.drops or bool(self.foreign))
        if self.foreign:
            self.guard = StepGuard(
                guards, runner, steps, self.group, slices, {} if audits is None else audits
            )

    @contextmanager
    def forward(
        self, start: Start = "ordinary", end: End = "ordinary", final_norm: nn.Module | None = None
    ) -> Iterator[Schedule]:
        """The schedule of the steps, from a tensor of the kind `start` to one of the kind `end`."""
        run = partial(self._run_step, self.run)
        if self.group.size == 1:
            yield self._given_ids(Schedule(self.steps, self.slices, run, self.history))
            return
        aliased = () if self.gradients else self.modules  # the trainer sums once a step instead
        with self._own_random_numbers(), summed_gradients(aliased, self.group) as borrowed:
            # An exchange applies the next step's norm, before that step's block is called. A norm
            # whose weights are not there yet, or whose input needs no exchange, runs in its step.
            first, *others = *(step.norm for step in self.steps), final_norm
            norms = [None if start == "ordinary" else first, *others]
            fusible = [None if norm in borrowed else fused(norm) for norm in norms]
            schedule = ParallelSchedule(
                [self._unless_watched(step) for step in self.steps],
                self.slices,
                run,
                run if isinstance(self.run, Runner) else partial(self._run_step, Runner()),
                self.history,
                self.link,
                Fusions(fusible, [_addition(step, borrowed) for step in self.steps]),
                (start, end),
                self._balance(start == "partial", end == "replicated"),
            )
            yield self._given_ids(schedule)

    def hand_over_losses(self, losses: list[Tensor] | None) -> None:
        """Append the auxiliary losses to the caller's list, as ordinary tensors."""
        if losses is not None:
            for values, how in ((self.losses, TRUST), (self.loss_terms, SUM)):
                if values:
                    losses.append(self.group.move(torch.stack(values).sum(), how))
        elif any(loss.requires_grad for loss in self.losses + self.loss_terms):
            raise StrettoError(
                "A sublayer called context.add_loss, and nothing would train on that loss. "
                "Pass a list as losses= and add its sum to your loss, or run under torch.no_grad()."
            )

    def _given_ids(self, schedule: Schedule) -> Schedule:
        if self.ids:
            schedule.receive([TOKEN_IDS], [(self.ids[slice],) for slice in self.slices])
        return schedule

    def _unless_watched(self, step: Step) -> Step:
        """Running a sublayer in halves goes past its `forward`, so a user's code would miss the first."""
        is_whole = step.before_sum and self.gradients is None and _runs_own_code(step)
        return step._replace(before_sum=None) if is_whole else step

    def _run_step(
        self,
        run: Callable[..., StepResult],
        step: Step,
        x: Tensor,
        h: Tensor | None,
        slice: Slice,
        past: Past,
        given: Given,
    ) -> StepResult:
        if self.guard and step.modules in self.foreign:
            result = self.guard.run(step, x, h, slice, past, given)
        else:
            result = run(step, x, h, slice, past, self._queued_weights(step, slice), given)
        self.losses += result.losses
        self.loss_terms += result.loss_terms
        return result

    def _queued_weights(self, step: Step, slice: Slice) -> list[Loan]:
        if self.gradients is None or not (self.gradients.defers and torch.is_grad_enabled()):
            return []
        assert isinstance(self.run, Runner)
        # A stage queues the factors of all its steps, which are as large as what full recomputation saves.
        defer = self.run.recompute != "full" if self.staged else self.overlaps
        matrices = [
            Loan(layer, matrix.name, self.gradients.stand_in(matrix.parts, len(slice), matrix.size, defer))
            for layer in parallel_linears(step.modules)
            for matrix in layer.trained_matrices()
        ]
        return matrices + [
            Loan(table, "rows", self.gradients.rows(table.weight, self.ids[slice]))
            for table in _tables_read_by(step)
            if table.weight.requires_grad
        ]

    def _balance(self, from_partial: bool, to_head: bool) -> Balance | None:
        if self.gradients is None or self.staged or not (self.gradients.defers and self.overlaps):
            return None
        assert isinstance(self.run, Runner)
        turns = turns_of(self.steps, self.slices, self.run.recompute)
        steps = (step for step in self.steps for _ in self.slices)
        turns = [turn.halved() if step.before_sum else turn for turn, step in zip(turns, steps, strict=True)]
        return Balance(self.gradients, turns, len(self.slices), from_partial, to_head)

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Ranks drop different tokens and heads, in unequal amounts. The caller's stream stays in step."""
        device = self.slices[0].positions.device
        # A user's module may draw as well, by F.dropout for one. That shows only afterwards.
        may_draw = any(module.training for modules in self.foreign for module in modules)
        if not self.drops and (not may_draw or is_capturing(device)):
            yield
            return
        common = torch.default_generator.clone_state()
        seed = int(torch.randint(2**31, (self.group.size,), generator=common, device="cpu")[self.group.rank])
        on_gpu = device.type == "cuda"
        with torch.random.fork_rng([device] if on_gpu else []):
            own = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
            start = own.manual_seed(seed).get_state()
            yield
            drawn = self.drops or not torch.equal(start, own.get_state())
        if drawn:
            torch.set_rng_state(common.get_state())


def _ids_by_slice(ids: Tensor | None, slices: Sequence[Slice]) -> dict[Slice, Tensor]:
    if ids is None:
        return {}
    lengths = [len(slice) for slice in slices]
    if ids.numel() != sum(lengths):
        raise StrettoError(f"ids must have one id for each of the {sum(lengths)} tokens, not {ids.numel()}.")
    return dict(zip(slices, upload(ids.flatten(), slices[0].positions.device).split(lengths), strict=True))


def _tables_read_by(step: Step) -> list[FeatureParallelEmbedding]:
    roots = step.modules if TOKEN_IDS in step.reads else ()
    return [
        module for root in roots for module in root.modules() if isinstance(module, FeatureParallelEmbedding)
    ]


def _addition(step: Step, borrowed: set[nn.Module]) -> Addition | None:
    """How an exchange can end the step. It outlasts the block's call, and any weights lent for that."""
    if step.post_norm in borrowed or step.stream_scale in borrowed:
        return None
    norm, factor = fused(step.post_norm), constant_factor(step.stream_scale)
    if (norm is None) != (step.post_norm is None) or (factor is None) != (step.stream_scale is None):
        return None
    return Addition(step.dropout, norm, step.scale, factor)


def _runs_own_code(step: Step) -> bool:
    return not (has_builtin_equation(step) and all(map(is_builtin, step.modules)))


def _drops(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and module.training and module.p > 0
