"""Generation: the prompts go through the overlapped decoder once, then tokens come from a cache."""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stretto.errors import StrettoError
from stretto.models.cache import Cache
from stretto.nn.builtin import is_builtin
from stretto.nn.delta_net import GatedDeltaNet
from stretto.nn.vocabulary import check_ids
from stretto.overlap import Context, Packing, Slice
from stretto.overlap.slices import Past, Recurrence, State, by_token, run_recurrence, states_in
from stretto.overlap.steps import Given, Runner, Step, StepResult
from stretto.runtime.options import Bounds

LONG = 512  # tokens in each slice from which a compiled model reads prompts with compiled steps
# Not cuDNN, which builds a plan for each new length, and every token makes the keys longer.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

type Choose = Callable[[Tensor], Tensor]  # from logits `[prompts, vocab]` to tokens `[prompts]`

_NOT_CACHED = (
    "Generation caches the states of context.scan, and one call of context.attend for each step of a block, "
    "but no other mixing of tokens: call the model on the whole sequence for each new token instead."
)


@dataclass(eq=False, kw_only=True)
class _PromptSlice(Slice):
    """Tokens of one or more prompts. A step on them takes its past from the cache, and leaves its present."""

    lengths: Sequence[int]  # of each prompt's part
    ragged: bool  # whether a scan cannot take those side by side

    def context(self, past: Past) -> Context:
        return _PromptContext(self, past)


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
    attended: str | None = None  # the name of this step's keys and values, if several steps read them

    def context(self, past: Past) -> Context:
        return _CachedContext(self, past)

    @property
    def keys(self) -> Hashable:
        """What the cache calls this step's keys and values."""
        return self.attended or self.layer

    def store(self, k: Tensor, v: Tensor) -> None:
        self.cache.store(self.keys, self.rows, self.positions, k, v)

    def states(self) -> Past:
        """Those that this step's scans go on from."""
        if self.prompt is None:
            return self.cache.earlier_states(self.layer, slice(None))
        first = slice(self.first_row, self.first_row + 1)
        return self.cache.earlier_states(self.layer, first) if self.earlier else ()

    def keep(self, present: Past) -> None:
        if keys_and_values := by_token(present):
            self.store(*keys_and_values)
        for call, state in enumerate(states_in(present)):
            self.cache.store_state(self.layer, call, self.first_row, state.values)

    def at_ends(self, x: Tensor) -> Tensor:
        """Of `x [tokens, hidden]`, the tokens that are the last of a prompt."""
        return x if self.ends is None else x[self.ends]


def _run(
    step: Step, x: Tensor, h: Tensor | None, slice: CachedSlice, past: Past, loans: Any, given: Given
) -> StepResult:
    slice.layer, slice.attended = slice.layer + 1, step.attended
    if slice.prompt is None or slice.layer >= slice.whole_steps:
        result = Runner()(step, x, h, slice, slice.states(), (), given)
    else:
        # The cache is read before and filled afterwards, so that all layers share one compiled step.
        past = *slice.cache.earlier_tokens(slice.keys, slice.first_row, slice.earlier), *slice.states()
        # A scan over prompts of unequal lengths would be compiled anew for each set of them.
        run = Runner() if slice.prompt.ragged and _may_scan(step) else slice.prompt.run
        result = run(step, x, h, slice.prompt, past, (), given)
    slice.keep(result.present)
    return result._replace(present=())  # or a pipeline would hold them twice


def _may_scan(step: Step) -> bool:
    parts = (part for module in step.modules for part in module.modules())
    return not all(map(is_builtin, step.modules)) or any(isinstance(part, GatedDeltaNet) for part in parts)


