"""A sublayer whose result would depend on the layout is refused on its first pass; its honest twin is not."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from stretto import StrettoError, nn
from tests.nn.cases import assert_gradients, batch, build, check_loss, gradients, loaded, randn
from tests.ranks import DEVICE, assert_near

WIDTH, INNER, HEAD = 10, 24, 4


class Own(torch.nn.Module):
    """A sublayer whose equation is `body(self, x, context)`. `extra(local width)` makes one more part."""

    def __init__(self, group, body, extra=lambda local: None, **options):
        super().__init__()
        parts = options.get("parts", 1)
        self.body, self.up = body, nn.ColumnParallelLinear(WIDTH, parts * INNER, group=group, **options)
        self.extra = extra(len(self.up.weight) // parts)
        self.down = nn.RowParallelLinear(INNER, WIDTH, group=group, unit=options.get("unit", 1))

    def forward(self, x, context):
        return self.body(self, x, context)


def decoder_of(group, *arguments, slices=2, recompute="none", compiled=False, **options):
    attention, own = nn.Attention(WIDTH, 2, group=group), Own(group, *arguments, **options)
    block = nn.DecoderBlock(attention, own, nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH))
    return nn.ParallelContextDecoder([block], slices=slices, recompute=recompute, compiled=compiled).to(
        DEVICE
    )


def ones(*shape):
    return torch.nn.Parameter(torch.ones(shape))


def by_head(x):
    return x.unflatten(1, (-1, HEAD))


def local_gain(group, **options):
    return decoder_of(group, lambda m, x, c: m.down(m.up(x).relu() * m.extra.exp()), ones, **options)


def local_gain_of_each_head(group, **options):
    def body(m, x, context):
        return m.down((by_head(m.up(x)) * m.extra[:, None]).flatten(1))

    return decoder_of(group, body, lambda local: ones(local // HEAD), unit=HEAD, **options)


def local_norm(group, **options):
    return decoder_of(group, lambda m, x, c: m.down(m.extra(m.up(x))), torch.nn.LayerNorm, **options)


def local_softmax(group, **options):
    return decoder_of(group, lambda m, x, c: m.down(m.up(x).softmax(-1)), **options)


def gate_without_parts(group, **options):
    return decoder_of(group, lambda m, x, c: m.down(torch.mul(*m.up(x).chunk(2, -1)).repeat(1, 2)), **options)


def convolution(group, **options):
    def body(m, x, context):
        return m.down(m.up(m.extra(F.pad(x.T, (2, 0))).T))

    return decoder_of(group, body, lambda _: torch.nn.Conv1d(WIDTH, WIDTH, 3), **options)


def batch_norm(group, **options):
    return decoder_of(
        group, lambda m, x, c: m.down(m.up(m.extra(x))), lambda _: torch.nn.BatchNorm1d(WIDTH), **options
    )


def shift_in_place(group, **options):
    def body(m, x, context):
        shifted = torch.zeros(x.shape, device=x.device)
        shifted[1:] += x[:-1]
        return m.down(m.up(shifted))

    return decoder_of(group, body, **options)


def mixing_before_attention(group, **options):
    def body(m, x, context):
        q = by_head(m.up(x))
        return m.down(context.attend(q, q.cumsum(0), q).flatten(1))

    return decoder_of(group, body, unit=HEAD, **options)


def mixing_after_attention(group, **options):
    def body(m, x, context):
        return m.down(context.attend(*[by_head(m.up(x))] * 3).flatten(1).roll(1, 0))

    return decoder_of(group, body, unit=HEAD, **options)


def convolution_by_fft(group, **options):
    def body(m, x, context):
        spectrum = torch.fft.rfft(x, dim=0)
        return m.down(m.up(torch.fft.irfft(spectrum * spectrum.abs(), len(x), dim=0)))

    return decoder_of(group, body, **options)


def through_a_closure(group, **options):
    outside = torch.ones(WIDTH, device=DEVICE, requires_grad=True).sin()
    return decoder_of(group, lambda m, x, c: m.down(m.up(x * outside)), **options)


def through_parameters(group, **options):
    return decoder_of(
        group, lambda m, x, c: m.down(m.up(x * next(m.parameters()))), lambda _: ones(WIDTH), **options
    )


def through_a_hook(group, **options):
    decoder, steering = decoder_of(group, lambda m, x, c: m.down(m.up(x)), **options), ones(WIDTH).to(DEVICE)
    decoder.blocks[0].attention_norm.register_forward_hook(lambda _, __, y: y + steering)
    return decoder


def escaping_loss(group, **options):
    def body(m, x, context):
        m.logits = m.extra(x)  # which also feeds the result, as a router's do
        return m.down(m.up(x)) * m.logits.sigmoid()

    decoder = decoder_of(group, body, lambda _: torch.nn.Linear(WIDTH, 1), **options)
    seen = []
    decoder.blocks[0].feed_forward.register_forward_hook(lambda m, *_: seen.append(m.logits))
    decoder.register_forward_hook(lambda _, __, y: y + torch.cat(seen).square().mean())
    return decoder


def escaping_from_the_last_slice(group, **options):
    def body(m, x, context):
        m.auxiliary = x.square().mean()
        return m.down(m.up(x))

    decoder = decoder_of(group, body, **options)
    decoder.register_forward_hook(lambda m, _, y: y + m.blocks[0].feed_forward.auxiliary)
    return decoder


def local_loss(group, **options):
    def body(m, x, context):
        context.add_loss((inner := m.up(x)).abs().sum())
        return m.down(inner)

    return decoder_of(group, body, **options)


MISUSES = {
    local_gain: "parameter extra is sized by",
    local_gain_of_each_head: "parameter extra is sized by",
    local_norm: "mixes all of a rank's local features",
    local_softmax: "mixes all of a rank's local features",
    gate_without_parts: "parts=",
    convolution: "mixes tokens",
    batch_norm: "mixes tokens",
    shift_in_place: "mixes tokens",
    mixing_before_attention: "mixes tokens",
    mixing_after_attention: "mixes tokens",
    convolution_by_fft: "mixes tokens",
    through_a_closure: "closure",
    through_parameters: "closure",
    through_a_hook: "closure",
    escaping_loss: "context.add_loss",
    escaping_from_the_last_slice: "context.add_loss",
    local_loss: r"Partial\(value\)",
}


def first_pass(group, make, message, options):
    with pytest.raises(StrettoError, match=message):
        make(group, **options)(randn(2, 9, WIDTH).float().to(DEVICE), losses=[]).sum().backward()


@pytest.mark.parametrize("options", [{}, {"recompute": "cheap"}], ids=str)
@pytest.mark.parametrize("make", MISUSES)
def test_a_misuse_is_refused_on_the_first_pass(ranks, make, options):
    ranks.run(2, first_pass, make, MISUSES[make], options)


@pytest.mark.parametrize("make", [local_norm, convolution, through_a_closure])
def test_compilation_hides_no_misuse(ranks, make):
    ranks.run(2, first_pass, make, MISUSES[make], {"compiled": "aot_eager"})


def test_mixed_tokens_are_refused_on_one_rank_and_without_gradients_if_there_are_slices():
    x = randn(2, 9, WIDTH).float().to(DEVICE)
    with torch.inference_mode(), pytest.raises(StrettoError, match="mixes tokens"):
        convolution(None)(x)
    assert convolution(None, slices=1)(x).shape == x.shape


def test_mixing_behind_a_zero_weight_is_refused_once_that_has_moved():
    decoder = decoder_of(None, lambda m, x, c: m.down(m.up(x + m.extra * x.roll(1, 0))), lambda _: ones())
    decoder.blocks[0].feed_forward.extra.data.zero_()
    optimizer = torch.optim.Adam(decoder.parameters(), 0.01)
    with pytest.raises(StrettoError, match="mixes tokens"):
        for _ in range(4):
            decoder(randn(2, 9, WIDTH).float().to(DEVICE)).square().sum().backward()
            optimizer.step()


def test_a_sublayer_can_decline_the_audit():
    decoder, x = convolution(None), randn(2, 9, WIDTH).float().to(DEVICE)
    decoder.blocks[0].feed_forward.stretto_audit = False
    assert decoder(x).shape == x.shape


def hooked_on_the_first_rank(group):
    (model, weights), seen = build(group, "gpt2", slices=2), []
    if group.rank() == 0:
        model.decoder.blocks[0].feed_forward.up.register_forward_hook(lambda _, __, y: seen.append(y))
    check_loss(model, weights, *batch(model.config))
    torch.save(seen, file := io.BytesIO())
    assert all(map(torch.equal, torch.load(io.BytesIO(file.getvalue())), seen))
    model, _ = build(group, "gpt2", slices=2)
    if group.rank() == 0:
        model.decoder.blocks[0].feed_forward_norm.register_forward_hook(lambda *_: None)
    with pytest.raises(StrettoError, match="hook on some ranks only"):
        model.loss(*batch(model.config))


def test_one_rank_may_watch_a_sublayer_and_save_what_it_saw_but_not_a_norm(ranks):
    ranks.run(2, hooked_on_the_first_rank)


def probe_from_a_hook(group):
    model, _ = build(group, "gpt2", slices=2)
    options, found = {"group": group, "dtype": torch.float64, "device": DEVICE}, []
    probe = torch.nn.Sequential(
        nn.ColumnParallelLinear(10, 8, **options), nn.RowParallelLinear(8, 3, **options)
    )
    sublayer = model.decoder.blocks[0].feed_forward
    sublayer.register_forward_pre_hook(lambda _, x: found.append((x[0].detach(), probe(x[0].detach()))))
    model.loss(*batch(model.config))
    assert found and all(torch.equal(y, probe(x)) for x, y in found)


def test_a_hook_may_call_layers_that_are_not_in_the_block(ranks):
    ranks.run(2, probe_from_a_hook)


def statistics_after_one_pass(group):
    def body(m, x, context):
        return m.down(m.up(m.extra(x)))

    torch.manual_seed(0)
    decoder = decoder_of(
        group,
        body,
        lambda _: torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH)),
        slices=1,
    )
    loaded(decoder.blocks[0].attention)
    decoder(randn(2, 9, WIDTH).float().to(DEVICE))
    norm = decoder.blocks[0].feed_forward.extra[1]
    return torch.cat([norm.running_mean, norm.running_var, norm.num_batches_tracked[None]]).cpu()


def test_the_audit_leaves_running_statistics_alone(ranks):
    assert_near(ranks.run(2, statistics_after_one_pass)[0], statistics_after_one_pass(None), 1e-5)


def test_a_users_compiled_function_still_compiles():
    graphs = []
    helper = torch.compile(
        lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    decoder = decoder_of(None, lambda m, x, c: m.down(helper(m.up(x))))
    for _ in range(2):
        decoder(randn(2, 9, WIDTH).float().to(DEVICE))
    assert graphs


class Doubling(torch.autograd.Function):
    """As a Triton kernel would: into new memory and then in place, unseen by torch."""

    @staticmethod
    def forward(ctx, x):
        y, z = torch.empty_like(x), x.clone()
        with _disable_current_modes():
            y.copy_(x)
            z.mul_(3)
        return z - y

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def own_kernel(group, **options):
    return decoder_of(group, lambda m, x, c: m.down(Doubling.apply(m.up(x))), **options)


def complex_rotation(group, **options):
    def body(m, x, context):
        z = torch.view_as_complex(m.up(x).unflatten(1, (-1, 2)).clone())
        return m.down(torch.view_as_real(z.mul_(0.6 + 0.8j)).flatten(1))

    return decoder_of(group, body, unit=2, **options)


def scan_by_chunks(group, **options):
    def body(m, x, context):
        inner = m.up(x)
        return m.down(context.extend(inner)[: -len(x)].sum(0) + inner.cumsum(0))

    return decoder_of(group, body, **options)


def one_head_a_rank_without_unit(group, **options):
    def body(m, x, context):
        return m.down(context.attend(*[m.up(x).unflatten(1, (-1, INNER // 2))] * 3).flatten(1))

    return decoder_of(group, body, **options)


def per_head_norm(group, **options):
    def body(m, x, context):
        return m.down(m.extra(by_head(m.up(x))).flatten(1))

    return decoder_of(group, body, lambda _: torch.nn.LayerNorm(HEAD), unit=HEAD, **options)


def slope_of_each_head_by_rank(group, **options):
    def body(m, x, context):
        (span,) = m.up.spans[m.up.group.rank]
        return m.down((by_head(m.up(x)) * m.extra[span.start // HEAD : span.stop // HEAD, None]).flatten(1))

    return decoder_of(group, body, lambda _: ones(INNER // HEAD), unit=HEAD, **options)


def gated(group, **options):
    return decoder_of(group, lambda m, x, c: m.down(torch.mul(*m.up(x).chunk(2, -1))), parts=2, **options)


def routed(group, **options):
    """Tokens are gathered and scattered, but never mixed; and the router has a loss of its own."""

    def body(m, x, context):
        chances, inner = m.extra(x).softmax(-1), m.up(x)
        y = torch.zeros_like(inner)
        for expert, activate in enumerate((torch.sin, torch.tanh)):
            (tokens,) = (chances.argmax(-1) == expert).nonzero(as_tuple=True)
            y.index_add_(0, tokens, activate(inner[tokens]) * chances[tokens, expert, None])
        context.add_loss(chances.square().sum())
        context.add_loss(nn.Partial(inner.abs().sum()))
        m.logged = chances
        return m.down(y)

    decoder = decoder_of(group, body, lambda _: torch.nn.Linear(WIDTH, 2), **options)
    decoder.blocks[0].feed_forward.register_forward_hook(lambda m, *_: m.logged.mean().item() and None)
    return decoder


def with_losses(group, **options):
    def body(m, x, context):
        context.add_loss((m.extra * x).square().sum())
        context.add_loss(nn.Partial((inner := m.up(x)).sin().sum()))
        return m.down(inner)

    return decoder_of(group, body, lambda _: ones(WIDTH), **options)


def like_one_process(group, make, options):
    model, alone = make(group, **options), make(None, slices=1)
    for each in (model, alone):
        loaded(each.to(torch.float64))
    x = randn(1, 12, WIDTH).to(DEVICE)
    for _ in range(2):  # the audited pass, and one after it
        model.zero_grad()
        found, expected = [], []
        found.append(model(x, losses=found).sin().sum())
        expected.append(alone(x, losses=expected).sin().sum())
        assert_near(sum(found), sum(expected), 1e-10)
        sum(found).backward()
        grads = gradients(sum(expected), dict(alone.named_parameters()))
        assert_gradients(model, {name: grad.cpu() for name, grad in grads.items()})


@pytest.mark.parametrize("tp", [2, 3, 4])
@pytest.mark.parametrize("make", [per_head_norm, slope_of_each_head_by_rank, gated, routed])
def test_an_honest_sublayer_passes(ranks, make, tp):
    ranks.run(tp, like_one_process, make, {})


@pytest.mark.parametrize("make", [own_kernel, complex_rotation, scan_by_chunks, one_head_a_rank_without_unit])
def test_an_unusual_sublayer_passes(ranks, make):
    ranks.run(2, like_one_process, make, {})


@pytest.mark.parametrize(
    "options", [{"recompute": "cheap"}, {"compiled": "aot_eager", "recompute": "full"}], ids=str
)
def test_auxiliary_losses_are_recomputed_and_compiled(ranks, options):
    ranks.run(2, like_one_process, with_losses, options)


def test_an_auxiliary_loss_is_what_the_sublayer_added():
    model, _ = build(None, "gpt2", slices=2)
    ids, labels = batch(model.config)

    def body(m, x, context):
        context.add_loss(m.extra * len(x))
        return m.down(m.up(x))

    model.decoder.blocks[0].feed_forward = own = Own(None, body, lambda _: ones()).to(DEVICE, torch.float64)
    losses = []
    plain = F.cross_entropy(model(ids, losses=losses)[:, :-1].mT, labels[:, 1:].to(DEVICE), reduction="sum")
    total = model.loss(ids, labels, reduction="sum")
    total.backward()
    assert_near(total, plain + ids.numel(), 1e-10)
    assert losses == [ids.numel()] and own.extra.grad == ids.numel()
    with pytest.raises(StrettoError, match="nothing would train on that loss"):
        model(ids)


def clipped(group, clip, optimizer):
    model, _ = build(group, "gpt2", dtype=torch.float32)
    optimizer = optimizer(model.parameters(), lr=1e-2)
    for step in range(12):
        optimizer.zero_grad()
        try:
            model.loss(*batch(model.config, seed=step)).backward()
        except StrettoError as error:
            return step, str(error)
        clip(model, 0.1)
        optimizer.step()
    return None


def torchs_clip(model, limit):
    torch.nn.utils.clip_grad_norm_(model.parameters(), limit)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_torchs_clipping_is_noticed_within_a_few_steps(ranks, optimizer):
    first, second = ranks.run(2, clipped, torchs_clip, optimizer)
    assert first == second and first[0] <= 4 and "stretto.nn.clip_grad_norm_" in first[1]
    assert ranks.run(2, clipped, nn.clip_grad_norm_, optimizer) == [None, None]
