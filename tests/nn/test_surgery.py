"""Models that are rearranged, wrapped or fed in unusual ways give the one-process result, or raise."""

import copy
import gc
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from stretto import StrettoError, nn
from tests.nn import dense
from tests.nn.cases import assert_gradients, batch, build, gradients, loaded, randn
from tests.nn.test_own_sublayers import Shift
from tests.ranks import DEVICE, assert_near


class Own(torch.nn.Module):
    """A feed-forward network whose equation is `body(self, x)`."""

    def __init__(self, group, body, inner=20):
        super().__init__()
        self.body, self.gain = body, torch.nn.Parameter(torch.tensor(1.0))
        self.up = nn.ColumnParallelLinear(10, inner, group=group)
        self.down = nn.RowParallelLinear(inner, 10, group=group)

    def forward(self, x):
        return self.body(self, x)


def decoder_of(group, body=lambda m, x: m.down(m.up(x).tanh()), inner=20):
    blocks = [
        nn.DecoderBlock(
            nn.Attention(10, 2, group=group), Own(group, body, inner), nn.LayerNorm(10), nn.RMSNorm(10)
        )
        for _ in range(2)
    ]
    return nn.ParallelContextDecoder(blocks, slices=2).to(DEVICE)


def swapped_sublayer(group):
    decoder = decoder_of(group)
    decoder.blocks[0].feed_forward = nn.FeedForward(10, 6, group=group, bias=False)
    decoder.blocks[1].feed_forward = Shift(group)
    return decoder


def swapped_layer(group):
    decoder = decoder_of(group)
    decoder.blocks[1].feed_forward.up = nn.ColumnParallelLinear(10, 20, group=group)
    return decoder


def appended_ordinary_block(group):
    decoder = decoder_of(group)
    decoder.blocks.append(nn.DecoderBlockJ(torch.nn.Linear(10, 10), torch.nn.Tanh(), nn.LayerNorm(10), None))
    return decoder


def shared_parts(group):
    decoder = decoder_of(group, lambda m, x: m.down(m.up(x).relu_()) * m.gain + m.down(m.up(x.sin())))
    first, second = decoder.blocks
    second.attention, second.feed_forward.up.weight = first.attention, first.feed_forward.up.weight
    decoder.blocks.append(first)
    return decoder


def checkpoint_in_a_sublayer(group):
    return decoder_of(group, lambda m, x: m.down(checkpoint(m.up, m.gain * x, use_reentrant=False).tanh()))


def tensor_from_outside(group):
    def condition(decoder, _):
        decoder.blocks[1].feed_forward.condition = decoder.style.sin()

    decoder = decoder_of(group, lambda m, x: m.down(m.up(x + getattr(m, "condition", 0)).tanh()))
    decoder.style = torch.nn.Parameter(torch.zeros(10))
    decoder.register_forward_pre_hook(condition)
    return decoder


def checkpoint_around_a_row_layer(group):
    def body(m, x):
        return checkpoint(lambda x: m.down(m.up(x).tanh()) * m.gain, x, use_reentrant=False)

    return decoder_of(group, body)


class AlsoOutside(torch.nn.Module):
    """Calls two of a block's layers outside the block as well."""

    def __init__(self, group):
        super().__init__()
        self.decoder = decoder_of(group)

    def forward(self, x):
        inside = self.decoder.blocks[0].feed_forward
        return inside.down(inside.up(self.decoder(inside.down(inside.up(x)))).sin())


class NoLongerInside(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.before, self.after = torch.nn.Linear(10, 10), decoder_of(group).blocks[0].feed_forward

    def forward(self, x):
        return self.after(self.before(x))


def check_like_one_process(group, make):
    (model, _), (alone, _) = (loaded(make(g).to(DEVICE, torch.float64)) for g in (group, None))
    alone.slices, x = 1, randn(2, 10, 10).to(DEVICE)
    y, expected = model(x), alone(x)
    assert_near(y, expected, 1e-10)
    y.sin().sum().backward()
    grads = gradients(expected.sin().sum(), dict(alone.named_parameters()))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    assert_gradients(model, {name: grad.cpu() for name, grad in grads.items()})


@pytest.mark.parametrize(
    "make",
    [
        swapped_sublayer,
        swapped_layer,
        appended_ordinary_block,
        shared_parts,
        checkpoint_in_a_sublayer,
        tensor_from_outside,
        checkpoint_around_a_row_layer,
        AlsoOutside,
        NoLongerInside,
    ],
)
def test_same_as_one_process(ranks, make):
    ranks.run(2, check_like_one_process, make)


def no_row_layer(group):
    return decoder_of(group, lambda m, x: m.up(x))  # each rank's share is as wide as the input


def tuple_output(group):
    return decoder_of(group, lambda m, x: (m.down(m.up(x)), None))


def parametrized_weight(group):
    decoder = decoder_of(group)
    parametrizations.weight_norm(decoder.blocks[0].feed_forward.up)
    return decoder


def pruned_weight(group):
    decoder = decoder_of(group)
    prune.identity(decoder.blocks[0].feed_forward.down, "weight")
    return decoder


def reentrant_block(group):
    decoder = decoder_of(group)
    decoder.blocks[0] = checkpoint_wrapper(decoder.blocks[0], CheckpointImpl.REENTRANT)
    return decoder


def reentrant_layer(group):
    return decoder_of(
        group, lambda m, x: m.down(checkpoint(lambda x: m.up(m.gain * x), x, use_reentrant=True))
    )


def check_refused(group, make, message):
    decoder = make(group)
    with pytest.raises(StrettoError, match=message):
        decoder(torch.ones(2, 3, 10, device=DEVICE, requires_grad=True)).sum().backward()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (no_row_layer, "must end with a RowParallelLinear"),
        (tuple_output, "returned a tuple"),
        (parametrized_weight, "parametrized or pruned"),
        (pruned_weight, "parametrized or pruned"),
        (reentrant_block, "recompute="),
        (reentrant_layer, "use_reentrant=False"),
    ],
)
def test_what_would_be_wrong_is_refused(ranks, make, message):
    ranks.run(2, check_refused, make, message)


