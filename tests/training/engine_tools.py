"""Models, batches and a one-process reference for the tests of engines and checkpoints."""

import dataclasses
import functools
import zlib

import torch
import torch.nn.functional as F
from torch import nn

from stretto.comm.mesh import Mesh, gather
from stretto.config import OptimConfig
from stretto.data import Batch
from stretto.nn import GPTConfig, LanguageModel, add_lora, shards
from stretto.training.checkpoint.boxes import view_boxes
from stretto.training.engines import build_engine
from tests.ranks import DEVICE

VOCAB, LENGTH, ROWS = 37, 11, 6
# At TP=2 the heads are uneven and the KV head is shared.
LLAMA = GPTConfig(
    VOCAB, 18, 2, 3, kv_heads=1, head_size=4, ffn_size=23, norm="rms", activation="silu", gated=True,
    positions="rope", tied=False,
)  # fmt: skip
GPT2 = GPTConfig(VOCAB, 15, 2, 3, max_positions=LENGTH)
# The second layer reads the first one's keys and values, and each has an embedding of its own.
_LAYER = dataclasses.replace(LLAMA.layer(0), norms="both", has_output_scale=True, embedding_size=5)
CARRYING = LLAMA.with_layers([_LAYER, _LAYER.with_attention(kv_from=0)])
# LoRA's options. At TP 2 the second rank has none of the tokens, and both hold the one KV head.
CHOSEN = {
    "targets": ["qkv.0", "qkv.2", "down"],
    "also_train": ["blocks.1.feed_forward.up"],
    "tokens": [3, 4, 9],
}
# Adam hides the scale of a gradient unless `eps` is of its size.
OPTIM = OptimConfig(lr=0.01, eps=1e-3, weight_decay=0.1, clip=0.25)


@functools.cache
def _mesh(tp, world):
    return Mesh(tp, DEVICE)


def mesh_of(group, tp):
    return _mesh(tp, group and group.size())


def awkward(shard, values):
    """A Fill with non-zero biases and LoRA factors and non-unit norms, the same at every layout."""
    full = torch.randn(shard.shape, generator=torch.Generator().manual_seed(zlib.crc32(shard.name.encode())))
    full = full * 0.2 + ("norm.weight" in shard.name)
    for span, piece in shard.pieces(values):
        piece.copy_(torch.atleast_1d(full).narrow(shard.dim, span.start, len(span)))


def make_model(config, group=None, lora=False, lora_dropout=0.0, **options):
    model = LanguageModel(config, group=group, device="meta", **options)
    if lora:
        add_lora(model, 3, 5.0, dropout=lora_dropout, **(CHOSEN if lora == "chosen" else {}))
    return model


def make_engine(
    group, tp, zero, config=LLAMA, *, dtype=torch.float32, offload=False, optim=OPTIM, graphs=False, **options
):
    mesh = mesh_of(group, tp)
    model = make_model(config, mesh.tp_group, **options) if isinstance(config, GPTConfig) else config()
    return build_engine(model, awkward, mesh, optim, dtype=dtype, zero=zero, offload=offload, graphs=graphs)


def rows_of(step):
    """Packed rows as (ids, labels, where a second document starts), with very unequal numbers of targets."""
    random = torch.Generator().manual_seed(step)
    ids = torch.randint(VOCAB, (ROWS, LENGTH), generator=random)
    masked = torch.rand(ROWS, LENGTH, generator=random) < torch.linspace(0, 0.8, ROWS)[:, None]
    cuts = torch.randint(1, LENGTH, (ROWS,), generator=random)
    labels = ids.masked_fill(masked, -100)
    labels[:, 0] = labels[torch.arange(ROWS), cuts] = -100
    return list(zip(ids, labels, cuts.tolist(), strict=True))


def batch_of(rows):
    ids, labels, cuts = zip(*rows, strict=True)
    offsets = [offset for i, cut in enumerate(cuts) for offset in (i * LENGTH, i * LENGTH + cut)]
    return Batch(torch.stack(ids), torch.stack(labels), torch.tensor([*offsets, len(rows) * LENGTH]))


