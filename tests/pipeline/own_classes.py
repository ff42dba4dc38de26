"""Classes that a user might train: first those that a pipeline runs, and then those that it must refuse."""

import functools
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from stretto import GPT, nn
from stretto.overlap.steps import Step


def own(kind, change):
    """The overrides that train one of these."""
    return [f"model._target_={__name__}.{kind}", f"+model.args.change={change}"]


class Changed(GPT):
    """`model.args.change` names the function of this module that alters it."""

    def __init__(self, config, change, **options):
        super().__init__(config, **options)
        self.width, self.ranks = config.hidden_size, options["group"]
        globals()[change](self)

    def swap(self, name, make):
        for block in self.decoder.blocks:
            setattr(block, name, make(getattr(block, name)))
            block.join(self.decoder.group)


class Wrapped(torch.nn.Module):
    """A feed-forward network on `before(self, x)`."""

    inner: torch.nn.Module  # an annotation gives the class a hidden function, which is no shared state

    def __init__(self, inner, before, **attributes):
        super().__init__()
        self.inner, self.before = inner, before
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.inner(self.before(self, x))


def wrap(model, before, **attributes):
    model.swap("feed_forward", lambda inner: Wrapped(inner, before, **attributes))


class Mixer(torch.nn.Module):
    """Has an ordinary parameter, reads earlier tokens in both ways, and adds both kinds of loss."""

    def __init__(self, width, group):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(width))
        self.qkv = nn.QKVParallelLinear(width, 4, 2, 3, group=group)
        self.out = nn.RowParallelLinear(12, width, group=group, features=self.qkv.query_features)

    def forward(self, x, context):
        x = x * self.gain
        q, k, v = self.qkv(x + context.extend(x).roll(1, 0)[-len(x) :] * (context.positions > 0)[:, None])
        context.add_loss(0.01 * x.square().sum())
        context.add_loss(nn.Partial(0.01 * q.square().sum()))
        return self.out(context.attend(q.tanh(), k, v).flatten(1))


class Experts(torch.nn.Module):
    """Its shapes depend on values, it has a checkpoint within, and it counts its tokens in a buffer."""

    def __init__(self, width):
        super().__init__()
        self.router = torch.nn.Linear(width, 2)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(2))
        self.register_buffer("tokens", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.tokens += len(x) * self.training
        weight, choice = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == index)
            y = y.index_add(0, rows, checkpoint(expert, x[rows], use_reentrant=False).sin())
        return y * weight[:, None]


def sublayers(model):
    model.swap("attention", lambda _: Mixer(model.width, model.ranks))
    model.swap("feed_forward", lambda _: Experts(model.width))


def checkpointed(model):
    class Checkpointed(Wrapped):
        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False)

    model.swap("feed_forward", lambda inner: Checkpointed(inner, None))


LOG = []


def hooks(model):
    """Several change results. One logs to a list that all layers share, and nothing reads."""
    for block in model.decoder.blocks:
        block.feed_forward.register_forward_pre_hook(lambda _, arguments: arguments[0].tanh())
        block.attention.register_forward_hook(lambda _, arguments, y: y * 0.5)
        block.attention_norm.register_forward_hook(lambda _, arguments, y: LOG.append(y.norm().item()))
    model.embedding.register_forward_hook(lambda _, arguments, y: y * 2.0)
    model.decoder.norm.register_forward_hook(lambda _, arguments, y: y.sin())
    model.head.register_forward_hook(lambda _, arguments, loss: 3 * loss)


class Macaron(nn.DecoderBlock):
    """Half of a feed-forward network on each side of the attention."""

    rate = 0.0

    def steps(self):
        attend, feed = super().steps()
        first = Step(self.first_norm, self.feed_first, 0.0, (self.first_norm, self.first))
        return [first, attend, feed._replace(update=lambda x, context: self.feed(x, context) * 0.5)]

    def feed_first(self, x, context):
        return self.first(F.dropout(x, self.rate)) * 0.5


