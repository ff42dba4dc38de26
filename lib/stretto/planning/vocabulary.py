"""A job's tokenizer beside its pretrained model: whether it fits, and which tokens the model has to learn."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stretto.data import DataConfig, Tokenizer, load_tokenizer
from stretto.data.tokens import markers
from stretto.data.tokens.loading import open_tokenizer, token_list
from stretto.data.tokens.tokenizer import HubTokenizer
from stretto.errors import StrettoError
from stretto.hf import Pretrained, files
from stretto.nn import Shard

NewRows = tuple[tuple[int, tuple[int, ...]], ...]  # each new id, and the ids whose mean it starts as

# Tokens that training never saw get the same gradients, and so end up with nearly the same row. A row counts
# as such if its nearest neighbour is this much closer than the typical row is. For <|im_end|>, that ratio is
# 0.02 in SmolLM2-135M and 0.15 in its Instruct model.
_TWIN = 0.1
_ROWS_AT_A_TIME = 4096


@dataclass
class Vocabulary:
    """`tokenizer` is the job's; `plain` is the same without the job's additions; `own` is the model's."""

    base: Pretrained
    tokenizer: Tokenizer
    plain: Tokenizer
    own: Tokenizer | None

    @classmethod
    def of(cls, base: Pretrained, tokenizer: Tokenizer, data: DataConfig) -> "Vocabulary":
        changed = data.chat_template or data.new_tokens
        plain = load_tokenizer(data.tokenizer or base.tokenizer_source) if changed else tokenizer
        return cls(base, tokenizer, plain, own_tokenizer(base) if data.tokenizer else plain)

    @property
    def is_foreign(self) -> bool:
        return _misfit(self.plain, self.own, self.base.config.vocab_size) is not None

    def new_rows(self) -> NewRows:
        """A new token starts as the tokens that spelled it before, or as the end token if it ends turns."""
        size, speller = self.base.config.vocab_size, self.own or self.plain
        ids = range(min(size, self.plain.vocab_size), self.tokenizer.text_vocab_size)
        if not ids or self.is_foreign:
            return ()

        def sources(token: int) -> tuple[int, ...]:
            text = _wrapped(self.tokenizer).decode([token])
            before = [speller.eos_id] if token in self.tokenizer.stop_ids else speller.encode(text)
            return tuple(each for each in before if each < size)

        return tuple((token, sources(token)) for token in ids)

    def unlearned(self, data: DataConfig, read_weights: bool) -> set[int]:
        """The ids of tokens that this job needs, and that the model has no trained rows for."""
        tokenizer, own = self.tokenizer, self.own or self.plain
        listed = token_list("data.new_tokens", data.new_tokens)
        found = {token for text in listed for token in tokenizer.encode(text)}
        if self.plain is not own:
            known = _wrapped(own).get_vocab()
            found |= {i for token, i in _wrapped(self.plain).get_vocab().items() if known.get(token) != i}
        needed = _marker_ids(tokenizer)
        found |= needed - _marker_ids(own) - {own.eos_id, *own.start_ids}
        doubtful = sorted(token for token in needed - found if token < self.base.config.vocab_size)
        return found | (self._with_twins(doubtful) if doubtful and read_weights else set())

    def _with_twins(self, ids: list[int]) -> set[int]:
        """A base model may come with a chat template whose markers it never saw. Only its weights tell."""
        config = self.base.config
        name = "embedding.weight" if config.tied else "head.weight"
        rows = self.base.rows(name, [range(token, token + 1) for token in ids])
        starts = range(0, config.vocab_size, _ROWS_AT_A_TIME)
        spans = (range(start, min(start + _ROWS_AT_A_TIME, config.vocab_size)) for start in starts)
        distances = torch.cat([torch.cdist(rows, self.base.rows(name, [span])) for span in spans], 1)
        nearest = distances.kthvalue(2, 1).values  # the first is the row itself
        twinned = nearest <= _TWIN * distances.median(1).values
        return {token for token, has_twin in zip(ids, twinned.tolist(), strict=True) if has_twin}


