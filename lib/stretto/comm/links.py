"""Ways to run the collectives of an exchange: reduce-scatter, some work on the shard, all-gather.

A link starts the exchange and returns a function that waits for it. `x [tokens, hidden]` is partial,
with tokens a multiple of the group's size. `middle` turns the summed shard into the shard to
gather, and into extra results that stay on this rank. Between two stages of a pipeline, the first does the
reduce-scatter and the second the all-gather.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.comm import gloo
from stretto.comm.group import Group
from stretto.errors import StrettoError
from stretto.ops import int8
from stretto.ops.moves import JOIN, SHARE, SPLIT, SUM
from stretto.runtime.private import is_tracing, labelled

WIRES = ("exact", "int8")
type Middle = Callable[[Tensor], tuple[Tensor, Any]]
type Wait = Callable[[], tuple[Tensor, Any]]

# torch 2.13 renamed these two.
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Halves(NamedTuple):
    """Which collectives an exchange makes. Without the first it is given a shard, else it returns one."""

    scatters: bool
    gathers: bool


BOTH = Halves(scatters=True, gathers=True)


@dataclass(frozen=True)
class Link:
    group: Group
    wire: str = "exact"
    background: bool = True  # False runs the whole exchange before `start` returns

    def start(self, x: Tensor, middle: Middle, dtype: torch.dtype, name: str, halves: Halves = BOTH) -> Wait:
        """Start an exchange whose gathered result has type `dtype`."""
        x = x.contiguous()
        if torch.is_grad_enabled() or is_tracing() or x.is_meta:
            result = self._differentiably(x, middle, dtype, halves)
            return lambda: result
        if gloo.is_gloo(x, self.group.process_group):
            return self._by_messages(_GlooExchange(self, x, middle, dtype, name, halves))
        return self._on_stream(x.device, lambda: self._by_collectives(x, middle, dtype, name, halves))

    def _differentiably(
        self, x: Tensor, middle: Middle, dtype: torch.dtype, halves: Halves
    ) -> tuple[Tensor, Any]:
        if self.wire != "exact" and not x.is_meta:
            raise StrettoError("The int8 wire cannot be differentiated twice or captured: use wire='exact'.")
        move = self.group.move
        shard, extras = middle(move(move(x, SUM), SPLIT) if halves.scatters else x.clone())
        return move(move(shard.to(dtype), JOIN), SHARE) if halves.gathers else shard.clone(), extras

    def _by_collectives(
        self, x: Tensor, middle: Middle, dtype: torch.dtype, name: str, halves: Halves
    ) -> tuple[Tensor, Any]:
        shard, extras = middle(self._reduce_scatter(x, name) if halves.scatters else x.detach())
        return self._all_gather(shard, dtype, name) if halves.gathers else shard.detach(), extras

    def _reduce_scatter(self, x: Tensor, name: str) -> Tensor:
        group, size, rank = self.group.process_group, self.group.size, self.group.rank
        own = x.unflatten(0, (size, -1))[rank]
        with labelled(f"{name}: reduce-scatter"):
            if self.wire == "int8":
                sent = int8.encode(x.view(size, -1))
                received = torch.empty_like(sent)
                dist.all_to_all_single(received, sent, group=group)
                received[rank].zero_()  # this rank's own term is added unrounded
                total = int8.decode_sum(received, own.numel()).view_as(own).add_(own)
            else:
                total = torch.empty_like(own)
                reduce_scatter(total, x, group=group)
        return total.to(x.dtype)

    def _all_gather(self, shard: Tensor, dtype: torch.dtype, name: str) -> Tensor:
        with labelled(f"{name}: all-gather"):
            sent = int8.encode(shard.view(1, -1)) if self.wire == "int8" else shard.to(dtype)
            received = sent.new_empty(self.group.size * len(sent), sent.shape[1])
            all_gather(received, sent, group=self.group.process_group)
            if self.wire == "int8":
                received = int8.decode(received, shard.numel(), dtype).view(-1, shard.shape[1])
        return received

    def _on_stream(self, device: torch.device, work: Wait) -> Wait:
        if not self.background:
            result = work()
            return lambda: result
        backend = torch.get_device_module(device)
        if device not in self.group.streams:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                self.group.streams[device] = backend.Stream(priority=-1)
        side, done = self.group.streams[device], backend.Event()
        # This wait also lets the side stream reuse memory that the main stream read and freed.
        side.wait_stream(backend.current_stream(device))
        with backend.stream(side):
            result = work()
            done.record(side)

        def wait(inputs: Wait = work) -> tuple[Tensor, Any]:  # holding `work` keeps its inputs allocated
            done.wait(backend.current_stream(device))
            return result

        return wait

    def _by_messages(self, exchange: "_GlooExchange") -> Wait:
        if self.background:
            return gloo.in_background(exchange.group, exchange.send, exchange.finish)
        exchange.send()
        result = exchange.finish()
        return lambda: result


class _GlooExchange:
    def __init__(
        self, link: Link, x: Tensor, middle: Middle, dtype: torch.dtype, name: str, halves: Halves
    ) -> None:
        group: Any = link.group.process_group
        self.group, self.middle, self.dtype, self.name, self.halves = group, middle, dtype, name, halves
        self.int8, peers = link.wire == "int8", gloo.peers(group)
        shards = x.view(group.size(), -1, x.shape[1]) if halves.scatters else None
        self.own = x.detach() if shards is None else shards[group.rank()]
        size = int8.encoded_size(self.own.numel()) if self.int8 else self.own.numel()
        if shards is not None:
            self.sent = [self._packet(shards[peer]) for peer in peers]
            self.terms = self.sent[0].new_empty(len(peers), size)
            self.scattering = gloo.Messages(group, list(self.terms))
        if halves.gathers:
            self.gathered = torch.empty(group.size(), size, dtype=torch.uint8 if self.int8 else dtype)
            self.gathering = gloo.Messages(group, [self.gathered[peer] for peer in peers])

    def send(self) -> None:
        if self.halves.scatters:
            with labelled(f"{self.name}: reduce-scatter"):
                self.scattering.send(self.sent)
                self.scattering.wait()
        self.shard, self.extras = self.middle(self._total() if self.halves.scatters else self.own)
        if self.halves.gathers:
            packet = self.gathered[self.group.rank()].copy_(self._packet(self.shard))
            self.gathering.send([packet] * (self.group.size() - 1))

    def finish(self) -> tuple[Tensor, Any]:
        if not self.halves.gathers:
            return self.shard.detach(), self.extras
        with labelled(f"{self.name}: all-gather"):
            self.gathering.wait()
        # Each rank decodes its own packet too, so that all hold the same bits.
        whole = int8.decode(self.gathered, self.own.numel(), self.dtype) if self.int8 else self.gathered
        return whole.view(-1, self.own.shape[1]), self.extras

    def _packet(self, shard: Tensor) -> Tensor:
        return int8.encode(shard.view(-1)) if self.int8 else shard.view(-1)

    def _total(self) -> Tensor:
        if self.int8:
            others = int8.decode_sum(self.terms, self.own.numel())
        elif len(self.terms) > 1:
            others = self.terms.sum(0, dtype=torch.promote_types(self.own.dtype, torch.float32))
        else:
            others = self.terms
        return others.view_as(self.own).add_(self.own).to(self.own.dtype)
