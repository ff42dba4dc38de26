"""Decoder blocks. Each states its equations as steps; a decoder decides when they run."""

from typing import Any

from torch import Tensor, nn

from stretto.comm import Group, Partial
from stretto.comm.links import Link
from stretto.nn.builtin import builtin
from stretto.nn.guards import Guards
from stretto.nn.inspection import Traits, agree_on_ordinary_parameters, require_fit, term_of
from stretto.nn.passes import Pass
from stretto.nn.sharding import ShardedModule, group_of
from stretto.nn.sublayers import rate
from stretto.overlap import Context, Packing
from stretto.overlap.schedule import Handles, Schedule
from stretto.overlap.slices import Offsets
from stretto.overlap.steps import Runner, Step
from stretto.runtime.private import never_compiled


@builtin
class DecoderBlockBase(nn.Module):
    """Two sublayers and their norms.

    A sublayer is any module from `x [tokens, hidden]` to the same shape: column-parallel layers,
    anything local, then a row-parallel layer. One that mixes tokens takes `(x, context)`. Other
    parameters in it count as replicated, and start from the first rank's values.
    """

    def __init__(
        self,
        attention: nn.Module,
        feed_forward: nn.Module,
        attention_norm: nn.Module,
        feed_forward_norm: nn.Module | None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention = attention_norm, attention
        self.feed_forward_norm, self.feed_forward = feed_forward_norm, feed_forward
        self.dropout = nn.Dropout(dropout)
        self.group, self.guards = Group(), Guards()
        self.inspected: list[nn.Module] = []
        self.join(group_of(self))

    def steps(self) -> list[Step]:
        raise NotImplementedError

    def attend(self, x: Tensor, context: Context) -> Partial:
        return Partial(term_of(self.attention, self.traits[0], self.group, x, context))

    def feed(self, x: Tensor, context: Context) -> Partial:
        if context.wanted is None or self.traits[1].takes_context:
            return Partial(term_of(self.feed_forward, self.traits[1], self.group, x, context))
        y = term_of(self.feed_forward, self.traits[1], self.group, x[context.wanted], context)
        return Partial(y.new_zeros(x.shape).index_copy_(0, context.wanted, y))

    @never_compiled
    def forward(
        self,
        x: Any,
        offsets: Offsets = None,
        *,
        losses: list[Tensor] | None = None,
        schedule: Schedule | None = None,
    ) -> Any:
        """On its own: `x [batch, seq, hidden]` to the same, with blocking collectives.

        A decoder calls it once a pass, with its schedule and the handles of all slices.
        """
        if schedule is not None:
            return self._advance(x, schedule)
        self.inspect(self.group)
        packing, link = Packing.of_states(x, offsets), Link(self.group, background=False)
        slices = packing.cut([0, packing.rows[-1]], x.device)
        alone = Pass([*self.children()], self.steps(), slices, link, Runner(), self.guards)
        with alone.forward() as schedule:
            (y,) = schedule.leave(self._advance(schedule.enter(x.flatten(0, -2), 0.0), schedule))
        alone.hand_over_losses(losses)
        return y.view(x.shape).clone()

    def join(self, group: Group) -> None:
        self.inspect(group)
        agree_on_ordinary_parameters(self, group)

    def inspect(self, group: Group) -> None:
        """Every pass calls this, because a user may have swapped a module since the last."""
        _, *modules = self.modules()
        if modules == self.inspected and group.process_group is self.group.process_group:
            return
        for module in modules:
            if isinstance(module, ShardedModule):
                require_fit(module, group)
        self.group, self.inspected = group, modules
        self.traits = Traits.of(self.attention), Traits.of(self.feed_forward)

    def _advance(self, handles: Handles, schedule: Schedule) -> Handles:
        for _ in self.steps():
            handles = schedule.advance(handles)
        return handles


@builtin
class DecoderBlock(DecoderBlockBase):
    """h += attention(norm(h)); h += feed_forward(norm(h)). Two exchanges."""

    def steps(self) -> list[Step]:
        first, second, dropout = self.attention_norm, self.feed_forward_norm, rate(self.dropout)
        return [
            Step(first, self.attend, dropout, _present(first, self.attention)),
            Step(second, self.feed, dropout, _present(second, self.feed_forward)),
        ]


@builtin
class DecoderBlockJ(DecoderBlockBase):
    """h += attention(norm(h)) + feed_forward(norm(h)). One exchange.

    With `feed_forward_norm=None` both read the same norm (GPT-J); otherwise each its own (GPT-NeoX).
    """

    def steps(self) -> list[Step]:
        modules = _present(self.attention_norm, self.attention, self.feed_forward_norm, self.feed_forward)
        if self.feed_forward_norm is None:
            return [Step(self.attention_norm, self._both, rate(self.dropout), modules)]
        return [Step(None, self._both_normed, rate(self.dropout), modules)]

    def _both(self, x: Tensor, context: Context) -> Partial:
        return Partial(self.attend(x, context).term + self.feed(x, context).term)

    def _both_normed(self, h: Tensor, context: Context) -> Partial:
        assert self.feed_forward_norm is not None
        return Partial(
            self.attend(self.attention_norm(h), context).term
            + self.feed(self.feed_forward_norm(h), context).term
        )


def _present(*modules: nn.Module | None) -> tuple[nn.Module, ...]:
    return tuple(module for module in modules if module is not None)
