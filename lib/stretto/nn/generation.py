"""Generation: the prompts go through the overlapped decoder once, then tokens come from a cache."""

import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.errors import StrettoError
from stretto.nn.vocabulary import check_ids
from stretto.overlap import Context, Packing, Slice
from stretto.overlap.slices import Past


class Cache:
    """Each layer's keys and values, `[2, prompts, kv heads, room, size]`, by position."""

    def __init__(self, lengths: list[int]) -> None:
        self.layers: dict[Hashable, Tensor] = {}
        self.prompts, self.longest, self.ragged = len(lengths), max(lengths), len(set(lengths)) > 1

    def store(self, layer: Hashable, rows: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> Tensor:
        held = self.layers.get(layer)
        if held is None:
            held = k.new_zeros(2, self.prompts, k.shape[1], 0, k.shape[2])
        if held.shape[3] < self.longest:
            held = self.layers[layer] = F.pad(held, (0, 0, 0, self.longest * 5 // 4 + 64 - held.shape[3]))
        held[0, rows, :, positions], held[1, rows, :, positions] = k, v.to(k.dtype)
        return held[:, :, :, : self.longest]


@dataclass(eq=False, kw_only=True)
class _CachedSlice(Slice):
    cache: Cache
    rows: Tensor  # the prompt of each token
    decoding: bool

    def context(self, layer: Hashable, past: Past) -> Context:
        return _CachedContext(self, past, layer)


class _CachedContext(Context):
    slice: _CachedSlice

    def __init__(self, slice: _CachedSlice, past: Past, layer: Hashable) -> None:
        super().__init__(slice, past)
        self.layer = layer

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None, dropout: float = 0.0
    ) -> Tensor:
        cache = self.slice.cache
        keys, values = cache.store(self.layer, self.slice.rows, self.positions, k, v)
        if not self.slice.decoding:
            return super().attend(q, k, v, window, dropout)
        if not q.numel():
            return q
        mask = None
        if cache.ragged or (window and window < cache.longest):
            behind = (self.positions[:, None] - torch.arange(cache.longest, device=q.device))[:, None, None]
            mask = (behind >= 0) & (behind < (window or cache.longest))
        # The heads that share a KV head act as its queries, so keys are read once.
        return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), keys, values, mask).flatten(
            1, 2
        )


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    stop_ids: Collection[int] = (),
    vocab_limit: int | None = None,
    seed: int = 0,
) -> Iterator[list[int | None]]:
    """Yields one token for each prompt at each step: a stop token last, then None.

    Temperature 0 is greedy. Ids from `vocab_limit` up, which a tokenizer may lack, are never chosen.
    Every rank calls it alike and gets the same tokens.
    """
    if not prompts or not all(len(prompt) for prompt in prompts):
        raise StrettoError("Every prompt needs at least one token.")
    if max_new_tokens < 0 or not temperature >= 0 or not 0 < top_p <= 1:
        raise StrettoError(
            "max_new_tokens and temperature must not be negative, and top_p must be in (0, 1]."
        )
    ids = torch.tensor(list(itertools.chain(*prompts)))
    check_ids(ids, model.config.vocab_size, "token id")
    model.check_length(max(map(len, prompts)) + max(max_new_tokens - 1, 0))

    def tokens() -> Iterator[list[int | None]]:
        decoder, random = _Decoder(model, [len(p) for p in prompts]), torch.Generator().manual_seed(seed)
        fed, stopped = ids, [False] * len(prompts)
        for _ in range(max_new_tokens):
            fed = _sample(decoder.feed(fed)[:, :vocab_limit], temperature, top_p, random)
            step = [None if over else token for token, over in zip(fed.tolist(), stopped, strict=True)]
            yield step
            stopped = [token is None or token in stop_ids for token in step]
            if all(stopped):
                return

    return tokens()


class _Decoder:
    """Feeds the prompts, then one token for each."""

    def __init__(self, model: Any, lengths: list[int]) -> None:
        self.model, self.device, self.cache = model, model.device, Cache(lengths)
        self.dropouts = [m for m in model.modules() if isinstance(m, torch.nn.Dropout) and m.p and m.training]
        self.rows = torch.arange(len(lengths), device=self.device)
        self.positions = torch.tensor(lengths, device=self.device)
        offsets = [0, *itertools.accumulate(lengths)]
        slices = model.decoder.cut(Packing(offsets, offsets), self.device)
        sizes = [len(slice) for slice in slices]
        owners = self.rows.repeat_interleave(self.positions)
        self.slices = [
            _CachedSlice(**vars(slice), cache=self.cache, rows=rows, decoding=False)
            for slice, rows in zip(slices, owners.split(sizes), strict=True)
        ]
        self.last = (owners != F.pad(owners[1:], (0, 1), value=-1)).split(sizes)

    @torch.no_grad()
    def feed(self, ids: Tensor) -> Tensor:
        """The logits for each prompt's next token, `[prompts, vocab]`."""
        model, first = self.model, self.slices[0]
        for dropout in self.dropouts:
            dropout.eval()
        try:
            x = model.embed(ids.to(self.device), self.slices)
            ends = model.decoder(
                x, slices=self.slices, head=lambda i, x: x if first.decoding else x[self.last[i]]
            )
        finally:
            for dropout in self.dropouts:
                dropout.train()
        self.slices = [
            _CachedSlice(
                self.positions,
                first.offsets,
                first.bounds,
                0,
                cache=self.cache,
                rows=self.rows,
                decoding=True,
            )
        ]
        self.positions = self.positions + 1
        self.cache.longest += 1
        return model.head(torch.cat(ends))


def _sample(logits: Tensor, temperature: float, top_p: float, random: torch.Generator) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    chances = (logits.float() / temperature).softmax(-1)
    if top_p < 1:
        ranked, order = chances.sort(dim=-1, descending=True, stable=True)
        chances = chances.scatter(-1, order, ranked.masked_fill(ranked.cumsum(-1) - ranked >= top_p, 0))
    # Drawn on the host, so that ranks on different cards agree.
    return torch.multinomial(chances.cpu(), 1, generator=random)[:, 0]
