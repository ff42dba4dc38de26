"""Context decoders: a whole prompt or training batch through a stack of blocks in one pass."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from stretto.comm import Group, GroupLike, Partial
from stretto.comm.links import WIRES, Link
from stretto.errors import StrettoError, require_choice
from stretto.nn.blocks import DecoderBlockBase
from stretto.nn.builtin import builtin
from stretto.nn.costs import Arithmetic, horizon
from stretto.nn.guards import Guards
from stretto.nn.passes import Pass
from stretto.nn.rotary import Rotary
from stretto.nn.sharding import group_of
from stretto.nn.sublayers import rate
from stretto.overlap import Packing, Slice
from stretto.overlap.gradients import WeightGradients
from stretto.overlap.schedule import End, Start
from stretto.overlap.slices import Offsets, Room
from stretto.overlap.split import split
from stretto.overlap.steps import RECOMPUTE, Runner
from stretto.runtime.private import compiler_settings, never_compiled

type Head = Callable[[int, Tensor], Tensor]


@builtin
class ContextDecoder(nn.Module):
    """Runs `blocks`, then `norm`, with blocking collectives.

    `recompute` frees activations: "cheap" keeps only matmuls and attention, "full" only each
    sublayer's input. `compiled` is True or the name of a `torch.compile` back end, and suits batches
    of one shape. `dropout` acts on the input.
    """

    def __init__(
        self,
        blocks: Iterable[DecoderBlockBase],
        norm: nn.Module | None = None,
        *,
        group: GroupLike = None,
        wire: str = "exact",
        recompute: str = "none",
        compiled: bool | str = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        require_choice("wire", wire, WIRES)
        require_choice("recompute", recompute, RECOMPUTE)
        self.blocks: Any = nn.ModuleList(blocks)
        if not self.blocks:
            raise StrettoError("A decoder needs at least one block.")
        self.norm, self.dropout = norm, nn.Dropout(dropout)
        self.group = group_of(self.blocks) if group is None else Group(group)
        self.wire, self.recompute, self.compiled = wire, recompute, compiled
        self.guards = Guards()
        block: Any
        for block in self.blocks:
            if block.group.process_group is not self.group.process_group:
                block.join(self.group)

    @property
    def backend(self) -> str | None:
        return "inductor" if self.compiled is True else self.compiled or None

    def inspect(self) -> None:
        """Catch up with blocks and layers that were swapped in."""
        for block in self.blocks:
            block.inspect(self.group)

    def cuts(self, rows: Sequence[int]) -> list[int]:
        """Where to cut tokens whose rows start at the offsets `rows`."""
        return [0, rows[-1]]

    def cut(self, packing: Packing, device: torch.device, room: Room | None = None) -> list[Slice]:
        return packing.cut(self.cuts(packing.rows), device, room)

    def forward(
        self,
        x: Tensor | Partial,
        offsets: Offsets = None,
        *,
        ids: Tensor | None = None,
        losses: list[Tensor] | None = None,
        slices: Sequence[Slice] | None = None,
        head: Head | None = None,
        gradients: WeightGradients | None = None,
    ) -> Any:
        """`x [batch, seq, hidden]` or `[tokens, hidden]`, to the same shape.

        `offsets` are where documents start in the flattened batch, from 0 to the number of tokens.
        What sublayers give to `context.add_loss` is appended to `losses`, summed over all tokens.
        `ids`, one for each token, are for blocks with a layer embedding.

        To overlap a model's two ends as well, pass an embedding's `Partial` as `x`, and a function
        `head(i, x_i)`. It gets each slice as it arrives, replicated, and its results are returned
        in a list. `slices` are the result of `cut`, if the caller needed them first. `gradients` is
        the trainer's queue, for built-in blocks alone.
        """
        backend = self.backend or ("inductor" if torch.compiler.is_compiling() else None)
        return self._forward(x, offsets, ids, losses, slices, head, gradients, backend)

    @never_compiled  # the steps are compiled one by one, between the collectives
    def _forward(
        self,
        x: Tensor | Partial,
        offsets: Offsets,
        ids: Tensor | None,
        losses: list[Tensor] | None,
        slices: Sequence[Slice] | None,
        head: Head | None,
        gradients: WeightGradients | None,
        backend: str | None,
    ) -> Any:
        partial, tensor = (True, x.term) if isinstance(x, Partial) else (False, x)
        slices = slices or self.cut(Packing.of_states(tensor, offsets), tensor.device)
        tokens, decoding = tensor.flatten(0, -2), slices[0].run
        if not decoding:
            self.inspect()
        # Without a head the result is ordinary, and the final norm is an ordinary module.
        norm = self.norm if head else None
        this = Pass(
            [self.blocks, self.dropout, *([norm] if norm else [])],
            [step for block in self.blocks for step in block.steps()],
            slices,
            Link(self.group, self.wire, background=len(slices) > 1),
            decoding or self.runner(slices, tensor.dtype, backend),
            self.guards,
            gradients,
            ids=ids,
        )
        start: Start = "partial" if partial else "ordinary"
        end: End = "replicated" if head else "ordinary"
        with compiler_settings() if backend else nullcontext(), this.forward(start, end, norm) as schedule:
            handles = schedule.enter(Partial(tokens) if partial else tokens, rate(self.dropout))
            for block in self.blocks:
                handles = block(handles, schedule=schedule)
            late = norm if norm and not schedule.applies_final_norm else None
            results = [
                head(i, late(y) if late else y) if head else y for i, y in enumerate(schedule.leave(handles))
            ]
        this.hand_over_losses(losses)
        if head:
            return results
        y = torch.cat(results).view(tensor.shape)
        return y if self.norm is None else self.norm(y)

    def runner(self, slices: Sequence[Slice], dtype: torch.dtype, backend: str | None) -> Runner:
        """How to run a step on these slices."""
        if backend or self.recompute != "none":  # neither may leave anything behind in a slice
            within = (module for block in self.blocks for module in block.inspected)
            for rotary in {m.key: m for m in within if isinstance(m, Rotary)}.values():
                for slice in slices:
                    rotary.table(slice, dtype)
        return Runner(self.recompute if torch.is_grad_enabled() else "none", backend)


@builtin
class ParallelContextDecoder(ContextDecoder):
    """Cuts its input into `slices`, so that one computes while another's exchange travels.

    A batch is cut between rows; one row, or fewer rows than slices, within them. The default is two
    slices on several ranks, and one on one.
    """

    def __init__(
        self,
        blocks: Iterable[DecoderBlockBase],
        norm: nn.Module | None = None,
        *,
        slices: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(blocks, norm, **options)
        if slices is not None and not (isinstance(slices, int) and slices >= 1):
            raise StrettoError(f"slices must be a whole number from 1 up, not {slices!r}.")
        self.slices = slices or min(2, self.group.size)
        self.horizon = horizon([Arithmetic.of([block]) for block in self.blocks])

    def cuts(self, rows: Sequence[int]) -> list[int]:
        return split(rows, self.slices, self.horizon)
