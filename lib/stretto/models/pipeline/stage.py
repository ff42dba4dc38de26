"""The arithmetic of a pipeline's actions: some parts of the model, forward, on one unit.

Between stages lies the residual stream: under tensor parallelism, this rank's shard of each slice's tokens.
It travels in one message with the values that earlier steps have handed to later ones.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stretto.comm import Partial
from stretto.comm.links import Link
from stretto.models.language_model import LanguageModel
from stretto.models.own_loss import slice_loss_of
from stretto.models.pipeline.message import Message
from stretto.models.pipeline.own_embedding import ChainEmbedding
from stretto.models.pipeline.parts import Part, has_own_embedding, parts_of
from stretto.models.pipeline.units import Unit
from stretto.nn.builtin import is_builtin
from stretto.nn.passes import Pass
from stretto.nn.sublayers import rate
from stretto.overlap.gradients import WeightGradients
from stretto.overlap.history import History
from stretto.overlap.scope import Loan, lent
from stretto.runtime.private import compiler_settings
from stretto.runtime.seeds import seed_dropout, seed_of


class StageResult(NamedTuple):
    stream: Tensor  # with what is carried beside it
    losses: list[Tensor]  # the sublayers' auxiliary ones


class StageRunner:
    """It serves the model in its present mode. `gradients` is the queue, for the built-in model alone."""

    def __init__(self, model: LanguageModel, gradients: WeightGradients | None) -> None:
        model.decoder.inspect()
        self.model, self.decoder, self.gradients = model, model.decoder, gradients
        self.parts = parts_of(model)
        self.builtin, self.own_embedding = is_builtin(model), has_own_embedding(model)
        self.embeddings: WeakKeyDictionary[History, ChainEmbedding] = WeakKeyDictionary()

    def forward(
        self, places: range, unit: Unit, stream: Tensor | None, history: History, chain: Sequence[Unit]
    ) -> StageResult:
        """The parts at `places`, except the head. The first stage has no `stream` to go on from."""
        places = range(places.start, min(places.stop, len(self.parts) - 1))
        if stream is not None and not places:
            return StageResult(stream.view_as(stream), [])
        incoming, outgoing = self.message(places.start, unit), self.message(places.stop, unit)
        x, received = (self._embed(unit, history, chain), []) if stream is None else incoming.unpack(stream)
        dtype = (x.term if isinstance(x, Partial) else x).dtype
        this = self._pass([self.parts[place] for place in places], unit, dtype, history)

        def seed(place: int) -> None:
            """Each part draws from its own seed, so the masks depend neither on the cuts nor on the order."""
            if this.drops or this.foreign:
                seed_dropout(unit.ids.device, seed_of(unit.seed, place, self.decoder.group.rank))

        with (
            compiler_settings(replayed=True) if self.decoder.backend else nullcontext(),
            this.forward("partial" if stream is None else "sharded", "sharded") as schedule,
        ):
            schedule.receive(incoming.carried, received)
            seed(0)
            handles = schedule.enter(x, rate(self.decoder.dropout) if stream is None else 0.0)
            for place in places:
                if self.parts[place].step:
                    seed(place)
                    handles = schedule.advance(handles)
            first, *others = schedule.leave(handles)
        handed = [schedule.carrier.read(outgoing.carried, i) for i in range(len(unit.slices))]
        result = StageResult(outgoing.pack(torch.cat([first, *others]) if others else first, handed), [])
        this.hand_over_losses(result.losses)
        return result

    def message(self, place: int, unit: Unit) -> Message:
        """What crosses a cut just before the part at `place`."""
        hidden_size, ranks = self.model.config.hidden_size, self.decoder.group.size
        return Message(unit.slices, self.parts[place].carried, hidden_size, ranks)

    def loss(self, unit: Unit, stream: Tensor) -> Tensor:
        """The unit's summed loss, from what the last stage has left."""
        self._seed_all_ranks_alike(unit, len(self.parts) - 1)
        losses = self.finish(
            unit, stream, lambda i, x: slice_loss_of(self.model, x, unit.targets[i], self.gradients)
        )
        return torch.stack(losses).sum()

    def finish(self, unit: Unit, stream: Tensor, head: Callable[[int, Tensor], Tensor]) -> list[Tensor]:
        """`head(i, x)` for each slice, whose `x [tokens, hidden]` is normed and replicated."""
        norm = self.decoder.norm
        this = self._pass([Part("norm", (norm,))] if norm else [], unit, stream.dtype, History(unit.slices))
        with this.forward("sharded", "replicated", norm) as schedule:
            late = norm if norm and not schedule.applies_final_norm else None
            states = schedule.leave(schedule.enter(stream, 0.0))
            return [head(i, late(x) if late else x) for i, x in enumerate(states)]

    def _seed_all_ranks_alike(self, unit: Unit, place: int) -> None:
        """For a user's embedding or head, which draws outside the exchanges."""
        if not self.builtin:
            seed_dropout(unit.ids.device, seed_of(unit.seed, place, self.decoder.group.size))

    def _embed(self, unit: Unit, history: History, chain: Sequence[Unit]) -> Partial:
        if self.own_embedding:
            self._seed_all_ranks_alike(unit, 0)
            return self.embeddings.setdefault(history, ChainEmbedding(self.model, chain)).of(unit)
        # Each unit has a backward pass of its own, in which a dense gradient would cost the whole table.
        with lent([Loan(self.model.embedding, "sparse", True)] if self.gradients else []):
            return self.model.embed(unit.ids, unit.slices)

    def _pass(self, parts: Sequence[Part], unit: Unit, dtype: torch.dtype, history: History) -> Pass:
        decoder, steps = self.decoder, [part.step for part in parts if part.step]
        # The embedding's own layers have run before the pass.
        modules = [
            m for part in parts for m in part.modules if m not in (self.model.embedding, self.model.positions)
        ]
        runner = decoder.runner(unit.slices if steps else [], dtype, decoder.backend)
        return Pass(
            modules,
            steps,
            unit.slices,
            Link(decoder.group, decoder.wire, background=len(unit.slices) > 1),
            unit.slices[0].run or runner,  # decoding brings its own
            decoder.guards,
            self.gradients,
            history,
            unit.audits,
            unit.ids,
        )