def targets_of(rows):
    return sum(int((labels >= 0).sum()) for _, labels, _ in rows)


def train(engine, steps, rows_of=rows_of, lr=OPTIM.lr):
    """[loss, norm] of each step. Micro-batches of two rows split the batch, and of one the sequence."""
    mesh, history = engine.mesh, []
    for step in steps:
        rows = rows_of(step)
        rows += [(rows[0][0], torch.full((LENGTH,), -100), 1)] * (-len(rows) % mesh.replicas)
        mine = torch.arange(len(rows)).chunk(mesh.replicas)[mesh.replica].split(2)
        batches = [batch_of([rows[n] for n in numbers]) for numbers in mine]
        seeds = [1000 * step + 10 * i + mesh.replica for i in range(len(mine))]
        loss = engine.accumulate(batches, 1 / targets_of(rows), seeds).item()
        history.append([sum(gather(loss, mesh.control)) / mesh.tp, engine.step(lr).item()])
    return torch.tensor(history, dtype=torch.float64)


@functools.cache
def reference(config, steps, lora=False, rows_of=rows_of):
    """The same training by hand, all rows at once: its history and its final weights."""
    if isinstance(config, GPTConfig):
        model = make_model(dataclasses.replace(config), lora=lora).to_empty(device="cpu")
        with torch.no_grad():
            for shard in shards(model):
                awkward(shard, shard.parameter)
    else:
        model = config()
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": OPTIM.weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    adam, history = torch.optim.AdamW(groups, OPTIM.lr, tuple(OPTIM.betas), OPTIM.eps), []
    for step in range(steps):
        rows = rows_of(step)
        batch = batch_of(rows)
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        loss = model(batch.ids, batch.labels, offsets=batch.offsets, reduction="sum") / targets_of(rows)
        loss.backward()
        history.append([loss.item(), nn.utils.clip_grad_norm_(trained, OPTIM.clip).item()])
        adam.step()
    return torch.tensor(history, dtype=torch.float64), {n: p.detach() for n, p in model.named_parameters()}


def state_of(engine):
    """Every logical tensor of the state. Ranks that hold the same element must agree bit for bit."""
    mine = [
        (b.key, b.shape, b.offsets, b.values.cpu().clone()) for p in engine.views() for b in view_boxes(p)
    ]
    state = {}
    for key, shape, offsets, values in (box for boxes in gather(mine, engine.mesh.control) for box in boxes):
        full = state.setdefault(key, torch.full(shape, torch.nan))
        place = full[tuple(slice(o, o + n) for o, n in zip(offsets, values.shape, strict=True))]
        assert ((place == values) | place.isnan()).all(), f"the copies of {key} differ"
        place.copy_(values)
    assert not any(values.isnan().any() for values in state.values())
    return state


def working_weights(engine):
    with engine.whole():
        return [shard.parameter.detach().cpu().clone() for shard in engine.shards]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Ordinary(nn.Module):
    """A user's class that knows nothing of Stretto: real parameters, a tie, buffers, a part it never uses."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCAB, 7)
        self.sparse = nn.Embedding(VOCAB, 7, sparse=True)
        self.mix = nn.Conv1d(7, 7, 3)
        self.unused = nn.Linear(7, 5)
        self.head = nn.Linear(7, VOCAB)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.fixed = nn.Parameter(torch.randn(7), requires_grad=False)
        self.register_buffer("table", torch.randn(LENGTH, 7), persistent=False)
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, ids, labels, offsets, reduction):
        self.passes = self.passes + self.training
        x = self.embedding(ids) + self.sparse(ids) + self.fixed + self.table.to(self.fixed.dtype)
        x = self.mix(F.pad(x.mT, (2, 0))).mT.tanh() * self.gain
        return F.cross_entropy(self.head(x)[:, :-1].mT.float(), labels[:, 1:], reduction=reduction)
