"""Generation: the prompts go through the overlapped decoder once, then tokens come from a cache."""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stretto.errors import StrettoError
from stretto.nn.vocabulary import check_ids
from stretto.overlap import Context, Packing, Slice
from stretto.overlap.slices import Past
from stretto.overlap.steps import Given, Runner, Step, StepResult
from stretto.runtime.options import Bounds

LONG = 512  # tokens in each slice from which a compiled model reads prompts with compiled steps
# Not cuDNN, which builds a plan for each new length, and every token makes the keys longer.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

type Choose = Callable[[Tensor], Tensor]  # from logits `[prompts, vocab]` to tokens `[prompts]`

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

    def past(self, layer: int, row: int, tokens: int) -> Past:
        """The keys and values of a prompt's first tokens, each `[tokens, kv heads, size]`, if it has any."""
        if not tokens or layer not in self.layers:
            return ()
        return tuple(x[row, :, :tokens].transpose(0, 1).contiguous() for x in self.layers[layer])


class _Cacheable(Context):
    """Attends as in training, and refuses what a cache could not continue."""

    attended = False

    def extend(self, x: Tensor) -> Tensor:
        raise StrettoError(_NOT_CACHED)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None, dropout: float = 0.0
    ) -> Tensor:
        if self.attended:
            raise StrettoError(_NOT_CACHED)
        self.attended = True
        return self._attend(q, k, v, window, dropout)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
        plain = Context(self.slice, self.past)
        found = plain.attend(q, k, v, window, dropout)
        self.present = plain.present
        return found


class _PromptSlice(Slice):
    def context(self, past: Past) -> Context:
        return _Cacheable(self, past)


@dataclass(eq=False, kw_only=True)
class CachedSlice(Slice):
    cache: Cache
    rows: Tensor  # the prompt of each token
    # While prompts are read: the prompt of the first token, the same tokens without the cache, how many
    # steps need them all, and where among them a prompt ends.
    first_row: int = 0
    prompt: _PromptSlice | None = None
    whole_steps: int = 0
    ends: Tensor | None = None
    layer: int = -1  # counts steps, because one block may run twice

    def context(self, past: Past) -> Context:
        return _CachedContext(self, past)

    def store(self, k: Tensor, v: Tensor) -> Tensor:
        return self.cache.store(self.layer, self.rows, self.positions, k, v)

    def at_ends(self, x: Tensor) -> Tensor:
        """Of `x [tokens, hidden]`, the tokens that are the last of a prompt."""
        return x if self.ends is None else x[self.ends]


def _run(
    step: Step, x: Tensor, h: Tensor | None, slice: CachedSlice, past: Past, loans: Any, given: Given
) -> StepResult:
    slice.layer += 1
    if slice.prompt is None or slice.layer >= slice.whole_steps:
        return Runner()(step, x, h, slice, past, (), given)
    # The cache is read before and filled afterwards, so that all layers share one compiled step.
    past = slice.cache.past(slice.layer, slice.first_row, slice.earlier)
    result = slice.prompt.run(step, x, h, slice.prompt, past, (), given)
    if result.present:
        slice.store(*result.present)
    return result._replace(present=())  # or a pipeline would hold them twice


class _CachedContext(_Cacheable):
    """For steps whose result matters for one token of each prompt."""

    slice: CachedSlice

    def __init__(self, slice: CachedSlice, past: Past) -> None:
        super().__init__(slice, past)
        self.wanted = slice.ends

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
        held = self.slice.store(k, v)
        if (ends := self.wanted) is None:
            return self._from_cache(q, held, self.positions, window)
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
    decoder: "Callable[[Any, list[int], int], Decoder] | None" = None,
) -> Iterator[list[int | None]]:
    """Yields one token for each prompt at each step: a stop token last, then None.

    Temperature 0 is greedy. Ids from `vocab_limit` up, which a tokenizer may lack, are never chosen.
    Every rank calls it alike and gets the same tokens. A pipeline brings its own kind of `decoder`.
    """
    if not prompts or not all(len(prompt) for prompt in prompts):
        raise StrettoError("Every prompt needs at least one token.")
    if max_new_tokens < 0 or not temperature >= 0 or not 0 < top_p <= 1:
        raise StrettoError(
            "max_new_tokens and temperature must not be negative, and top_p must be in (0, 1]."
        )
    Bounds(most=1e6).require("temperature", temperature, whole=False)
    ids = torch.tensor(list(itertools.chain(*prompts)))
    check_ids(ids, model.config.vocab_size, "token id")
    lengths = [len(prompt) for prompt in prompts]
    most = max(lengths) + max(max_new_tokens - 1, 0)
    model.check_length(most)
    random = torch.Generator().manual_seed(seed)

    def choose(logits: Tensor) -> Tensor:
        return _sample(logits[:, :vocab_limit], temperature, top_p, random)

    def tokens() -> Iterator[list[int | None]]:
        feed = (decoder or Decoder)(model, lengths, most).feed
        fed, stopped = ids, [False] * len(prompts)
        for _ in range(max_new_tokens):
            fed = feed(fed, choose)
            step = [None if over else token for token, over in zip(fed.tolist(), stopped, strict=True)]
            yield step
            stopped = [token is None or token in stop_ids for token in step]
            if all(stopped):
                return

    return tokens()