def rebuild(model, kind):
    for layer, old in enumerate(model.decoder.blocks):
        model.decoder.blocks[layer] = kind(
            old.attention, old.feed_forward, old.attention_norm, old.feed_forward_norm
        )


def own_steps(model, kind=Macaron):
    rebuild(model, kind)
    for block in model.decoder.blocks:
        block.first, block.first_norm = (
            nn.FeedForward(model.width, 7, group=model.ranks),
            nn.RMSNorm(model.width),
        )


class Smearing(nn.DecoderBlock):
    def feed(self, x, context):
        return super().feed(x.cumsum(0), context)


def mixing_step(model):
    rebuild(model, Smearing)


def mixing_sublayer(model):
    wrap(model, lambda self, x: x.cumsum(0))


def reordered(model):
    """Another decoder, without a final norm, and with other layers than the config has."""
    blocks = [*model.decoder.blocks[::-1], nn.build_block(model.config, model.ranks)]
    model.decoder = nn.ParallelContextDecoder(blocks, slices=model.decoder.slices)


def shared_constants(model):
    """Layers share their settings, and a table that the first to run builds."""

    def before(self, x):
        if not self.tables:
            self.tables["ramp"] = torch.arange(x.shape[1], dtype=x.dtype, device=x.device).mul_(0.1)
        return x * self.tables["ramp"] * self.settings.scale

    wrap(model, before, tables={}, settings=SimpleNamespace(scale=0.5))


class OwnEnds(Changed):
    """Its embedding mixes tokens. The trainer calls `loss` neither in a pipeline nor without one."""

    def embed(self, ids, slices):
        x, positions = super().embed(ids, slices).term, torch.cat([slice.positions for slice in slices])
        return nn.Partial(3 * x + x.roll(1, 0) * (positions > 0)[:, None])

    def slice_loss(self, x, targets, gradients):
        return super().slice_loss(x.tanh(), targets, gradients)

    def loss(self, *arguments, **options):
        raise NotImplementedError


def nothing(model):
    pass


def draws(model):
    """Random numbers in every place where no `torch.nn.Dropout` gives them away."""
    own_steps(model, type("Dropping", (Macaron,), {"rate": 0.3}))
    model.embedding.register_forward_hook(lambda _, arguments, y: nn.Partial(F.dropout(y.term, 0.3)))
    model.decoder.norm.register_forward_hook(lambda _, arguments, y: F.dropout(y, 0.3))


def keeping_state(model):
    """Each layer counts its tokens, and the last one does so in a frozen weight as well."""

    def before(self, x):
        self.tokens += len(x)
        if hasattr(self, "seen"):
            self.seen.data += len(x)
        return x

    model.swap("feed_forward", lambda _: torch.nn.Linear(model.width, model.width, device="meta"))
    wrap(model, before)
    for block in model.decoder.blocks:
        block.feed_forward.register_buffer("tokens", torch.zeros((), dtype=torch.long))
    block.feed_forward.seen = torch.nn.Parameter(torch.zeros(()), requires_grad=False)


def _in_call(model, number, action):
    """The last feed-forward network gets a gain of its own, on which `action` acts in one call."""

    def before(self, x):
        self.calls += 1
        return x * (action(self.gain) if self.calls == number else self.gain)

    block = model.decoder.blocks[-1]
    block.feed_forward = Wrapped(block.feed_forward, before, calls=0, gain=torch.nn.Parameter(torch.ones(())))


def bad_gradient(model):
    """The loss and all other gradients stay finite."""
    _in_call(model, 2, lambda gain: gain + (gain - gain.detach()).sqrt())


def raising(model):
    def fail(gain):
        raise ZeroDivisionError("the original error")

    _in_call(model, 13, fail)


# What follows cannot be staged.


