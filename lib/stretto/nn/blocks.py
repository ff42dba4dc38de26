"""Decoder blocks. Each states its equations as steps; a decoder decides when they run."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from stretto.comm import Group, Partial
from stretto.comm.links import Link
from stretto.errors import StrettoError
from stretto.nn.builtin import builtin
from stretto.nn.guards import Guards
from stretto.nn.inspection import Traits, agree_on_ordinary_parameters, require_fit, term_of
from stretto.nn.layer_embedding import LayerEmbedding
from stretto.nn.passes import Pass
from stretto.nn.sharding import ShardedModule, group_of
from stretto.nn.sublayers import rate
from stretto.nn.summing import first_half
from stretto.overlap import Context, Packing
from stretto.overlap.schedule import Handles, Schedule
from stretto.overlap.slices import Offsets
from stretto.overlap.steps import Runner, Step, Update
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
        attention_norm: nn.Module | None,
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
        sublayers = _present(self.attention, self.feed_forward, getattr(self, "layer_embedding", None))
        self.traits = [Traits.of(sublayer) for sublayer in sublayers]

    def _advance(self, handles: Handles, schedule: Schedule) -> Handles:
        for _ in self.steps():
            handles = schedule.advance(handles)
        return handles


@builtin
class DecoderBlock(DecoderBlockBase):
    """Each sublayer in turn, with an exchange for each. Any norm may be None.

    h += residual_scale * post_norm(attention(norm(h)))
    h += residual_scale * post_norm(feed_forward(norm(h)))
    h += residual_scale * post_norm(layer_embedding(h))      if there is one
    h = output_scale(h)                                      if there is one
    """

    def __init__(
        self,
        attention: nn.Module,
        feed_forward: nn.Module,
        attention_norm: nn.Module | None,
        feed_forward_norm: nn.Module | None,
        dropout: float = 0.0,
        *,
        attention_post_norm: nn.Module | None = None,
        feed_forward_post_norm: nn.Module | None = None,
        residual_scale: float = 1.0,
        layer_embedding: nn.Module | None = None,
        layer_embedding_post_norm: nn.Module | None = None,
        output_scale: nn.Module | None = None,
    ) -> None:
        super().__init__(attention, feed_forward, attention_norm, feed_forward_norm, dropout)
        if layer_embedding is None and layer_embedding_post_norm is not None:
            raise StrettoError("A block with a layer_embedding_post_norm needs a layer_embedding.")
        self.attention_post_norm, self.feed_forward_post_norm = attention_post_norm, feed_forward_post_norm
        self.layer_embedding, self.layer_embedding_post_norm = layer_embedding, layer_embedding_post_norm
        self.residual_scale, self.output_scale = residual_scale, output_scale
        if _present(attention_post_norm, feed_forward_post_norm, layer_embedding, output_scale):
            self.join(group_of(self))

    def steps(self) -> list[Step]:
        steps = [
            self._step(0, self.attention_norm, self.attend, self.attention, self.attention_post_norm),
            self._step(1, self.feed_forward_norm, self.feed, self.feed_forward, self.feed_forward_post_norm),
        ]
        if self.layer_embedding is not None:
            steps[0] = self._handing_on_embedding(steps[0], self.layer_embedding)
            steps.append(
                self._step(2, None, self._embed, self.layer_embedding, self.layer_embedding_post_norm)
            )
        if self.output_scale is not None:
            modules = *steps[-1].modules, self.output_scale
            steps[-1] = steps[-1]._replace(stream_scale=self.output_scale, modules=modules)
        return steps

    def _step(
        self,
        place: int,
        norm: nn.Module | None,
        update: Update,
        sublayer: nn.Module,
        post_norm: nn.Module | None,
    ) -> Step:
        return Step(
            norm,
            update,
            rate(self.dropout),
            _present(norm, sublayer, post_norm),
            post_norm,
            self.residual_scale,
            reads=self.traits[place].reads,
            writes=self.traits[place].writes,
            before_sum=partial(first_half, sublayer) if getattr(sublayer, "sums_over_ranks", False) else None,
        )

    def _embed(self, x: Tensor, context: Context) -> Partial:
        assert self.layer_embedding is not None
        return Partial(term_of(self.layer_embedding, self.traits[2], self.group, x, context))

    def _handing_on_embedding(self, step: Step, sublayer: nn.Module) -> Step:
        """The first block's input is the model's embedding, which the layer embeddings of all blocks read."""
        for module in sublayer.modules():
            if isinstance(module, LayerEmbedding) and module.first:
                writes = module.embedded, *step.writes
                return step._replace(
                    norm=None, update=self._hand_on_and_attend, writes=writes, before_sum=None
                )
        return step

    def _hand_on_and_attend(self, h: Tensor, context: Context) -> Partial:
        context.hand_on(h)
        return self.attend(h if self.attention_norm is None else self.attention_norm(h), context)


@builtin
class DecoderBlockJ(DecoderBlockBase):
    """h += attention(norm(h)) + feed_forward(norm(h)). One exchange.

    With `feed_forward_norm=None` both read the same norm (GPT-J); otherwise each its own (GPT-NeoX).
    """

    def steps(self) -> list[Step]:
        modules = _present(self.attention_norm, self.attention, self.feed_forward_norm, self.feed_forward)
        norm, update = (
            (self.attention_norm, self._both) if self.feed_forward_norm is None else (None, self._both_normed)
        )
        reads, writes = self.traits[0].reads, self.traits[0].writes
        return [Step(norm, update, rate(self.dropout), modules, reads=reads, writes=writes)]

    def _both(self, x: Tensor, context: Context) -> Partial:
        return Partial(self.attend(x, context).term + self.feed(x, context).term)

    def _both_normed(self, h: Tensor, context: Context) -> Partial:
        assert self.attention_norm is not None and self.feed_forward_norm is not None
        return Partial(
            self.attend(self.attention_norm(h), context).term
            + self.feed(self.feed_forward_norm(h), context).term
        )


def _present(*modules: nn.Module | None) -> tuple[nn.Module, ...]:
    return tuple(module for module in modules if module is not None)
