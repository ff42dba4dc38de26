"""What generation keeps of the tokens so far: each layer's keys and values, or its scans' states."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.ops.softmax import capped
from stretto.overlap.slices import Past, State


class Cache:
    """For prompts of these `lengths`, of which the longest may reach `most` tokens."""

    def __init__(self, lengths: list[int], most: int) -> None:
        self.layers: dict[Hashable, Tensor] = {}  # keys and values, [2, prompts, kv heads, room, size]
        self.states: dict[Hashable, list[Tensor]] = {}  # [prompts, ...] for each call of `scan`
        self.prompts, self.longest, self.ragged = len(lengths), max(lengths), len(set(lengths)) > 1
        self.most = most

    def store(self, layer: Hashable, rows: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        held = self.layers.get(layer)
        if held is None:
            held = v.new_zeros(2, self.prompts, k.shape[1], 0, k.shape[2])
        if held.shape[3] < self.longest:
            room = min(self.longest * 5 // 4 + 64, self.most)
            held = self.layers[layer] = F.pad(held, (0, 0, 0, room - held.shape[3]))
        # Under a GPU's autocast, keys or values that have passed a norm may be in fp32.
        held[0, rows, :, positions], held[1, rows, :, positions] = k.to(held.dtype), v.to(held.dtype)

    def store_state(self, layer: Hashable, call: int, first_row: int, values: Tensor) -> None:
        """`values` are the states of some prompts from `first_row` on."""
        held = self.states.setdefault(layer, [])
        if call == len(held):
            held.append(values.new_empty(self.prompts, *values.shape[1:]))
        held[call][first_row : first_row + len(values)] = values

    def earlier_tokens(self, layer: Hashable, row: int, tokens: int) -> Past:
        """The keys and values of a prompt's first tokens, each `[tokens, kv heads, size]`, if it has any."""
        if not tokens or layer not in self.layers:
            return ()
        return tuple(x[row, :, :tokens].transpose(0, 1).contiguous() for x in self.layers[layer])

    def earlier_states(self, layer: Hashable, rows: slice) -> Past:
        return tuple(State(held[rows]) for held in self.states.get(layer, ()))

    def attend(
        self,
        layer: Hashable,
        q: Tensor,
        rows: Tensor | None,
        positions: Tensor,
        window: int | None,
        scale: float | None,
        soft_cap: float | None,
    ) -> Tensor:
        """Attention for `q [rows, heads, size]`: the last stored token of those prompts, or of all."""
        if not q.numel():
            return q
        k, v, mask = self._seen(
            self.layers[layer], rows, positions, min(window or self.longest, self.longest)
        )
        # The heads that share a KV head act as its queries, so keys are read once.
        grouped = q.unflatten(1, (k.shape[1], -1))
        if soft_cap is None:
            return F.scaled_dot_product_attention(grouped, k, v, mask, scale=scale).flatten(1, 2)
        scores = (grouped.to(k.dtype) @ k.mT).to(torch.promote_types(k.dtype, torch.float32))
        scores = capped(scores * (q.shape[-1] ** -0.5 if scale is None else scale), soft_cap)
        scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
        return (scores.softmax(-1).to(v.dtype) @ v).flatten(1, 2)

    def _seen(
        self, held: Tensor, rows: Tensor | None, positions: Tensor, count: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`count` keys and values `[rows, kv heads, count, size]`, and which of them each token sees."""
        if self.ragged and count < self.longest:  # each prompt's window lies elsewhere
            firsts = (positions[:, None] + 1 - count).clamp(min=0)
            places = firsts + torch.arange(count, device=held.device)
            rows = torch.arange(self.prompts, device=held.device) if rows is None else rows
            seen = held[:, rows[:, None], :, places].permute(2, 0, 3, 1, 4)
        else:
            seen = held[:, :, :, self.longest - count : self.longest]
            seen = seen if rows is None else seen[:, rows]
        if not self.ragged:
            return seen[0], seen[1], None
        # A prompt that is shorter than `count` has its tokens at the front.
        return (
            seen[0],
            seen[1],
            (torch.arange(count, device=held.device) <= positions[:, None])[:, None, None],
        )