def _first_values(box):
    """Later layers mix in the first one's input, if they find it."""

    def before(self, x):
        if self.is_first:
            box["x"] = x
        return x if box.get("x") is None else x + box["x"]

    return before


def _mark_first(model):
    for layer, block in enumerate(model.decoder.blocks):
        block.feed_forward.is_first = layer == 0


def through_a_closure(model):
    wrap(model, _first_values({}))
    _mark_first(model)


def through_a_class(model):
    def before(self, x):
        earlier, Wrapped.last = getattr(Wrapped, "last", 0), x.detach()
        return x + earlier

    wrap(model, before)


LAST = 0.0


def through_a_global_number(model):
    def before(self, x):
        global LAST
        earlier, LAST = LAST, x.mean().item()
        return x + earlier

    wrap(model, before)


def through_a_counter(model):
    def before(self, x):
        self.shared.depth = self.shared.depth % 2 + 1
        return x / self.shared.depth

    wrap(model, before, shared=SimpleNamespace(depth=0))


def through_a_buffer(model):
    shared = torch.nn.Module()
    shared.register_buffer("mean", torch.zeros(model.width), persistent=False)
    wrap(model, lambda self, x: x - self.shared.mean.lerp_(x.detach().mean(0), 0.1).clone(), shared=shared)


def backwards(model):
    """The first layer reads what the last left in the pass before."""
    first, *_, last = (block.feed_forward for block in model.decoder.blocks)
    last.register_forward_pre_hook(lambda _, arguments: setattr(first, "hint", arguments[0].detach().mean()))
    first.register_forward_pre_hook(lambda _, arguments: arguments[0] + getattr(first, "hint", 0))


def anothers_weight(model):
    wrap(model, lambda self, x: x * model.embedding.weight[0])


def the_models_buffer(model):
    model.register_buffer("calls", torch.zeros(()))
    model.decoder.blocks[-1].attention.register_forward_pre_hook(lambda *_: [model.calls.add_(1), None][1])


class Needy(Wrapped):
    def forward(self, x):
        if x.is_meta:
            raise RuntimeError("this kernel needs a real device")
        return super().forward(x)


def needy(model, **attributes):
    model.swap("feed_forward", lambda inner: Needy(inner, lambda self, x: x, **attributes))


needy_and_sharing = functools.partial(needy, notes=[])


class StashedLoss(Changed):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.decoder.blocks[0].feed_forward.register_forward_pre_hook(self.stash)

    def stash(self, module, arguments):
        self.penalty = arguments[0].square().sum()

    def slice_loss(self, x, targets, gradients):
        return super().slice_loss(x, targets, gradients) + self.penalty


def overriding(method):
    return type("Overriding", (Changed,), {method: lambda self, *a, **k: getattr(GPT, method)(self, *a, **k)})


OwnForward, OwnCall, OwnPrepare, OwnSum = map(overriding, ("forward", "__call__", "prepare", "_summed_loss"))


def block_hook(model):
    model.decoder.blocks[1].register_forward_pre_hook(lambda *_: None)


def plain_decoder(model):
    model.decoder = nn.ContextDecoder(model.decoder.blocks, model.decoder.norm)


def own_cuts(model):
    model.decoder.cuts = lambda rows: [0, rows[-1]]


class Around(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, **options):
        return self.inner(x, **options)


def wrapped_decoder(model):
    model.decoder = Around(model.decoder)
    model.decoder.cut = model.decoder.inner.cut


def loose_parameter(model):
    model.decoder.blocks[0].scale = torch.nn.Parameter(torch.ones(1))


def repeated_block(model):
    model.decoder.blocks = torch.nn.ModuleList([model.decoder.blocks[0]] * 8)


class Skipping(nn.DecoderBlock):
    def steps(self):
        return super().steps()[: 2 if self.training else 1]


def fewer_steps_in_evaluation(model):
    rebuild(model, Skipping)