class Decoder:
    """Feeds the prompts, then one token for each. `most` is the length that the longest may reach."""

    @torch.no_grad()
    def __init__(self, model: Any, lengths: list[int], most: int) -> None:
        model.decoder.inspect()
        self.model, self.device, self.cache = model, model.device, Cache(lengths, most)
        self.dropouts = [m for m in model.modules() if isinstance(m, torch.nn.Dropout) and m.p and m.training]
        self.rows = torch.arange(len(lengths), device=self.device)
        self.positions = torch.tensor(lengths, device=self.device)
        offsets = [0, *itertools.accumulate(lengths)]
        cuts = self._cuts(offsets)
        slices: list[Any] = Packing(offsets, offsets).cut(cuts, self.device)
        sizes, owners = [len(slice) for slice in slices], self.rows.repeat_interleave(self.positions)
        last = owners != F.pad(owners[1:], (0, 1), value=-1)
        blocks = model.decoder.blocks
        steps = [len(block.steps()) for block in blocks]
        # The last block serves only the prompts' ends, unless its feed-forward mixes tokens.
        whole = sum(steps if blocks[-1].traits[1].takes_context else steps[:-1])
        backend = model.decoder.backend if min(sizes) >= LONG else None
        read = model.decoder.runner(slices, self._dtype(), backend)
        self.slices = [
            CachedSlice(
                **vars(slice) | {"run": _run},
                cache=self.cache,
                rows=rows,
                first_row=bisect.bisect_right(offsets, start) - 1,
                prompt=_PromptSlice(**vars(slice) | {"leaves_past": True, "varies": True, "run": read}),
                whole_steps=whole,
                ends=ends.nonzero()[:, 0],
            )
            for slice, start, rows, ends in zip(
                slices, cuts[:-1], owners.split(sizes), last.split(sizes), strict=True
            )
        ]

    @torch.no_grad()
    def feed(self, ids: Tensor, choose: Choose) -> Tensor:
        """Each prompt's next token, `[prompts]`."""
        for dropout in self.dropouts:
            dropout.eval()
        try:
            with sdpa_kernel(_ANY_LENGTH):
                tokens = self._next_tokens(ids.to(self.device), choose)
        finally:
            for dropout in self.dropouts:
                dropout.train()
        unused = self.slices[0].offsets, self.slices[0].bounds
        self.slices = [CachedSlice(self.positions, *unused, 0, run=_run, cache=self.cache, rows=self.rows)]
        self.positions = self.positions + 1
        self.cache.longest += 1
        return tokens

    def _cuts(self, offsets: Sequence[int]) -> list[int]:
        return self.model.decoder.cuts(offsets)

    def _dtype(self) -> torch.dtype:
        return self.model.embedding.weight.dtype

    def _next_tokens(self, ids: Tensor, choose: Choose) -> Tensor:
        model, slices = self.model, self.slices
        states = model.decoder(
            model.embed(ids, slices), ids=ids, slices=slices, head=lambda i, x: slices[i].at_ends(x)
        )
        return choose(model.head(torch.cat(states)))


def _sample(logits: Tensor, temperature: float, top_p: float, random: torch.Generator) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    chances = (logits.float() / temperature).softmax(-1)
    if top_p < 1:
        ranked, order = chances.sort(dim=-1, descending=True, stable=True)
        chances = chances.scatter(-1, order, ranked.masked_fill(ranked.cumsum(-1) - ranked >= top_p, 0))
    # Drawn on the host, so that ranks on different cards agree.
    return torch.multinomial(chances.cpu(), 1, generator=random)[:, 0]