def draw_without_a_module(group):
    masks = []

    def body(m, x):
        masks.append(F.dropout(torch.ones_like(inner := m.up(x))))
        return m.down(inner * masks[-1])

    torch.manual_seed(0)
    decoder_of(group, body, inner=21)(torch.ones(2, 3, 10, device=DEVICE))
    return masks[0].flatten()[:30].tolist(), torch.rand(3, device=DEVICE).tolist()


def test_functional_dropout_differs_by_rank_and_leaves_the_callers_stream_in_step(ranks):
    (mask, after), (other_mask, other_after) = ranks.run(2, draw_without_a_module)
    assert mask != other_mask and after == other_after


def draw_nothing(group):
    decoder, before = decoder_of(group), torch.get_rng_state()
    decoder(torch.ones(2, 3, 10, device=DEVICE))
    return torch.equal(before, torch.get_rng_state())


def test_sublayers_that_draw_nothing_leave_the_callers_stream_alone(ranks):
    assert all(ranks.run(2, draw_nothing))


def load_the_first_ranks_state(group):
    layer, file = nn.ColumnParallelLinear(4, 6, group=group), io.BytesIO()
    torch.save(layer.state_dict(), file)
    twin = copy.deepcopy(layer)
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    assert twin.weight.tensor_model_parallel
    first = torch.load(io.BytesIO(layer.group.agree(file.getvalue())))
    if group.rank():
        with pytest.raises(StrettoError, match="full_state_dict"):
            layer.load_state_dict(first)
    assert torch.equal(layer.weight, twin.weight)


def test_another_ranks_state_dict_is_refused(ranks):
    ranks.run(2, load_the_first_ranks_state)


def test_a_load_that_assigns_keeps_the_tie():
    model, _ = build(None, "gpt2")
    ghost = nn.LanguageModel(model.config, device="meta")
    ghost.load_state_dict(model.state_dict(), assign=True)
    assert ghost.head.weight is ghost.embedding.weight and torch.equal(ghost.head.weight, model.head.weight)


def test_transposed_targets_are_refused():
    with pytest.raises(StrettoError, match="targets must be"):
        nn.VocabParallelHead(4, 5)(torch.ones(2, 3, 4), torch.ones(3, 2, dtype=torch.long))


def test_a_group_without_this_rank_is_refused():
    with pytest.raises(StrettoError, match="not a member"):
        nn.RowParallelLinear(4, 4, group=dist.GroupMember.NON_GROUP_MEMBER)


def test_generation_with_a_repeated_block():
    model, _ = build(None, "llama")
    model.decoder.blocks.append(model.decoder.blocks[0])
    ids = [3, 1, 4]
    for (token,) in model.generate([ids], max_new_tokens=12):
        assert token == model(torch.tensor([ids]))[0, -1].argmax()
        ids = [*ids, token]


def test_generation_refuses_mixing_that_it_cannot_cache():
    model, _ = build(None, "gpt2")
    model.decoder.blocks[0].attention = Shift(None).to(DEVICE, torch.float64)
    with pytest.raises(StrettoError, match="no other mixing"):
        list(model.generate([[3, 1, 4]], max_new_tokens=2))


def count_tensors_after_steps(group):
    model, counts = build(group, "gptj", slices=2)[0], []
    gc.freeze()  # older objects would make each count slow
    gc.disable()
    try:
        for _ in range(5):
            model(*batch(model.config))  # a graph that is dropped unused
            model(*batch(model.config)).backward()
            counts.append(sum(type(x) is torch.Tensor for x in gc.get_objects()))
    finally:
        gc.enable()
        gc.unfreeze()
    return counts


def test_steps_leave_no_tensors_for_the_cycle_collector(ranks):
    for counts in ranks.run(2, count_tensors_after_steps):
        assert counts[-1] <= counts[0] + 2  # the back end may still hold its last message


class HalvedHead(nn.VocabParallelHead):
    def forward(self, x, targets=None, *, replicated=False):
        return super().forward(x / 2, targets, replicated=replicated)


def test_a_head_of_the_users_own_takes_the_documented_arguments():
    model, weights = build(None, "gptj")
    model.head.__class__ = HalvedHead
    ids, labels = batch(model.config)
    halved = weights | {"head.weight": weights["head.weight"] / 2}
    assert_near(model.loss(ids, labels), dense.loss(ids, labels, halved, model.config), 1e-10)
