"""The sample's weights and batches, and its loss and gradients by the plain route.

That route is eager autograd on one row at a time, with one slice, blocking collectives and no fused kernel.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.checking.bench import Bench
from stretto.checking.tolerance import Results, wider
from stretto.data import Batch
from stretto.hf import GPT
from stretto.models.layer_spec import AttentionSpec
from stretto.models.pipeline import parts_of
from stretto.nn import Shard, materialize, shards
from stretto.nn.vocabulary import IGNORED
from stretto.planning.kernels import plain_kernels

LOSS = "loss"


class OwnClass(GPT):
    """Stands in for a user's class. As a subclass, it gets none of the shortcuts past autograd."""


def build_sample(bench: Bench, **options: Any) -> GPT:
    """On the meta device."""
    blueprint, kind = bench.job.sample.blueprint, GPT if bench.job.facts.builtin else OwnClass
    model = kind(blueprint.architecture, group=bench.mesh.tp_group, device="meta", **options)
    if blueprint.lora:
        blueprint.lora.apply(model)
    return model


def name_of(shard: Shard) -> str:
    """Key and value heads that several ranks share are a second shard of one logical tensor."""
    return (
        f"{shard.name} (shared heads)" if shard.holders and shard.local_shape != shard.shape else shard.name
    )


def draw_batches(bench: Bench) -> list[Batch]:
    """One step's: packed rows, with a third of the labels masked. A replica's ranks all get the same."""
    sample, mesh = bench.job.sample, bench.mesh
    draw = bench.kept["draws"] = bench.kept.get("draws", 0) + 1
    generator = torch.Generator().manual_seed(bench.seed + draw * mesh.replicas + mesh.replica)
    shape, batches = (sample.rows, sample.length), []
    for _ in range(min(bench.job.plan.micro_batches, 2)):
        ids = torch.randint(sample.blueprint.architecture.vocab_size, shape, generator=generator)
        masked = (
            torch.arange(sample.length) + torch.randint(3, (sample.rows, 1), generator=generator)
        ) % 3 == 2
        masked[:, -1] = False
        cuts = torch.randint(max(sample.length - 1, 1), (sample.rows, 2), generator=generator)
        rows = torch.arange(0, ids.numel() + 1, sample.length)
        offsets = torch.cat([rows, (rows[:-1, None] + cuts).flatten()]).unique()
        batches.append(Batch(ids, ids.masked_fill(masked, IGNORED), offsets))
    return batches


@dataclass
class Reference:
    bench: Bench
    batches: list[Batch]
    weights: Results
    plain: Results  # this replica's loss, and each gradient summed over replicas
    exact: Results

    @classmethod
    def of(cls, bench: Bench) -> "Reference":
        """Checks share it while their number formats, micro-batches and stages are the same."""
        plan, pipeline = bench.job.plan, bench.pipeline
        stages = pipeline.stages if pipeline and plan.pp > 1 else None
        key = plan.precision, plan.wire, min(plan.micro_batches, 2), stages
        if bench.kept.get("reference's key") != key:
            bench.kept.pop("reference", None)
            reference = cls(bench, draw_batches(bench), {}, {}, {})
            with plain_kernels(plan):  # a fault that the reference shared would widen the limit
                reference.plain = reference._run(plan.dtype, wire=plan.wire, fp8=plan.precision == "fp8")
                reference.exact = reference._run(wider(plan.dtype))
            bench.kept.update({"reference": reference, "reference's key": key})
        return bench.kept["reference"]

    @property
    def scale(self) -> float:
        return 1 / sum(batch.ids.numel() for batch in self.batches)

    def fill(self, shard: Shard, values: Tensor) -> None:
        """No weight is 0 or 1, and activations keep their size. The job's type holds each value exactly."""
        name = name_of(shard)
        if name not in self.weights:
            is_matrix, drawn = len(shard.shape) > 1, torch.empty_like(values, dtype=torch.float32)
            std = 0.5 * shard.shape[-1] ** -0.5 if is_matrix else 0.1
            if "lora_b" in shard.name and (lora := self.bench.job.sample.blueprint.lora):
                std *= lora.rank / lora.alpha
            replace(shard, std=std).draw(drawn, self.bench.seed)
            if not is_matrix and shard.name.endswith("weight"):
                drawn = (drawn + 1) * self._usual_gain(shard.name) - int(shard.name in self._zero_centered)
            self.weights[name] = drawn.to(self.bench.dtype)
        values.copy_(self.weights[name])

    def _usual_gain(self, name: str) -> float:
        """Where scores have a large scale, normed queries shrink as a trained model's do.

        Otherwise each softmax would pick one key, and rounding would decide which.
        """
        if not name.endswith("query_norm.weight"):
            return 1.0
        specs = self.bench.job.mixers(AttentionSpec)
        return min([1.0, *(spec.head_size**-0.5 / spec.scale for spec in specs if spec.scale)])

    @cached_property
    def _zero_centered(self) -> set[str]:
        """The names of the weights to which a norm adds 1."""
        modules = build_sample(self.bench).named_modules()
        return {f"{name}.weight" for name, module in modules if getattr(module, "zero_centered", False)}

    def _run(self, dtype: torch.dtype, **options: Any) -> Results:
        model = build_sample(self.bench, slices=1, **options).to(dtype)
        materialize(model, self.fill, self.bench.device)
        self._freeze_other_stages(model)
        trained = {
            name_of(shard): shard.parameter for shard in shards(model) if shard.parameter.requires_grad
        }
        wide = torch.promote_types(dtype, torch.float32)
        sums = {name: torch.zeros_like(parameter, dtype=wide) for name, parameter in trained.items()}
        losses = []
        for row in itertools.chain.from_iterable(map(_rows, self.batches)):
            loss = model(row.ids, row.labels, offsets=row.offsets, reduction="sum") * self.scale
            if trained:
                loss.backward()
            losses.append(loss.detach())
            for name, parameter in trained.items():
                sums[name] += 0 if parameter.grad is None else parameter.grad
                parameter.grad = None
        if self.bench.mesh.dp_group is not None:
            for total in sums.values():
                dist.all_reduce(total, group=self.bench.mesh.dp_group)
        return {LOSS: torch.stack(losses).sum()} | {f"gradient of {name}": x for name, x in sums.items()}

    def _freeze_other_stages(self, model: GPT) -> None:
        """Each rank of a pipeline runs the whole sample, and needs only the gradients of its own stages."""
        pipeline, parts = self.bench.pipeline, parts_of(model)
        for stage in pipeline.stages if pipeline else ():
            if stage.rank != self.bench.mesh.pp_rank:
                for parameter in (
                    parameter for part in stage.parts for parameter in parts[part].parameters()
                ):
                    parameter.requires_grad_(False)


def _rows(batch: Batch) -> list[Batch]:
    length, rows = batch.ids.shape[1], []
    for index, (ids, labels) in enumerate(zip(batch.ids, batch.labels, strict=True)):
        offsets = (batch.offsets - index * length).clamp(0, length).unique()
        rows.append(Batch(ids[None], labels[None], offsets))
    return rows
