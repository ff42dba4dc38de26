"""Generation: the prompts go through the overlapped decoder once, then tokens come from a cache."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.errors import StrettoError
from stretto.nn.vocabulary import check_ids
from stretto.overlap import Context, Packing, Slice
from stretto.overlap.slices import Past

_NOT_CACHED = (
    "Generation caches one call of context.attend for each step of a block, and no other mixing of tokens: "
    "call the model on the whole sequence for each new token instead."
)


class Cache:
    """Each layer's keys and values, `[2, prompts, kv heads, room, size]`, by position."""

    def __init__(self, lengths: list[int], most: int) -> None:
        self.layers: dict[int, Tensor] = {}
        self.prompts, self.longest, self.ragged = len(lengths), max(lengths), len(set(lengths)) > 1
        self.most = most

    def store(self, layer: int, rows: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> Tensor:
        held = self.layers.get(layer)
        if held is None:
            held = v.new_zeros(2, self.prompts, k.shape[1], 0, k.shape[2])
        if held.shape[3] < self.longest:
            room = min(self.longest * 5 // 4 + 64, self.most)
            held = self.layers[layer] = F.pad(held, (0, 0, 0, room - held.shape[3]))
        held[0, rows, :, positions], held[1, rows, :, positions] = k, v
        return held[:, :, :, : self.longest]


@dataclass(eq=False, kw_only=True)
class _CachedSlice(Slice):
    cache: Cache
    rows: Tensor  # the prompt of each token
    # While prompts are read: where in this slice one ends, and the steps after which only that matters.
    ends: Tensor | None = None
    final: range = range(0)
    steps: int = 0  # how many have run. Their number names a layer, because one block may run twice

    def context(self, past: Past) -> Context:
        self.steps += 1
        return _CachedContext(self, past, self.steps - 1)


class _CachedContext(Context):
    slice: _CachedSlice

    def __init__(self, slice: _CachedSlice, past: Past, layer: int) -> None:
        super().__init__(slice, past)
        self.layer, self.wanted = layer, slice.ends if layer in slice.final else None
        self.attended = False

    def extend(self, x: Tensor) -> Tensor:
        raise StrettoError(_NOT_CACHED)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None, dropout: float = 0.0
    ) -> Tensor:
        if self.attended:
            raise StrettoError(_NOT_CACHED)
        self.attended = True
        held = self.slice.cache.store(self.layer, self.slice.rows, self.positions, k, v)
        if self.slice.ends is None:
            return self._from_cache(q, held, self.positions, window)
        if (ends := self.wanted) is None:
            plain = Context(self.slice, self.past)
            found = plain.attend(q, k, v, window, dropout)
            self.present = plain.present
            return found
        found = self._from_cache(q[ends], held[:, self.slice.rows[ends]], self.positions[ends], window)
        return q.new_zeros(q.shape).index_copy_(0, ends, found)

    def _from_cache(self, q: Tensor, held: Tensor, positions: Tensor, window: int | None) -> Tensor:
        """Attention for one token of each prompt in `held`."""
        if not q.numel():
            return q
        mask, longest = None, held.shape[3]
        if self.slice.cache.ragged or (window and window < longest):
            behind = (positions[:, None] - torch.arange(longest, device=q.device))[:, None, None]
            mask = (behind >= 0) & (behind < (window or longest))
        # The heads that share a KV head act as its queries, so keys are read once.
        grouped = q.unflatten(1, (held.shape[2], -1))
        return F.scaled_dot_product_attention(grouped, held[0], held[1], mask).flatten(1, 2)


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
    lengths = [len(prompt) for prompt in prompts]
    most = max(lengths) + max(max_new_tokens - 1, 0)
    model.check_length(most)

    def tokens() -> Iterator[list[int | None]]:
        decoder, random = _Decoder(model, lengths, most), torch.Generator().manual_seed(seed)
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

    def __init__(self, model: Any, lengths: list[int], most: int) -> None:
        model.decoder.adopt()
        self.model, self.device, self.cache = model, model.device, Cache(lengths, most)
        self.dropouts = [m for m in model.modules() if isinstance(m, torch.nn.Dropout) and m.p and m.training]
        self.rows = torch.arange(len(lengths), device=self.device)
        self.positions = torch.tensor(lengths, device=self.device)
        offsets = [0, *itertools.accumulate(lengths)]
        slices = model.decoder.cut(Packing(offsets, offsets), self.device)
        sizes, owners = [len(slice) for slice in slices], self.rows.repeat_interleave(self.positions)
        last = owners != F.pad(owners[1:], (0, 1), value=-1)
        blocks = model.decoder.blocks
        steps = [len(block.steps()) for block in blocks]
        # A feed-forward that mixes tokens needs the attention's result for all of them.
        final = range(0) if blocks[-1].traits[1].takes_context else range(sum(steps[:-1]), sum(steps))
        self.slices = [
            _CachedSlice(**vars(slice), cache=self.cache, rows=rows, ends=ends.nonzero()[:, 0], final=final)
            for slice, rows, ends in zip(slices, owners.split(sizes), last.split(sizes), strict=True)
        ]

    @torch.no_grad()
    def feed(self, ids: Tensor) -> Tensor:
        """The logits for each prompt's next token, `[prompts, vocab]`."""
        model, slices = self.model, self.slices
        for dropout in self.dropouts:
            dropout.eval()
        try:
            x = model.embed(ids.to(self.device), slices)
            states = model.decoder(
                x, slices=slices, head=lambda i, x: x if slices[i].ends is None else x[slices[i].ends]
            )
        finally:
            for dropout in self.dropouts:
                dropout.train()
        unused = slices[0].offsets, slices[0].bounds
        self.slices = [_CachedSlice(self.positions, *unused, 0, cache=self.cache, rows=self.rows)]
        self.positions = self.positions + 1
        self.cache.longest += 1
        return model.head(torch.cat(states))


def _sample(logits: Tensor, temperature: float, top_p: float, random: torch.Generator) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    chances = (logits.float() / temperature).softmax(-1)
    if top_p < 1:
        ranked, order = chances.sort(dim=-1, descending=True, stable=True)
        chances = chances.scatter(-1, order, ranked.masked_fill(ranked.cumsum(-1) - ranked >= top_p, 0))
    # Drawn on the host, so that ranks on different cards agree.
    return torch.multinomial(chances.cpu(), 1, generator=random)[:, 0]
