"""A batch as packed tokens, and what one slice of it knows about the rest."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stretto.comm import Partial
from stretto.errors import StrettoError
from stretto.ops.attention import attention
from stretto.ops.continued_attention import continued_attention
from stretto.runtime.private import is_tracing


class State(NamedTuple):
    """What a scan leaves for the next slice of its row, `[1, ...]`."""

    values: Tensor


type Offsets = Tensor | Sequence[int] | None
type Past = tuple[Tensor | State, ...]  # a plain tensor has a value for each token
type Recurrence = Callable[..., tuple[Tensor, Tensor]]  # see `Context.scan`

_SAME_CALLS = "A sublayer must make the same calls of its context for every slice."


def by_token(past: Past) -> tuple[Tensor, ...]:
    return tuple(x for x in past if isinstance(x, Tensor))


def states_in(past: Past) -> tuple[State, ...]:
    return tuple(x for x in past if not isinstance(x, Tensor))


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without making the host wait for it."""
    if x.is_cpu and device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


class Room(NamedTuple):
    """What a padded slice can hold."""

    documents: int
    longest: int  # tokens in one of them


@dataclass(frozen=True)
class Packing:
    """Token offsets, from 0 to the end, of the rows and of the documents within them."""

    rows: Sequence[int]
    documents: Sequence[int]

    @classmethod
    def of(cls, rows: int, length: int, offsets: Offsets = None) -> "Packing":
        """Rows of one length, each one document unless `offsets` cut them further."""
        if rows * length == 0:
            raise StrettoError(f"The batch has no tokens: its shape is [{rows}, {length}].")
        starts = range(0, rows * length + 1, length)
        if offsets is None:
            return cls(starts, starts)
        if isinstance(offsets, Tensor):
            if is_tracing():
                raise StrettoError("A captured graph fixes the document boundaries: pass offsets as a list.")
            offsets = offsets.tolist()
        given = list(offsets)
        integers = all(isinstance(offset, int | np.integer) for offset in given)
        if not integers or given[:1] != [0] or given[-1] != starts[-1] or given != sorted(given):
            raise StrettoError(
                f"offsets must be integers that rise from 0 to {starts[-1]}, the batch's number of tokens."
            )
        return cls(starts, sorted({*given, *starts}))

    @classmethod
    def of_states(cls, x: Tensor, offsets: Offsets) -> "Packing":
        if x.dim() not in (2, 3):
            raise StrettoError(f"Expected [batch, seq, hidden] or [tokens, hidden], not {list(x.shape)}.")
        return cls.of(len(x) if x.dim() == 3 else 1, x.shape[-2], offsets)

    @property
    def longest(self) -> int:
        """The number of tokens in the longest document."""
        return int(np.diff(self.documents).max())

    def positions(self) -> Tensor:
        """Each token's place in its document, `[tokens]`, on the host."""
        offsets = np.asarray(self.documents)
        return torch.from_numpy(np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets)))

    def document_lengths(self) -> Tensor:
        """The length of each token's document, `[tokens]`, on the host."""
        lengths = np.diff(self.documents)
        return torch.from_numpy(np.repeat(lengths, lengths))

    def most_documents(self, cuts: Sequence[int]) -> int:
        """The most that one slice has tokens of; 0 if the rows alone say where documents start."""
        if len(self.documents) == len(self.rows):
            return 0
        return max(len(self._starts_within(a, b)) + 1 for a, b in itertools.pairwise(cuts))

    def cut(self, cuts: Sequence[int], device: torch.device, room: Room | None = None) -> list["Slice"]:
        """One slice between each two cuts. Padded to `room`, all shapes are static."""
        positions, lengths = upload(self.positions(), device), upload(self.document_lengths(), device)
        return [self._slice(a, b, positions[a:b], lengths[a:b], room) for a, b in itertools.pairwise(cuts)]

    def _starts_within(self, start: int, stop: int) -> Sequence[int]:
        first, last = bisect.bisect_right(self.documents, start), bisect.bisect_left(self.documents, stop)
        return self.documents[first:last]

    def _equal_rows(self, start: int, stop: int) -> int:
        """The number of rows from `start` to `stop`, if they are whole and equally long; otherwise 1."""
        edges = self.rows[bisect.bisect_left(self.rows, start) : bisect.bisect_right(self.rows, stop)]
        lengths = set(np.diff(edges))
        return len(edges) - 1 if len(lengths) == 1 and (edges[0], edges[-1]) == (start, stop) else 1

    def _slice(
        self, start: int, stop: int, positions: Tensor, document_lengths: Tensor, room: Room | None
    ) -> "Slice":
        earlier, at_stop = (cut - _last_up_to(self.rows, cut) for cut in (start, stop))
        inner = self._starts_within(start, stop)
        queries = np.array([start, *inner, stop]) - start
        keys = np.array([_last_up_to(self.documents, start), *inner, stop]) - (start - earlier)
        lengths, row_length = np.diff(queries), int(np.diff(self.rows).max())
        equal = not earlier and lengths.min() == lengths.max()
        offsets, bounds = np.stack([queries, keys]), [lengths.max(), np.diff(keys).max(), equal]
        if room:
            offsets = np.pad(offsets, [(0, 0), (0, room.documents - len(lengths))], mode="edge")
            longest = min(room.longest, row_length)
            bounds = [min(longest, stop - start), longest, False]
        return Slice(
            positions,
            document_lengths,
            upload(torch.from_numpy(offsets.astype(np.int32)), positions.device),
            torch.from_numpy(np.array(bounds, dtype=np.int64)),
            earlier,
            reads_past=earlier > 0,
            leaves_past=at_stop > 0,
            reach=earlier + min(earlier + stop - start, row_length),
            batch=self._equal_rows(start, stop),
        )


