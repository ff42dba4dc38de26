"""Decoder blocks. Each states its equations as steps; a decoder decides when they run."""

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stretto.comm import Group, Partial
from stretto.comm.links import Link
from stretto.errors import StrettoError
from stretto.nn.linear import ParallelLinear
from stretto.nn.passes import forward_pass
from stretto.nn.sharding import ShardedModule, group_of
from stretto.nn.sublayers import rate
from stretto.overlap import Context, Packing
from stretto.overlap.schedule import Schedule, Tickets
from stretto.overlap.slices import Offsets
from stretto.overlap.steps import Step, run_plainly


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
        self.takes_context = [len(_required(sublayer)) > 1 for sublayer in (attention, feed_forward)]
        self.group = Group()
        self.join(group_of(self))

    def join(self, group: Group) -> None:
        """Adopt the layers within, so that they leave their collectives to the schedule."""
        self.group = group
        for module in self.modules():
            if isinstance(module, ShardedModule):
                _adopt(module, group)
            elif not isinstance(module, nn.LayerNorm | nn.RMSNorm):
                for parameter in module.parameters(recurse=False):
                    if group.size > 1 and not parameter.is_meta:
                        parameter.data.copy_(group.agree(parameter.data.cpu()))

    def steps(self) -> list[Step]:
        raise NotImplementedError

    def attend(self, x: Tensor, context: Context) -> Partial:
        return self._term(self.attention(x, context) if self.takes_context[0] else self.attention(x), x)

    def feed(self, x: Tensor, context: Context) -> Partial:
        if self.takes_context[1]:
            return self._term(self.feed_forward(x, context), x)
        if context.wanted is None:
            return self._term(self.feed_forward(x), x)
        few = x[context.wanted]
        y = self._term(self.feed_forward(few), few).term
        return Partial(y.new_zeros(x.shape).index_copy_(0, context.wanted, y))

    def _term(self, y: Tensor | Partial, x: Tensor) -> Partial:
        if not isinstance(y, Partial):  # a sublayer of ordinary modules: every rank computed it all
            y = Partial(y * 0 if self.group.rank else y)
        if y.term.shape != x.shape:
            raise StrettoError(
                f"A sublayer turned {list(x.shape)} into {list(y.term.shape)}. It must keep the shape, "
                "and if it has a ColumnParallelLinear it must end with a RowParallelLinear."
            )
        return y

    @torch._disable_dynamo
    def forward(self, x: Any, offsets: Offsets = None, *, schedule: Schedule | None = None) -> Any:
        """On its own: `x [batch, seq, hidden]` to the same, with blocking collectives.

        A decoder calls it once a pass, with its schedule and one ticket for each slice.
        """
        if schedule is not None:
            return self._advance(x, schedule)
        packing = packing_of(x, offsets)
        slices = packing.cut([0, packing.rows[-1]], x.device)
        link = Link(self.group, background=False)
        with forward_pass([*self.children()], self.steps(), slices, run_plainly, link) as schedule:
            (y,) = schedule.leave(self._advance(schedule.enter(x.flatten(0, -2), 0.0), schedule))
        return y.view(x.shape).clone()

    def _advance(self, tickets: Tickets, schedule: Schedule) -> Tickets:
        for step in self.steps():
            with ExitStack() as scope:
                for sublayer in step.sublayers if schedule.defers else ():
                    for layer in sublayer.modules():
                        if isinstance(layer, ParallelLinear):
                            scope.enter_context(layer.deferring())
                tickets = schedule.advance(tickets)
        return tickets


class DecoderBlock(DecoderBlockBase):
    """h += attention(norm(h)); h += feed_forward(norm(h)). Two exchanges."""

    def steps(self) -> list[Step]:
        return [
            Step(self.attention_norm, self.attend, rate(self.dropout), (self.attention,)),
            Step(self.feed_forward_norm, self.feed, rate(self.dropout), (self.feed_forward,)),
        ]


class DecoderBlockJ(DecoderBlockBase):
    """h += attention(norm(h)) + feed_forward(norm(h)). One exchange.

    With `feed_forward_norm=None` both read the same norm (GPT-J); otherwise each its own (GPT-NeoX).
    """

    def steps(self) -> list[Step]:
        norm, update = (
            (self.attention_norm, self._both) if self.feed_forward_norm is None else (None, self._both_normed)
        )
        return [Step(norm, update, rate(self.dropout), (self.attention, self.feed_forward))]

    def _both(self, x: Tensor, context: Context) -> Partial:
        return Partial(self.attend(x, context).term + self.feed(x, context).term)

    def _both_normed(self, h: Tensor, context: Context) -> Partial:
        assert self.feed_forward_norm is not None
        return Partial(
            self.attend(self.attention_norm(h), context).term
            + self.feed(self.feed_forward_norm(h), context).term
        )


def packing_of(x: Tensor, offsets: Offsets) -> Packing:
    if x.dim() not in (2, 3):
        raise StrettoError(f"Expected [batch, seq, hidden] or [tokens, hidden], not {list(x.shape)}.")
    return Packing.of(len(x) if x.dim() == 3 else 1, x.shape[-2], offsets)


def _required(sublayer: nn.Module) -> list[str]:
    parameters = inspect.signature(sublayer.forward).parameters.values()
    return [
        p.name
        for p in parameters
        if p.name == "context" or (p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD)
    ]


def _adopt(layer: ShardedModule, group: Group) -> None:
    name = type(layer).__name__
    if not isinstance(layer, ParallelLinear) or getattr(layer, "gather_output", False):
        raise StrettoError(f"A sublayer cannot hold this {name}: it needs a collective of its own.")
    if layer.group.size != group.size or (
        group.size > 1 and layer.group.process_group is not group.process_group
    ):
        raise StrettoError(
            f"A {name} has another group than the layers around it: pass the same group= to all."
        )
    layer.in_block = True
