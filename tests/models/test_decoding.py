import collections
from dataclasses import replace
from unittest import mock

import pytest
import torch

from stretto import StrettoError
from stretto.models import decoding
from stretto.nn import GPTConfig
from tests.models.test_language_model import DROPPING
from tests.nn import dense
from tests.nn.cases import CONFIGS, batch, build
from tests.ranks import assert_near


def greedy(weights, config, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(dense.logits(torch.tensor([ids]), weights, config)[0, -1].argmax()))
    return ids[len(prompt) :]


def check_greedy(group, config):
    model, weights = build(group, config, slices=2)
    for prompts in ([[3, 1, 4, 1, 5, 9, 2]], [[2], [7, 1, 8, 2, 8, 1, 8], [1, 6, 1]], [[1, 2], [3, 4]]):
        made = zip(*model.generate(prompts, max_new_tokens=6), strict=True)
        assert [list(row) for row in made] == [greedy(weights, config, prompt, 6) for prompt in prompts]
    assert model.decoder.dropout.training


@pytest.mark.parametrize("tp", [1, 4])
@pytest.mark.parametrize(
    "config", [CONFIGS["gpt2"], CONFIGS["llama"], DROPPING], ids=["gpt2", "llama", "gptj"]
)
def test_the_cache_gives_the_dense_models_tokens(ranks, config, tp):
    ranks.run(tp, check_greedy, config)


def check_compiled_prompts(group, name):
    """Returns the number of compiled graphs."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    model, weights = build(group, name, compiled="aot_eager")

    def check(*lengths):
        prompts = [batch(model.config, 1, length, seed=length)[0][0].tolist() for length in lengths]
        made = zip(*model.generate(prompts, max_new_tokens=3), strict=True)
        assert [list(row) for row in made] == [greedy(weights, model.config, prompt, 3) for prompt in prompts]

    with mock.patch.object(decoding, "LONG", 5):
        check(19)
        with torch.compiler.set_stance("fail_on_recompile"):
            for lengths in ((24,), (3,), (37,), *([(7, 2, 12)] if group is None else [])):
                check(*lengths)
    assert not torch._dynamo.utils.counters["graph_break"]
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_a_compiled_model_reads_long_prompts_of_any_length_with_the_same_code(ranks):
    assert ranks.run(1, check_compiled_prompts, "llama") == [2]  # attention and feed-forward
    assert ranks.run(2, check_compiled_prompts, "gptj") == [2, 2]  # a first slice and a later one


def unlike_layers():
    """Windows, head sizes, scales and caps differ, and the last two layers read the first two's keys."""
    first = replace(CONFIGS["llama"], qk_norm=False).layer(0).with_attention(window=3, soft_cap=0.7)
    second = first.with_attention(window=None, soft_cap=None, scale=1.0, head_size=6)
    layers = [first, second, first.with_attention(kv_from=0), second.with_attention(kv_from=1, soft_cap=2.0)]
    return build(None, CONFIGS["llama"].with_layers(layers), slices=2)[0]


@pytest.mark.parametrize("lengths", [(9,), (5, 5), (1, 12, 4)], ids=str)
def test_unlike_layers_cache_shared_keys_once_and_read_only_their_window(lengths):
    model = unlike_layers()
    rows = [batch(model.config, 1, length + 3, seed=i)[0] for i, length in enumerate(lengths)]
    expected = [model(row)[0, -4:].detach() for row in rows]
    decoder, found = decoding.Decoder(model, list(lengths), max(lengths) + 3), []
    found.append(decoder.feed(torch.cat([row[0, :-3] for row in rows]), lambda logits: logits))
    windowed, _ = decoder.cache.layers.values()
    for step in range(3):
        for row, length in enumerate(lengths):
            windowed[:, row, :, : max(length + step - 2, 0)] = torch.nan  # a mask would not hide these
        found.append(decoder.feed(torch.cat([row[:, step - 3] for row in rows]), lambda logits: logits))
    assert_near(torch.stack(found, 1), torch.stack(expected), 1e-10)


def test_the_cache_takes_keys_that_are_wider_than_its_values():
    """As a GPU's autocast makes them, where they have a norm."""
    cache, k = decoding.Cache([2], 2), torch.arange(6.0).view(2, 1, 3)
    cache.store(0, torch.tensor([0, 0]), torch.tensor([0, 1]), k, -k.bfloat16())
    assert [x.tolist() for x in cache.earlier_tokens(0, 0, 2)] == [k.tolist(), (-k).tolist()]


def test_the_cache_grows():
    model, weights = build(None, "neox")
    made = [token for (token,) in model.generate([[1, 2]], max_new_tokens=70, temperature=1e-9)]
    assert (
        made
        == dense.logits(torch.tensor([[1, 2, *made]]), weights, model.config)[0, 1:-1].argmax(-1).tolist()
    )


def test_each_prompt_stops_at_its_own_stop_token():
    model, weights = build(None, "llama")
    made = {token: greedy(weights, model.config, [token], 3) for token in range(1, 23)}
    first = made[1]
    other, second = next((token, tokens) for token, tokens in made.items() if first[0] not in tokens)
    steps = list(model.generate([[1], [other]], max_new_tokens=3, stop_ids={first[0]}))
    assert steps == [[first[0], second[0]], [None, second[1]], [None, second[2]]]
    assert list(model.generate([[1]], max_new_tokens=9, stop_ids={first[0]})) == [[first[0]]]


def test_sampling_follows_temperature_top_p_and_the_limit():
    model, weights = build(None, "gpt2")
    chances = (dense.logits(torch.tensor([[4]]), weights, model.config)[0, 0, :20] / 0.7).softmax(0).tolist()
    kept = {}
    for token in sorted(range(20), key=chances.__getitem__, reverse=True):
        if sum(kept.values()) < 0.6:
            kept[token] = chances[token]
    (step,) = model.generate([[4]] * 3000, max_new_tokens=1, temperature=0.7, top_p=0.6, vocab_limit=20)
    shares = {token: count / 3000 for token, count in collections.Counter(step).items()}
    assert shares == pytest.approx(
        {token: chance / sum(kept.values()) for token, chance in kept.items()}, abs=0.03
    )


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [([[]], {}, "at least one token"), ([[1]], {"top_p": 0}, "top_p"), ([[1] * 39], {}, "learned positions")],
)
def test_bad_requests_are_refused_at_once(prompts, options, message):
    with pytest.raises(StrettoError, match=message):
        build(None, "gpt2")[0].generate(prompts, max_new_tokens=3, **options)


def test_generation_keeps_off_cudnn_which_plans_for_each_length():
    model, _ = build(None, GPTConfig(23, 16, 1, 2, max_positions=40))
    attend, allowed = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", watched):
        for _ in model.generate([[1, 2, 3]], max_new_tokens=3):
            assert torch.backends.cuda.cudnn_sdp_enabled()  # the caller's code keeps its choice
    assert allowed == [False] * 3


@pytest.mark.parametrize("temperature", [1e-45, float("inf"), float("nan")])
def test_a_temperature_that_gives_no_distribution_is_refused(temperature):
    model, _ = build(None, GPTConfig(23, 16, 1, 2, max_positions=40))
    with pytest.raises(StrettoError, match="temperature"):
        model.generate([[1]], max_new_tokens=1, temperature=temperature)