def _last_up_to(offsets: Sequence[int], token: int) -> int:
    return offsets[bisect.bisect_right(offsets, token) - 1]


@dataclass(eq=False)
class Slice:
    """A run of tokens. `offsets` and `bounds` are those of `stretto.ops.attention`."""

    positions: Tensor
    document_lengths: Tensor  # [tokens]; of the whole document, wherever it is cut
    offsets: Tensor
    bounds: Tensor
    earlier: int  # tokens of its first row that lie in the slices before it
    # Whether a row crosses its start and its end. Compiled code reads these, and so fits any `earlier`.
    reads_past: bool = False
    leaves_past: bool = False
    reach: int = 0  # twice the keys that a token sees on average, if each row is one document
    batch: int = 1  # equal runs of tokens that a scan can take side by side
    varies: bool = False  # whether compiled code should expect other lengths
    run: Any = None  # a runner to take the place of the decoder's, which then inspects nothing
    tables: dict[str, Tensor] = field(default_factory=dict)  # functions of positions, shared by all layers

    def __len__(self) -> int:
        return self.positions.shape[0]

    def context(self, past: Past) -> "Context":
        return Context(self, past)


class Context:
    """What a sublayer that mixes tokens is told about its slice.

    Each call of a sublayer gets a new one, a recomputation too, so earlier keys and values reach
    it as arguments and nothing is shared between calls.
    """

    def __init__(self, slice: Slice, past: Past) -> None:
        self.slice, self.past = slice, past
        self.present: Past = ()
        self.losses: tuple[Tensor, ...] = ()
        self.loss_terms: tuple[Tensor, ...] = ()
        self.wanted: Tensor | None = None  # the only tokens whose results are read, if not all
        self.received: tuple[Tensor, ...] = ()  # from earlier steps, as the sublayer's `reads` declare
        self.handed: tuple[Tensor, ...] = ()
        self.summed: tuple[Tensor, ...] = ()  # see `stretto.nn.summing`

    @property
    def positions(self) -> Tensor:
        """Each token's place in its document, `[tokens]`."""
        return self.slice.positions

    def hand_on(self, *values: Tensor) -> None:
        """Give later steps these tensors, each `[tokens, ...]`, as the sublayer's `writes` declare."""
        self.handed = (*self.handed, *values)

    def add_loss(self, value: Tensor | Partial) -> None:
        """Add an auxiliary loss: a scalar, summed over this slice's tokens, that is equal on all ranks.

        Wrap one that is made from this rank's local features in `Partial`, and the ranks' terms are summed.
        """
        loss = value.term if isinstance(value, Partial) else value
        if not isinstance(loss, Tensor) or loss.dim():
            raise StrettoError(
                "context.add_loss takes a scalar tensor: sum the loss over the slice's tokens."
            )
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        if isinstance(value, Partial):
            self.loss_terms = (*self.loss_terms, loss)
        else:
            self.losses = (*self.losses, loss)

    def extend(self, x: Tensor) -> Tensor:
        """`x [tokens, ...]`, preceded by its values for the earlier tokens of the same row.

        Those may belong to other documents: a token's own document reaches back `positions` tokens.
        """
        if x.shape[0] != len(self.slice) and (self.slice.reads_past or self.slice.leaves_past):
            raise StrettoError(
                f"context.extend takes one value for each of the slice's {len(self.slice)} tokens, not "
                f"{x.shape[0]}. Pass them all, and take those that you need from the result. "
                "For a state of fixed size, use context.scan."
            )
        earlier = self._swap(x)
        return x if earlier is None else torch.cat([earlier, x])

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        dropout: float = 0.0,
        *,
        scale: float | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        """Causal attention within documents. `q` and the result are `[tokens, heads, size]`.

        `k` and `v` are `[tokens, kv heads, size]`, for this slice's tokens alone. Scores are multiplied by
        `scale`, by default 1/sqrt(size), and then become `soft_cap * tanh(score / soft_cap)`.
        """
        return self._attend(q, k, v, window, dropout, scale, soft_cap)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float, *scores: Any
    ) -> Tensor:
        earlier_k, earlier_v = self._swap(k), self._swap(v)
        options: tuple[Any, ...] = self.slice.offsets, self.slice.bounds, window or 0, dropout, *scores
        if earlier_k is None or earlier_v is None:
            return attention(q, k, v, *options)
        return continued_attention(q, k, v, (earlier_k, earlier_v), *options)

    def scan(self, recurrence: Recurrence, initial: Tensor, *inputs: Tensor) -> Tensor:
        """Run a recurrence over `inputs`, each `[tokens, ...]`, from the state that the earlier tokens left.

        `recurrence(state, positions, *inputs)` gets the state `[batch, ...]`, and the positions and inputs as
        `[batch, seq, ...]`. It returns its outputs `[batch, seq, ...]` and the state after the last token,
        and must start afresh wherever the position is 0. `initial` is one row's state before its first token.
        The result is `[tokens, ...]`.
        """
        for x in inputs:
            if x.shape[0] != len(self.slice):
                raise StrettoError(
                    f"context.scan takes inputs with one value for each of the slice's {len(self.slice)} "
                    f"tokens, not {x.shape[0]}. Let the recurrence read weights as attributes."
                )
        return self._scan(recurrence, initial, (self.positions, *inputs))

    def _scan(self, recurrence: Recurrence, initial: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        state = self._earlier_state() if self.slice.reads_past else initial[None]
        y, state = run_recurrence(recurrence, state.expand(self.slice.batch, *initial.shape), inputs)
        # As a view it could keep the states of all tokens alive.
        self.present = (*self.present, State(state.clone() if self.slice.leaves_past else state))
        return y

    def _earlier_state(self) -> Tensor:
        """What the slice before left at the call of `scan` that is under way."""
        call, states = len(states_in(self.present)), states_in(self.past)
        if call == len(states):
            raise StrettoError(_SAME_CALLS)
        return states[call].values

    def _swap(self, x: Tensor) -> Tensor | None:
        """Leave `x` for later slices, and take what the earlier ones left at the same call."""
        call, self.present = len(by_token(self.present)), (*self.present, x)
        if not self.slice.reads_past:
            return None
        earlier = by_token(self.past)
        if call == len(earlier):
            raise StrettoError(_SAME_CALLS)
        return earlier[call]


def run_recurrence(recurrence: Recurrence, state: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """On `inputs [tokens, ...]` that hold one run of equal length for each of the states `[batch, ...]`."""
    runs = state.shape[0], inputs[0].shape[0] // state.shape[0]
    result = recurrence(state, *(x.unflatten(0, runs) for x in inputs))
    is_pair = isinstance(result, tuple) and len(result) == 2 and all(isinstance(x, Tensor) for x in result)
    if not is_pair or result[0].shape[:2] != runs or result[1].shape != state.shape:
        raise StrettoError(
            f"The recurrence of context.scan must return two tensors: its outputs [{runs[0]}, {runs[1]}, "
            f"...], and a state of the shape that it was given, {list(state.shape)}."
        )
    return result[0].flatten(0, 1), result[1]
