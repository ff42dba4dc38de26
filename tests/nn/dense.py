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


def attention(x, weights, name, config):
    fused = linear(x, weights, f"{name}.qkv").view(len(x), -1, config.head_size)
    q, k, v = fused.split([config.heads, config.kv_heads, config.kv_heads], 1)
    if config.qk_norm:
        q = norm(q, weights, f"{name}.query_norm", config, "rms")
        k = norm(k, weights, f"{name}.key_norm", config, "rms")
    if config.positions == "rope":
        q, k = rotate(q, config), rotate(k, config)
    k, v = (t.repeat_interleave(config.heads // config.kv_heads, 1) for t in (k, v))
    behind = torch.arange(len(x))[:, None] - torch.arange(len(x))
    hidden = (behind < 0) | (behind >= (config.window or len(x)))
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


def documents(shape, offsets):
    rows, length = shape[:2]
    return list(itertools.pairwise(sorted({*(offsets or ()), *range(0, rows * length + 1, length)})))


def decoder(x, weights, config, offsets=None, prefix="", **sublayers):
    results = []
    for start, stop in documents(x.shape, offsets):
        h = x.flatten(0, 1)[start:stop]
        for layer in range(config.layers):
            h = block(h, weights, f"{prefix}blocks.{layer}", config, **sublayers)
        results.append(norm(h, weights, f"{prefix}norm", config))
    return torch.cat(results).view(x.shape)


def logits(ids, weights, config, offsets=None):
    x = weights["embedding.weight"][ids]
    if config.positions == "learned":
        places = torch.cat([torch.arange(stop - start) for start, stop in documents(ids.shape, offsets)])
        x = x + weights["positions.weight"][places.view(ids.shape)]
    h = decoder(x, weights, config, offsets, "decoder.")
    return h @ weights["embedding.weight" if config.tied else "head.weight"].T + weights.get("head.bias", 0)


def loss(ids, labels, weights, config, offsets=None):
    scores, labels = logits(ids, weights, config, offsets).flatten(0, 1), labels.flatten().tolist()
    surprise = scores.logsumexp(-1, keepdim=True) - scores
    places = [t for a, b in documents(ids.shape, offsets) for t in range(a + 1, b) if labels[t] != -100]
    return surprise[[t - 1 for t in places], [labels[t] for t in places]].sum() / max(len(places), 1)