class _Cacheable(Context):
    """Refuses what a cache could not continue."""

    attended = False

    def extend(self, x: Tensor) -> Tensor:
        raise StrettoError(_NOT_CACHED)

    def _attend_once(self) -> None:
        if self.attended:
            raise StrettoError(_NOT_CACHED)
        self.attended = True

    def _scan_prompts(
        self, prompt: _PromptSlice, recurrence: Recurrence, initial: Tensor, inputs: Sequence[Tensor]
    ) -> Tensor:
        """Leaves a state for each prompt. Neighbours of one length are scanned side by side."""
        first = self._earlier_state() if prompt.reads_past else initial[None]
        states = torch.cat([first, initial.expand(len(prompt.lengths) - 1, *initial.shape)])
        runs = [(len(list(equal)), length) for length, equal in itertools.groupby(prompt.lengths)]
        parts = zip(*(x.split([count * length for count, length in runs]) for x in inputs), strict=True)
        by_run = zip(states.split([count for count, _ in runs]), parts, strict=True)
        outputs, finals = zip(*(run_recurrence(recurrence, *run) for run in by_run), strict=True)
        self.present = (*self.present, State(torch.cat(finals)))
        return torch.cat(outputs)


class _PromptContext(_Cacheable):
    """Attends as in training."""

    slice: _PromptSlice

    def _attend(self, *arguments: Any) -> Tensor:
        self._attend_once()
        return super()._attend(*arguments)

    def _scan(self, recurrence: Recurrence, initial: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        if self.slice.ragged:
            return self._scan_prompts(self.slice, recurrence, initial, inputs)
        return super()._scan(recurrence, initial, inputs)


class _CachedContext(_Cacheable):
    """For steps whose result matters for one token of each prompt."""

    slice: CachedSlice

    def __init__(self, slice: CachedSlice, past: Past) -> None:
        super().__init__(slice, past)
        self.wanted = slice.ends

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float, *scores: Any
    ) -> Tensor:
        self._attend_once()
        self.slice.store(k, v)
        attend = functools.partial(self.slice.cache.attend, self.slice.keys)
        if (ends := self.wanted) is None:
            return attend(q, None, self.positions, window, *scores)
        found = attend(q[ends], self.slice.rows[ends], self.positions[ends], window, *scores)
        return q.new_zeros(q.shape).index_copy_(0, ends, found.to(q.dtype))

    def _scan(self, recurrence: Recurrence, initial: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        if self.slice.prompt is not None:
            return self._scan_prompts(self.slice.prompt, recurrence, initial, inputs)
        y, state = run_recurrence(recurrence, self._earlier_state(), inputs)
        self.present = (*self.present, State(state))
        return y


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
    for length in lengths:
        model.config.check_continuation(length, length + max_new_tokens)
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
        # The last block serves only the prompts' ends, unless it may mix tokens again after its attention.
        whole = sum(
            steps[:-1] if is_builtin(blocks[-1]) and not blocks[-1].traits[1].takes_context else steps
        )
        backend = model.decoder.backend if min(sizes) >= LONG else None
        read = model.decoder.runner(slices, self._dtype(), backend)
        self.slices: list[CachedSlice] = []
        for slice, (start, stop) in zip(slices, itertools.pairwise(cuts), strict=True):
            first, after = bisect.bisect_right(offsets, start), bisect.bisect_left(offsets, stop)
            parts = [b - a for a, b in itertools.pairwise([start, *offsets[first:after], stop])]
            fields = vars(slice) | {"leaves_past": True}  # for the cache
            prompt = _PromptSlice(
                **fields | {"varies": True, "run": read}, lengths=parts, ragged=len(parts) > slice.batch
            )
            self.slices.append(
                CachedSlice(
                    **fields | {"run": _run},
                    cache=self.cache,
                    rows=owners[start:stop],
                    first_row=first - 1,
                    prompt=prompt,
                    whole_steps=whole,
                    ends=last[start:stop].nonzero()[:, 0],
                )
            )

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
        unused, lengths = (self.slices[0].offsets, self.slices[0].bounds), self.positions + 1
        self.slices = [
            CachedSlice(
                self.positions,
                lengths,
                *unused,
                0,
                leaves_past=True,
                run=_run,
                cache=self.cache,
                rows=self.rows,
            )
        ]
        self.positions = lengths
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
