"""Stretto's own engine, for ZeRO stages 0 and 1: weights, gradients and optimizer state in flat buffers."""

import contextlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stretto.comm.mesh import Mesh
from stretto.config import OptimConfig
from stretto.data import Batch
from stretto.models.inputs import Inputs
from stretto.models.language_model import LanguageModel
from stretto.nn import Fill, Shard
from stretto.nn.builtin import is_builtin
from stretto.overlap.balance import CHAIN
from stretto.overlap.gradients import WeightGradients
from stretto.runtime.seeds import seed_dropout
from stretto.training.engines.base import Engine, adopt
from stretto.training.engines.buckets import Bucket, BucketLayout, lay_out
from stretto.training.engines.reducer import Gatherer, Reducer, RowReducer
from stretto.training.engines.state import Partition, segments_within
from stretto.training.graphs import Graphs


class FlatEngine(Engine):
    """At ZeRO stage 1 each replica keeps the optimizer state of, and updates, one part of every bucket.

    All gradients reach the buckets through one queue. No buffer ever moves and the host never waits for the
    device, so passes can be CUDA graphs, with the collectives between replicas in them.
    """

    def __init__(
        self,
        model: nn.Module,
        fill: Fill,
        mesh: Mesh,
        optim: OptimConfig,
        dtype: torch.dtype,
        zero: int,
        *,
        graphs: bool,
        carry: bool,
        defer: bool,
        overlap_reduction: bool,
        overlap_gather: bool,
        held: Container[Tensor] | None = None,
    ) -> None:
        super().__init__(model, mesh, optim, dtype, held)
        # A user's code may watch gradients or read any weight at any time, so it gets plain autograd.
        self.builtin = model if isinstance(model, LanguageModel) and is_builtin(model) else None
        self.scattered = zero == 1 and mesh.replicas > 1
        self.chain = CHAIN if carry and self.builtin else 1
        self.overlap_reduction, self.overlap_gather = overlap_reduction, overlap_gather
        fill, sparse = self._source(fill), self._sparse_embedding()
        layouts = lay_out(self.shards, self.groups, mesh.tp, mesh.replicas, sparse)
        trained = [shard for layout in layouts for shard, _ in layout.places]
        self.writes = dict(zip(trained, self._deal(trained), strict=True))
        self.sums: dict[Tensor, Tensor] = {}
        self.buckets = [self._allocate(layout, fill) for layout in layouts]
        self.partitions = [bucket.partition for bucket in self.buckets]
        for shard in self.frozen:
            adopt(shard.parameter, self._filled(shard, fill).to(dtype))
        self.gradients = WeightGradients(self.sums, torch.zeros((), device=mesh.device), defer)
        self.graphs = Graphs(self.builtin, mesh) if graphs and self.builtin else None
        self.rows = RowReducer(sparse, self.sums[sparse.parameter], mesh) if sparse else None
        self.gatherer = Gatherer(self.buckets, mesh.dp_group) if self.scattered and mesh.dp_group else None
        self.stale = False  # whether the other replicas' parts of the weights are behind
        self.hooks = self._hook_into_forward()

    def accumulate(
        self, batches: Sequence[Batch], scale: float, seeds: Sequence[int] | None = None
    ) -> Tensor:
        self.gradients.scale.fill_(scale)
        static = self.graphs.agree_on_shapes(batches) if self.graphs else None
        losses = []
        for start in range(0, len(batches), self.chain):
            chain: list[Any] = list(batches[start : start + self.chain])
            if self.builtin:
                chain = [self.builtin.prepare(b.ids, b.labels, b.offsets, static) for b in chain]
            first, last = start == 0, start + len(chain) == len(batches)
            run = partial(self._run, first=first, last=last, seeds=seeds[start:] if seeds else None)
            if self.graphs:  # there are graphs only without dropout, so they need no seeds
                losses.append(self.graphs.train(partial(run, seeds=None), chain, role=(first, last)))
            else:
                losses.append(run(chain))
        self.stale = False
        if self.rows:
            self.rows.reduce(batch.ids for batch in batches)
        return torch.stack(losses).sum()

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        grads = [
            [b.grads[b.own] for b in self.buckets if b.partition.group is group] for group in self.groups
        ]
        norm = self._norm(grads, partitioned=self.scattered, partial=self.builtin is not None)
        scale = self._begin_update(norm)
        for bucket in self.buckets:
            narrow = None if self.dtype == torch.float32 else bucket.weights[bucket.own]
            self._update(bucket.partition, bucket.grads[bucket.own], narrow, lr, scale)
            bucket.grads.zero_()
        self.stale = True
        return norm

    def evaluate(self, batch: Batch) -> Tensor:
        with self.whole():
            return self.graphs.evaluate(batch) if self.graphs else self._loss(batch)

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        if self.gatherer and self.stale:
            self.gatherer.start()
            self.gatherer.finish()
        self.stale = False
        with self._evaluating():
            yield

    def publish(self) -> None:
        for bucket in self.buckets:
            bucket.weights[bucket.own] = bucket.partition.master
        self.stale = True

    def release(self) -> None:
        self.gradients.close()
        for hook in self.hooks:
            hook.remove()
        if self.graphs:
            self.graphs.release()

    def _run(self, chain: list[Any], first: bool, last: bool, seeds: Sequence[int] | None) -> Tensor:
        """Forward and backward on a chain of micro-batches, which may be the step's `first` and its `last`.

        It leaves nothing in flight, and nothing that the host would have to do again for a graph's replay.
        """
        queue, losses = self.gradients, []
        if first:
            self._start_gathering()
        reducer = None
        for index, batch in enumerate(chain):
            queue.carry = index < len(chain) - 1
            if last and not queue.carry and (reducer := self._new_reducer()):
                queue.on_complete = reducer.arrived if self.overlap_reduction else None
            if seeds:
                seed_dropout(self.mesh.device, seeds[index])
            losses.append(self._add_gradient(batch))
        queue.flush()
        queue.on_complete = None
        if reducer:
            reducer.finish()
        return torch.stack(losses).sum()

    def _start_gathering(self) -> None:
        if self.gatherer:
            self.gatherer.start()
            if not self.overlap_gather:
                self.gatherer.finish()

    def _hook_into_forward(self) -> list[RemovableHandle]:
        return _wait_in_forward(self.builtin, self.gatherer) if self.builtin and self.gatherer else []

    def _new_reducer(self) -> Reducer | None:
        dense = [b for b in self.buckets if not (self.rows and self.rows.shard in b.shards)]
        return None if self.mesh.dp_group is None else Reducer(dense, self.mesh.dp_group, self.scattered)

    def _add_gradient(self, batch: Batch | Inputs) -> Tensor:
        if isinstance(batch, Inputs):
            assert self.builtin
            return self.builtin.add_gradient(batch, self.gradients)
        if self.gatherer:
            self.gatherer.finish()
        loss = self._loss(batch) * self.gradients.scale
        loss.backward()
        return loss.detach()

    def _allocate(self, layout: BucketLayout, fill: Fill) -> Bucket:
        """Move the parameters into a new bucket, with their starting values."""
        exact = torch.zeros(layout.size, dtype=torch.float32, device=self.mesh.device)
        for shard, place in layout.places:
            exact[place] = self._filled(shard, fill).flatten()
        weights, grads = exact.to(self.dtype), torch.zeros_like(exact)
        size = layout.size // self.mesh.replicas if self.scattered else layout.size
        start = size * self.mesh.replica if self.scattered else 0
        own = slice(start, start + size)
        for shard, place in layout.places:
            adopt(shard.parameter, weights[place].view(shard.local_shape))
            self.sums[shard.parameter] = grads[place].view(shard.local_shape)
        segments = segments_within(own, layout.places)
        if not self.scattered:  # all replicas hold these, and share the saving
            segments = [replace(segment, writes=self.writes[segment.shard]) for segment in segments]
        # In fp32 the weights are their own masters.
        master = weights[own] if weights is exact else exact[own].clone()
        shards = [shard for shard, _ in layout.places]
        return Bucket(shards, weights, grads, own, Partition(layout.group, master, segments))

    def _sparse_embedding(self) -> Shard | None:
        """The shard of which only the rows that a step's ids name have to travel, if there is one."""
        if self.builtin is None or self.scattered or self.mesh.replicas == 1:
            return None
        embedding = self.builtin.embedding
        trained = embedding.sparse and embedding.weight.requires_grad
        return next((s for s in self.shards if s.parameter is embedding.weight and trained), None)


def _wait_in_forward(model: LanguageModel, gatherer: Gatherer) -> list[RemovableHandle]:
    """Have each part of the model wait for its own weights, while the later ones still travel."""
    # An exchange applies the next block's norm before that block is called.
    norms = [
        p
        for module in model.modules()
        if isinstance(module, nn.LayerNorm | nn.RMSNorm)
        for p in module.parameters()
    ]
    counts: dict[nn.Module, int] = {
        model.embedding: gatherer.needed_for([*model.embedding.parameters(), *norms])
    }
    for part in (model.positions, *model.decoder.blocks):
        if part is not None:
            counts[part] = gatherer.needed_for(part.parameters())
    counts[model.head] = len(gatherer.buckets)
    return [
        part.register_forward_pre_hook(lambda *_, count=count: gatherer.wait_for(count))
        for part, count in counts.items()
    ]
