"""The embedding's scale, and the head's scale and soft cap, on every route to the loss."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from stretto.errors import StrettoError
from stretto.nn.token_rows import SCALE
from stretto.nn.vocabulary import VocabParallelEmbedding, VocabParallelHead
from stretto.ops import cross_entropy
from stretto.ops.cross_entropy import GradientSum
from tests.ops.test_cross_entropy import chunks_of, problem
from tests.ranks import DEVICE, assert_near

TOKENS = [0, 5, 6]


def compare_head(group, route, vocab):
    x, weight, bias, targets = problem(vocab=vocab)
    head = VocabParallelHead(8, vocab, True, group=group, scale=0.7, cap=2.5, device=DEVICE, dtype=x.dtype)
    own, tokens = list(head.spans[head.group.rank][0]), [token for token in TOKENS if token < vocab]
    head.weight.data, head.bias.data = weight.detach()[own], bias.detach()[own]
    ours, theirs, rows, whole = (
        [x, head.weight, head.bias],
        [x, weight, bias],
        [slice(None), own, own],
        weight,
    )
    if route == "token rows":
        head.train_tokens(tokens)
        update = torch.randn(len(tokens), 8).to(x).requires_grad_()
        held = [index for index, token in enumerate(tokens) if token in own]
        head.lora_rows.data = update.detach()[held]
        ours, theirs, rows = [*ours, head.lora_rows], [*theirs, update], [*rows, held]
        whole = weight.index_add(0, torch.tensor(tokens, device=DEVICE), SCALE * update)
    logits = 2.5 * torch.tanh(0.7 * F.linear(x, whole, bias) / 2.5)
    expected = F.cross_entropy(logits, targets, reduction="sum")
    assert_near(head(x), logits, 1e-13)
    into = GradientSum(torch.zeros_like(head.weight), x.new_tensor(0.3)) if route == "into a sum" else None
    with chunks_of(4), cross_entropy.fusion.turned_off() if route == "reference" else nullcontext():
        loss = head(x, targets, into=into)
    assert_near(loss, expected, 1e-13)
    found = list(torch.autograd.grad(0.3 * loss, ours, create_graph=route == "twice", allow_unused=True))
    if into:
        found[1] = into.total
    for part, exact, index in zip(found, torch.autograd.grad(0.3 * expected, theirs), rows, strict=True):
        torch.testing.assert_close(part, exact[index], rtol=0, atol=1e-12)


@pytest.mark.parametrize("route", ["fused", "into a sum", "token rows", "reference", "twice"])
@pytest.mark.parametrize(("size", "vocab"), [(1, 13), (3, 13), (3, 2)])
def test_a_scaled_and_capped_head(ranks, size, vocab, route):
    """With two words on three ranks, one rank has only padding, which the cap must not lift."""
    ranks.run(size, compare_head, route, vocab)


@pytest.mark.parametrize("cap", [0.0, -1.0, float("inf"), float("nan")])
def test_a_cap_must_be_a_positive_number(cap):
    with pytest.raises(StrettoError, match="positive number"):
        VocabParallelHead(8, 13, cap=cap)


@pytest.mark.parametrize(("dtype", "rounded"), [(torch.bfloat16, 55.5), (torch.float64, 3072**0.5)])
def test_the_embeddings_scale_is_rounded_to_the_weights_type(dtype, rounded):
    embedding = VocabParallelEmbedding(50, 8, scale=3072**0.5, device=DEVICE, dtype=dtype)
    assert torch.equal(embedding(torch.arange(50, device=DEVICE)), embedding.weight * rounded)
