"""The oracle: a GPT on one process, a document at a time, in textbook formulas and no Stretto code."""

import itertools
import math

import torch


def norm(x, weights, name, config, kind=None):
    if (kind or config.norm) == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x / torch.sqrt((x * x).mean(-1, keepdim=True) + config.norm_eps)
    return x * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def linear(x, weights, name):
    matrix = weights[f"{name}.weight"]
    if f"{name}.lora_a" in weights:  # the tests use alpha = 2 x rank
        matrix = matrix + 2 * weights[f"{name}.lora_b"] @ weights[f"{name}.lora_a"]
    return x @ matrix.T + weights.get(f"{name}.bias", 0)


def frequency(pair, size, config):
    plain = config.rope_base ** (-2 * pair / size)
    if (scaling := config.rope_scaling) is None:
        return plain
    wavelength = 2 * math.pi / plain
    if wavelength < scaling.original_positions / scaling.high_freq_factor:
        return plain
    if wavelength > scaling.original_positions / scaling.low_freq_factor:
        return plain / scaling.factor
    blend = scaling.original_positions / wavelength - scaling.low_freq_factor
    blend /= scaling.high_freq_factor - scaling.low_freq_factor
    return plain * (blend + (1 - blend) / scaling.factor)


def rotate(x, config):
    size, columns = config.rope_size or config.head_size, list(x.unbind(-1))
    for pair in range(size // 2):
        i, j = (2 * pair, 2 * pair + 1) if config.rope_interleaved else (pair, pair + size // 2)
        angle = torch.arange(len(x), dtype=x.dtype)[:, None] * frequency(pair, size, config)
        a, b = columns[i], columns[j]
        columns[i], columns[j] = a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()
    return torch.stack(columns, -1)


def projections(x, weights, name, config):
    """Queries, keys and values."""
    fused = linear(x, weights, f"{name}.qkv").view(len(x), -1, config.head_size)
    q, k, v = fused.split([config.heads, config.kv_heads, config.kv_heads], 1)
    return placed(q, weights, f"{name}.query_norm", config), placed(k, weights, f"{name}.key_norm", config), v


def placed(x, weights, name, config):
    """Queries or keys after RoPE and their norm, which is as wide as its weight: one head, or all."""
    if f"{name}.weight" in weights:
        x = norm(x.reshape(len(x), -1, len(weights[f"{name}.weight"])), weights, name, config, "rms").view(
            x.shape
        )
    return rotate(x, config) if config.positions == "rope" else x


def attention(x, weights, name, config):
    return attend(*projections(x, weights, name, config), weights, name, config)


def attend(q, k, v, weights, name, config):
    k, v = (t.repeat_interleave(config.heads // config.kv_heads, 1) for t in (k, v))
    behind = torch.arange(len(q))[:, None] - torch.arange(len(q))
    hidden = (behind < 0) | (behind >= (config.window or len(q)))
    scores = (torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(config.head_size)).masked_fill(hidden, -math.inf)
    return linear(torch.einsum("hij,jhd->ihd", scores.softmax(-1), v).flatten(1), weights, f"{name}.out")


ACTIVATIONS = {
    "relu": lambda x: x.clamp(min=0),
    "silu": lambda x: x * torch.sigmoid(x),
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def feed_forward(x, weights, name, config):
    inner, activate = linear(x, weights, f"{name}.up"), ACTIVATIONS[config.activation]
    inner = (
        activate(inner[:, : config.ffn_size]) * inner[:, config.ffn_size :]
        if config.gated
        else activate(inner)
    )
    return linear(inner, weights, f"{name}.down")


def block(h, weights, name, config, attention=attention, feed_forward=feed_forward):
    x = norm(h, weights, f"{name}.attention_norm", config)
    after = h + attention(x, weights, f"{name}.attention", config)
    if config.block != "parallel_one_norm":
        x = norm(after if config.block == "sequential" else h, weights, f"{name}.feed_forward_norm", config)
    return after + feed_forward(x, weights, f"{name}.feed_forward", config)


def listed_blocks(h, ids, weights, prefix, config):
    """The blocks of a config with `layer_specs`, whose sizes must all be those of its flat keys."""
    embedded, keys_and_values = h, {}

    def mix(x, name):
        if spec.kv_from is None:
            q, *keys_and_values[layer] = projections(x, weights, name, config)
            return attend(q, *keys_and_values[layer], weights, name, config)
        q = linear(x, weights, f"{name}.qkv").view(len(x), -1, config.head_size)
        q = placed(q, weights, f"{name}.query_norm", config)
        return attend(q, *keys_and_values[spec.kv_from], weights, name, config)

    def embed(x, name):
        p = linear(embedded, weights, f"{name}.projection") / math.sqrt(config.hidden_size)
        p = norm(
            p,
            {"shared.weight": weights[f"{prefix}blocks.0.layer_embedding.norm_weight"]},
            "shared",
            config,
            "rms",
        )
        p = (p + weights[f"{name}.table.weight"][ids] * math.sqrt(spec.embedding_size)) / math.sqrt(2)
        gate = ACTIVATIONS[config.activation](linear(x, weights, f"{name}.gate"))
        return linear(gate * p, weights, f"{name}.out")

    def feed(x, name):
        return feed_forward(x, weights, name, config)

    for layer, spec in enumerate(config.layer_specs):
        sublayers = {"attention": mix, "feed_forward": feed} | (
            {"layer_embedding": embed} if spec.embedding_size else {}
        )
        for key, sublayer in sublayers.items():
            name = f"{prefix}blocks.{layer}.{key}"
            has_norm = spec.norms != "after" and sublayer is not embed
            y = sublayer(norm(h, weights, f"{name}_norm", config) if has_norm else h, name)
            h = h + spec.residual_scale * (
                y if spec.norms == "before" else norm(y, weights, f"{name}_post_norm", config)
            )
        h = h * weights[f"{prefix}blocks.{layer}.output_scale.weight"] if spec.has_output_scale else h
    return h


def documents(shape, offsets):
    rows, length = shape[:2]
    return list(itertools.pairwise(sorted({*(offsets or ()), *range(0, rows * length + 1, length)})))


def decoder(x, weights, config, offsets=None, prefix="", ids=None, **sublayers):
    results = []
    for start, stop in documents(x.shape, offsets):
        h = x.flatten(0, 1)[start:stop]
        if config.layer_specs:
            h = listed_blocks(h, ids if ids is None else ids.flatten()[start:stop], weights, prefix, config)
        else:
            for layer in range(config.layers):
                h = block(h, weights, f"{prefix}blocks.{layer}", config, **sublayers)
        results.append(norm(h, weights, f"{prefix}norm", config))
    return torch.cat(results).view(x.shape)


def logits(ids, weights, config, offsets=None):
    x = weights["embedding.weight"][ids]
    if config.positions == "learned":
        places = torch.cat([torch.arange(stop - start) for start, stop in documents(ids.shape, offsets)])
        x = x + weights["positions.weight"][places.view(ids.shape)]
    h = decoder(x, weights, config, offsets, "decoder.", ids)
    return h @ weights["embedding.weight" if config.tied else "head.weight"].T + weights.get("head.bias", 0)


def loss(ids, labels, weights, config, offsets=None):
    scores, labels = logits(ids, weights, config, offsets).flatten(0, 1), labels.flatten().tolist()
    surprise = scores.logsumexp(-1, keepdim=True) - scores
    places = [t for a, b in documents(ids.shape, offsets) for t in range(a + 1, b) if labels[t] != -100]
    return surprise[[t - 1 for t in places], [labels[t] for t in places]].sum() / max(len(places), 1)
