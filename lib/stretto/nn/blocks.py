"""Decoder blocks. Each states its equations as steps; a decoder decides when they run."""

import inspect
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stretto.comm import Group, Partial
from stretto.comm.links import Link
from stretto.errors import StrettoError
from stretto.nn.builtin import builtin
from stretto.nn.linear import ParallelLinear
from stretto.nn.passes import forward_pass
from stretto.nn.sharding import ShardedModule, group_of, is_foreign
from stretto.nn.sublayers import rate
from stretto.overlap import Context, Packing
from stretto.overlap.schedule import Schedule, Tickets
from stretto.overlap.slices import Offsets
from stretto.overlap.steps import Step, run_plainly


class _Traits(NamedTuple):
    """What a block knows of a sublayer."""

    takes_context: bool
    parallel: bool
    foreign: bool

    @classmethod
    def of(cls, sublayer: nn.Module) -> "_Traits":
        modules = list(sublayer.modules())
        parallel = any(isinstance(module, ParallelLinear) for module in modules)
        return cls(len(_required(sublayer)) > 1, parallel, any(map(is_foreign, modules)))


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
        self.group = Group()
        self.adopted: list[nn.Module] = []
        self.join(group_of(self))

    def join(self, group: Group) -> None:
        """Enter `group`: ordinary parameters take its first rank's values."""
        self.adopt(group)
        for module in self.modules() if group.size > 1 else ():
            if not isinstance(module, ShardedModule | nn.LayerNorm | nn.RMSNorm):
                for parameter in module.parameters(recurse=False):
                    if not parameter.is_meta:
                        parameter.data.copy_(group.agree(parameter.data.cpu()))

    def adopt(self, group: Group) -> None:
        """Have the layers within leave their collectives to the schedule.

        Every pass calls this, because a user may have swapped a module since the last.
        """
        _, *modules = self.modules()
        if modules == self.adopted and group.process_group is self.group.process_group:
            return
        for module in modules:
            if isinstance(module, ShardedModule):
                _adopt(module, group)
        self.group, self.adopted = group, modules
        self.traits = _Traits.of(self.attention), _Traits.of(self.feed_forward)

    def steps(self) -> list[Step]:
        raise NotImplementedError

    def attend(self, x: Tensor, context: Context) -> Partial:
        return self._term(self.attention, self.traits[0], x, context)

    def feed(self, x: Tensor, context: Context) -> Partial:
        if context.wanted is None or self.traits[1].takes_context:
            return self._term(self.feed_forward, self.traits[1], x, context)
        y = self._term(self.feed_forward, self.traits[1], x[context.wanted], context).term
        return Partial(y.new_zeros(x.shape).index_copy_(0, context.wanted, y))

    def _term(self, sublayer: nn.Module, traits: _Traits, x: Tensor, context: Context) -> Partial:
        watched = traits.foreign and self.group.size > 1 and not torch.compiler.is_compiling()
        first_node = torch.autograd._get_sequence_nr() if watched else 0
        y = sublayer(x, context) if traits.takes_context else sublayer(x)
        if isinstance(y, Tensor) and not traits.parallel:  # every rank computed it all
            y = Partial(y * 0 if self.group.rank else y)
        if not isinstance(y, Partial):
            raise StrettoError(
                f"A sublayer returned a {type(y).__name__}. It must return one result, "
                "and if it has a ColumnParallelLinear it must end with a RowParallelLinear."
            )
        if y.term.shape != x.shape:
            raise StrettoError(
                f"A sublayer must keep its input's shape {list(x.shape)}, not {list(y.term.shape)}."
            )
        if watched:
            _refuse_reentrant_checkpoints(y.term, first_node)
        return y

    @torch._disable_dynamo
    def forward(self, x: Any, offsets: Offsets = None, *, schedule: Schedule | None = None) -> Any:
        """On its own: `x [batch, seq, hidden]` to the same, with blocking collectives.

        A decoder calls it once a pass, with its schedule and the tickets of all slices.
        """
        if schedule is not None:
            return self._advance(x, schedule)
        self.adopt(self.group)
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


@builtin
class DecoderBlock(DecoderBlockBase):
    """h += attention(norm(h)); h += feed_forward(norm(h)). Two exchanges."""

    def steps(self) -> list[Step]:
        return [
            Step(self.attention_norm, self.attend, rate(self.dropout), (self.attention,)),
            Step(self.feed_forward_norm, self.feed, rate(self.dropout), (self.feed_forward,)),
        ]


@builtin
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


def _refuse_reentrant_checkpoints(y: Tensor, first_node: int) -> None:
    """They build their graph after the pass has ended, when nothing sums replicated gradients."""
    pending: list[Any] = [y.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or node._sequence_nr() < first_node:
            continue
        if node.name() == "CheckpointFunctionBackward":
            raise StrettoError("A checkpoint within a sublayer needs use_reentrant=False.")
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]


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
