"""Small models with awkward values, and comparisons with the dense oracle."""

from dataclasses import replace

import torch

from stretto.nn import GPTConfig, LanguageModel, RopeScaling, add_lora, load_full_state_dict, shards
from tests.nn import dense
from tests.ranks import DEVICE, assert_near

SMALL = {
    "vocab_size": 23,
    "hidden_size": 10,
    "layers": 2,
    "ffn_size": 13,
    "head_size": 4,
    "max_positions": 40,
}
NO_BIAS = {"qkv_bias": False, "out_bias": False, "ffn_bias": False}
CONFIGS = {
    "gpt2": GPTConfig(**SMALL, heads=5),
    "llama": GPTConfig(
        **SMALL, **NO_BIAS, heads=6, kv_heads=2, norm="rms", activation="silu", gated=True, positions="rope",
        rope_base=50.0, rope_scaling=RopeScaling(4.0, 1.0, 4.0, 16), tied=False, qk_norm=True, window=5,
    ),
    "gptj": GPTConfig(
        **SMALL, heads=3, kv_heads=1, block="parallel_one_norm", positions="rope", rope_size=2,
        rope_interleaved=True, tied=False, head_bias=True,
    ),
    "neox": GPTConfig(**SMALL, heads=4, block="parallel", activation="gelu", positions="rope", norm_eps=0.1),
}  # fmt: skip


def _listed(base, count, attention=(), **changes):
    specs = [replace(base.layer(0), **changes).with_attention(**dict(attention))] * count
    return replace(base, layers=count).with_layers(specs)


def _sharing(config):
    """The third layer reads the second one's keys and values, and the last the first one's."""
    *first, third, last = config.layer_specs
    return config.with_layers([*first, third.with_attention(kv_from=1), last.with_attention(kv_from=0)])


# Blocks that do more than add two sublayers' results.
UNLIKE = {
    "scaled": _listed(CONFIGS["gpt2"], 2, residual_scale=0.3),
    "after": _listed(replace(CONFIGS["llama"], qkv_bias=True), 2, {"qk_norm": "whole"}, norms="after"),
    "both": _listed(CONFIGS["gpt2"], 2, norms="both", residual_scale=0.7, has_output_scale=True),
    "carried": _sharing(_listed(CONFIGS["llama"], 4, norms="both", has_output_scale=True, embedding_size=5)),
}


def random_weights(module, seed=0):
    """Whole tensors for every parameter: large, with no zeros or ones. The same on all ranks."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {shard.name: shard.shape for shard in shards(module)}
    return {
        name: (0.4 * torch.randn(shape, generator=generator, dtype=torch.float64)).requires_grad_()
        for name, shape in sorted(shapes.items())
    }


def loaded(module):
    weights = random_weights(module)
    load_full_state_dict(module, weights)
    return module, weights


def build(group, config, lora=0, dtype=torch.float64, **options):
    model = LanguageModel(CONFIGS.get(config, config), group=group, dtype=dtype, device=DEVICE, **options)
    if lora:
        add_lora(model, lora, 2 * lora)
    return loaded(model)


def batch(config, rows=2, length=7, seed=1):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(config.vocab_size, (rows, length), generator=generator)
    return ids, ids.masked_fill(torch.rand(rows, length, generator=generator) < 0.2, -100)


def randn(*shape, seed=2):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def share(shard, whole):
    """This rank's part of a whole tensor."""
    return whole.index_select(
        shard.dim, torch.tensor([i for span in shard.spans for i in span], dtype=torch.long)
    )


def gradients(value, weights, **options):
    found = torch.autograd.grad(value, list(weights.values()), materialize_grads=True, **options)
    return dict(zip(weights, found, strict=True))


def trained(module):
    return [shard for shard in shards(module) if shard.parameter.requires_grad]


def assert_shares(parts, values, expected, tolerance=1e-10):
    """Each local value is its share of the expected tensor, relative to that whole tensor's norm."""
    floor = 1e-3 * max(x.norm() for x in expected.values())  # some gradients are zero but for rounding
    for shard, value in zip(parts, values, strict=True):
        assert value is not None, f"{shard.name} has no gradient"
        value = value.full_tensor() if hasattr(value, "full_tensor") else value.to_dense()
        error = (value.detach().cpu() - share(shard, expected[shard.name])).norm()
        assert error <= tolerance * max(expected[shard.name].norm(), floor), (
            f"{shard.name} is off by {error:.3g}"
        )


def assert_gradients(module, expected, tolerance=1e-10):
    parts = trained(module)
    assert_shares(parts, [shard.parameter.grad for shard in parts], expected, tolerance)


def check_loss(model, weights, ids, labels, offsets=None, tolerance=1e-10, call=None):
    """One backward pass leaves the oracle's loss and gradients."""
    model.zero_grad()
    loss = (model if call is None else call)(ids, labels, offsets=offsets)
    loss.backward()
    expected = dense.loss(ids, labels, weights, model.config, offsets)
    assert_near(loss, expected, tolerance, "loss")
    assert_gradients(model, gradients(expected, weights), tolerance)
