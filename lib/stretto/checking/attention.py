"""Attention at this rank's heads, against softmax(q k^T) v under an explicit mask."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stretto.checking.bench import Bench
from stretto.checking.tolerance import Difference, Results, compare_functions, telling_cap
from stretto.models.layer_spec import AttentionSpec
from stretto.nn.linear import deal_heads
from stretto.ops.softmax import capped
from stretto.overlap import Packing, Slice
from stretto.overlap.slices import Room

DROPOUT = 0.1  # for a job that has none
DROPOUT_TOKENS = 160  # in a row. Reading the mask takes a call for each `head_size` keys.


def _kinds(bench: Bench, with_windows: bool = False) -> list[AttentionSpec]:
    """The model's attention layers, as far as the kernels can tell them apart."""
    kinds = (
        AttentionSpec(
            spec.heads,
            spec.kv_heads,
            spec.head_size,
            spec.window if with_windows else None,
            scale=spec.scale,
            soft_cap=telling_cap(spec.soft_cap),
        )
        for spec in bench.job.mixers(AttentionSpec)
    )
    return list(dict.fromkeys(kinds))


def whole_rows(bench: Bench) -> Iterator[Difference]:
    for spec in _kinds(bench):
        yield from _Case.of(bench, spec, Packing.of(2, bench.length)).compare()


def packed(bench: Bench) -> Iterator[Difference]:
    """With offsets as they are, and padded as they are for a graph."""
    for spec, room in itertools.product(_kinds(bench), (None, Room(16, bench.length))):
        yield from _Case.of(bench, spec, ragged(2, bench.length), room=room).compare()


def continuing(bench: Bench) -> Iterator[Difference]:
    """The later slice of a row: of one document, and of several, where no query sees the first keys."""
    length = bench.length
    for spec in _kinds(bench):
        for packing in (Packing.of(1, length), ragged(1, length)):
            yield from _Case.of(bench, spec, packing, start=length // 2 + 1).compare()
        # In a pipeline the last slices of a row are short beside their past.
        yield from _Case.of(bench, spec, Packing.of(1, length), start=length - length // 16).compare()


def windowed(bench: Bench) -> Iterator[Difference]:
    """The layers that have a window, or all if none has."""
    length, kinds = bench.length, _kinds(bench, with_windows=True)
    for spec in [spec for spec in kinds if spec.window] or kinds:
        window = min(max(spec.window or length, 2), length // 4)
        yield from _Case.of(bench, spec, Packing.of(1, length)).compare(window)
        yield from _Case.of(bench, spec, ragged(1, length), start=length // 2 + 1).compare(window)


def dropped(bench: Bench) -> Iterator[Difference]:
    """Backward must drop the weights that forward dropped, and these must be the right share."""
    rate = bench.job.shape.attention_dropout or DROPOUT
    length = min(bench.length, DROPOUT_TOKENS)
    for spec, (rows, start) in itertools.product(_kinds(bench), [(2, 0), (1, length // 2 + 1)]):
        case = _Case.of(bench, spec, ragged(rows, length), start)
        kept, seen = case.read_dropout_mask(rate), case.visible(0)
        weights = len(kept) * int(seen.sum())
        # Flash attention rounds the rate to 1/256. Chance adds up to six standard deviations.
        limit = 1 / 128 + 6 * math.sqrt(rate * (1 - rate) / weights)
        yield Difference("share of dropped weights", abs(1 - int(kept.sum()) / weights - rate), limit)
        yield from case.compare(0, rate, kept)


def ragged(rows: int, length: int) -> Packing:
    """Each row has a document of one token, two of random lengths, and one that spans its middle."""
    starts = []
    for first in range(0, rows * length, length):
        early, late = (torch.randint(2, length // 8, (2,)) + first).tolist()
        starts += [first, first + 1, early, late + 3 * length // 4]
    return Packing.of(rows, length, [*starts, rows * length])


@dataclass
class _Case:
    bench: Bench
    spec: AttentionSpec
    packing: Packing
    slice: Slice
    inputs: Results  # q, k and v

    @classmethod
    def of(
        cls, bench: Bench, spec: AttentionSpec, packing: Packing, start: int = 0, room: Room | None = None
    ) -> "_Case":
        """The queries are the tokens from `start` on. All three inputs are views, as they are in a model."""
        tokens = packing.rows[-1]
        heads, kv_heads = map(len, deal_heads(spec.heads, spec.kv_heads, bench.mesh.tp)[0])
        fused = bench.random(tokens, heads + 2 * kv_heads, spec.head_size)
        q, k, v = fused.split([heads, kv_heads, kv_heads], 1)
        if spec.scale:  # scores keep their usual size, since a softmax that picks one key hides faults
            q.mul_(spec.head_size**-0.5 / spec.scale)
        (slice,) = packing.cut([start, tokens], bench.device, room)
        return cls(bench, spec, packing, slice, {"q": q[start:], "k": k, "v": v})

    def compare(self, window: int = 0, rate: float = 0.0, kept: Tensor | None = None) -> Iterator[Difference]:
        grad = self.bench.random(*self.inputs["q"].shape)
        reference = partial(_reference, spec=self.spec, visible=self.visible(window), kept=kept, rate=rate)
        found = compare_functions(
            partial(self.attend, window=window, rate=rate), reference, self.inputs, grad
        )
        if len(_kinds(self.bench)) == 1:
            return found
        return (each._replace(what=f"{each.what}, at head size {self.spec.head_size}") for each in found)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int, rate: float) -> Tensor:
        if rate:  # every call draws the same mask
            torch.manual_seed(self.bench.seed)
        earlier = self.slice.earlier
        context = self.slice.context((k[:earlier], v[:earlier]))
        return context.attend(
            q, k[earlier:], v[earlier:], window, rate, scale=self.spec.scale, soft_cap=self.spec.soft_cap
        )

    def visible(self, window: int) -> Tensor:
        """`[queries, keys]`: who sees whom."""
        tokens, queries = torch.arange(self.packing.rows[-1], device=self.bench.device), len(self.slice)
        distance = tokens[-queries:, None] - tokens
        reach = self.packing.positions().to(tokens.device)[-queries:, None]
        return (distance >= 0) & (distance <= (reach.clamp(max=window - 1) if window else reach))

    def read_dropout_mask(self, rate: float) -> Tensor:
        """`[heads, queries, keys]`. Values that are columns of the identity bring out the weights."""
        q, k, v = self.inputs.values()
        tokens, size = torch.arange(len(v), device=v.device), v.shape[-1]
        weights = []
        for first in range(0, len(v), size):
            identity = tokens[:, None, None] == torch.arange(first, first + size, device=v.device)
            weights.append(self.attend(q, k, identity.expand_as(v).to(v.dtype).contiguous(), 0, rate))
        return torch.cat(weights, -1)[..., : len(v)].transpose(0, 1) != 0


def _reference(
    q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, visible: Tensor, kept: Tensor | None, rate: float
) -> Tensor:
    def attend(head: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = capped(q @ k.T * (spec.scale or spec.head_size**-0.5), spec.soft_cap)
        weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
        return (weights if kept is None else weights * kept[head] / (1 - rate)) @ v

    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    heads = enumerate(zip(q.unbind(1), k.unbind(1), v.unbind(1), strict=True))
    # Only one head's weights exist at a time.
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    return torch.stack([checkpoint(attend, head, *inputs, **options) for head, inputs in heads], 1)