def own_tokenizer(base: Pretrained) -> Tokenizer | None:
    """None if the model came without one, or with one that cannot be used."""
    try:
        return load_tokenizer(base.tokenizer_source) if any(map(files.has_tokenizer, base.metadata)) else None
    except StrettoError:  # its message tells the user to set data.tokenizer, which must then work
        return None


def require_own_vocabulary(
    tokenizer: Tokenizer, own: Tokenizer | None, data: DataConfig, vocab_size: int | None = None
) -> None:
    """Refuse a `data.tokenizer` from another model. Without the model's `own`, only its size tells."""
    if data.tokenizer and not data.foreign_tokenizer and (cause := _misfit(tokenizer, own, vocab_size)):
        remedy = "Remove data.tokenizer" if own else "Name the model's own tokenizer"
        if tokenizer.has_chat_template:
            remedy += f"; to take only this one's chat template, set data.chat_template={data.tokenizer}"
        raise StrettoError(
            f"data.tokenizer={data.tokenizer} belongs to another model: {cause}. {remedy}. To use it all the "
            "same, set data.foreign_tokenizer=true."
        )


def closing_id(base: Pretrained, tokenizer: Tokenizer) -> int | None:
    """The token to teach after each answer's end, if peft would not stop at that end.

    peft stops where the base model does, whatever an adapter's folder says.
    """
    if not isinstance(tokenizer, HubTokenizer) or set(tokenizer.stop_ids) <= set(base.stop_ids):
        return None
    special = {i for i, token in tokenizer.wrapped.added_tokens_decoder.items() if token.special}
    return next((i for i in (tokenizer.eos_id, *base.stop_ids) if i in base.stop_ids and i in special), None)


def start_new_rows(base: Pretrained, new_rows: NewRows, shard: Shard, values: Tensor) -> None:
    """Overwrite the new tokens' rows, if `values` are of an embedding or the head."""
    if not base.has_token_rows(shard.name):
        return
    (share,) = shard.spans
    span, columns = (range(shard.shape[0]), (slice(share.start, share.stop),)) if shard.dim else (share, ())
    for token, sources in new_rows:
        if token in span and sources:
            rows = base.rows(shard.name, [range(source, source + 1) for source in sources])
            values.detach()[token - span.start] = rows[:, *columns].mean(0)


def _misfit(tokenizer: Tokenizer, own: Tokenizer | None, vocab_size: int | None) -> str | None:
    """How the ids differ from the model's. Added tokens may differ: chat models rename reserved ones."""
    if tokenizer is own:
        return None
    if own is None:
        if vocab_size is None or tokenizer.vocab_size <= vocab_size:
            return None
        size = max(_ordinary(tokenizer).values()) + 1
        return f"it has {size} tokens, and the model {vocab_size}" if size > vocab_size else None
    theirs = _wrapped(tokenizer).get_vocab()
    moved = [(i, token) for token, i in _ordinary(own).items() if theirs.get(token) != i]
    if not moved:
        return None
    i, token = min(moved)
    return (
        f"{len(moved):,} of the model's tokens have another id in it or none, such as {token!r}, which is {i}"
    )


def _ordinary(tokenizer: Tokenizer) -> dict[str, int]:
    wrapped = _wrapped(tokenizer)
    added = wrapped.get_added_vocab()
    return {token: i for token, i in wrapped.get_vocab().items() if token not in added}


def _marker_ids(tokenizer: Tokenizer) -> set[int]:
    """The end token, and the tokens that the chat template writes."""
    if not tokenizer.has_chat_template:
        return {tokenizer.eos_id}
    added = _wrapped(tokenizer).get_added_vocab()
    return {tokenizer.eos_id, *(added[token] for token in markers.written(_wrapped(tokenizer)))}


def _wrapped(tokenizer: Tokenizer) -> Any:
    return tokenizer.wrapped if isinstance(tokenizer, HubTokenizer) else open_tokenizer(None)
