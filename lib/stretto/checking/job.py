"""The job that is checked, and how much of it fits in a check."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from stretto.checking.narrowing import narrower, without_relu
from stretto.comm.mesh import count_replicas
from stretto.config import TrainConfig
from stretto.data import split_into_micro_batches
from stretto.hf.config import DROPOUT_KEYS
from stretto.models.config import GPTConfig
from stretto.nn.lora import Lora
from stretto.planning.blueprint import Blueprint
from stretto.planning.estimate import flops_per_token, memory
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import GIB, Hardware
from stretto.planning.layout import Layout
from stretto.planning.overrides import overridden, with_overrides
from stretto.planning.pipeline import PipelinePlan
from stretto.planning.plan import Plan, make_plan
from stretto.planning.search import choose_plan

BLOCKS = 2
VOCABULARY = 2048  # of the sample. The head has a check of its own, at the job's vocabulary.
SHORTEST = 32  # tokens in a row; with fewer, a gradient may be all rounding
# In a pipeline: a first slice, two middle ones and a last, which compile to the code of any more.
SLICES = 4


@dataclass(frozen=True)
class Budget:
    """What one check may use on one rank."""

    memory: float  # bytes
    work: float  # multiply-adds in one forward pass
    tokens: int  # in a row of a kernel's input

    @classmethod
    def of(cls, plan: Plan) -> "Budget":
        hardware = plan.hardware
        if hardware.device == "cuda":  # most cards are 32 or 64 times slower in fp64, the reference of fp32
            return cls(0.7 * hardware.memory, 2**37 if plan.precision == "fp32" else 2**43, 2048)
        return cls(min(hardware.memory / 2, 4 * GIB), 2**33, 256)


@dataclass(frozen=True)
class Sample:
    """A few built-in blocks and their micro-batch.

    There are two, or one of each kind that the model has, or a sublayer for each rank of a pipeline.
    """

    blueprint: Blueprint
    rows: int
    length: int

    @classmethod
    def of(cls, config: TrainConfig, blueprint: Blueprint, plan: Plan, budget: Budget) -> "Sample":
        """It has the job's own widths and micro-batch if they fit. The run then reuses what is compiled."""
        shape = blueprint.architecture
        no_dropout: dict[str, Any] = dict.fromkeys(DROPOUT_KEYS, 0.0)
        shape = without_relu(shape.shrunk(max(min(shape.layers, BLOCKS), _fewest_blocks(shape, plan))))
        shape = replace(shape, vocab_size=min(shape.vocab_size, VOCABULARY), **no_dropout)
        assert config.data.seq_len
        length = max(config.data.seq_len, SHORTEST)
        shape = replace(shape, max_positions=max(shape.max_positions, length))
        sample = cls(Blueprint(shape, lora=_lora_of_sample(blueprint, shape)), plan.micro_batch, length)
        while (smaller := sample._cut_down(plan, budget)) != sample:
            sample = smaller
        return sample

    def _cut_down(self, plan: Plan, budget: Budget) -> "Sample":
        """The next smaller sample, or this one if it fits."""
        shape, facts = self.blueprint.architecture, ModelFacts.of(self.blueprint, plan.tp)
        unsharded = replace(plan, zero=0, offload=False, deepspeed=False, micro_batch=self.rows)
        if plan.pipeline:  # as if one rank kept all activations
            unsharded = replace(unsharded, pipeline=None, recompute="none")
        needs = memory(facts, unsharded, self.length)
        one_row = memory(facts, replace(unsharded, recompute="none", micro_batch=1), self.length)
        # A graph keeps activations of its own. The reference's are of one row, but wider and unfused.
        activations = max(3 * needs.pop("activations"), 4 * one_row["activations"])
        # Beside the engine lie the references' weights and gradients.
        state = sum(needs.values()) + 16 * facts.parameters.local_trained + 8 * facts.parameters.local_frozen
        # The references also hold the weights of a pipeline's other ranks.
        share = min(2 / plan.pp, 1)
        weights = facts.parameters.local_trained + facts.parameters.local_frozen
        state = share * state + (1 - share) * 8 * weights
        work = flops_per_token(facts, self.length) / 6 * self.rows * self.length / plan.tp
        if state + activations <= budget.memory and work <= budget.work:
            return self
        if (fewer := shape.shrunk(_fewest_blocks(shape, plan))).layers < shape.layers:
            return self._with(fewer)
        if state < 0.8 * budget.memory and self.rows > 1:
            return replace(self, rows=self.rows // 2)
        if state < 0.8 * budget.memory and self.length >= 2 * SHORTEST:
            return replace(self, length=self.length // 2)
        return self._with(narrower(shape))

    def _with(self, shape: GPTConfig) -> "Sample":
        return replace(self, blueprint=replace(self.blueprint, architecture=shape))


def _fewest_blocks(shape: GPTConfig, plan: Plan) -> int:
    return math.ceil(plan.pp / (2 if shape.block == "sequential" else 1))


def _lora_of_sample(blueprint: Blueprint, shape: GPTConfig) -> Lora | None:
    """Each layer that the job adapts in some block, in every block. A user's class has other names."""
    if (lora := blueprint.lora) is None:
        return None
    targets = {re.sub(r"^.*?\b\d+\.", "", name): size for name, size in (lora.targets or {}).items()}
    tokens = (1, shape.vocab_size - 1) if lora.tokens else ()
    return Lora(lora.rank, lora.alpha, targets=None if blueprint.target else targets or None, tokens=tokens)


def _with_short_schedule(config: TrainConfig, hardware: Hardware) -> TrainConfig:
    """A pipeline's step with few micro-batches, slices and stages, but every kind of action and transfer.

    Left to itself a run may cut rows, whatever it would do at typical rates, so here it does.
    """
    parallel, train = config.parallel, config.train
    if parallel.least_pp == 1 and train.recompute != "slice":
        return config
    replicas = count_replicas(hardware.ranks, parallel.least_tp, parallel.least_pp)
    rows, slices = 1, SLICES
    if isinstance(parallel.slices, int):
        rows, _ = split_into_micro_batches(train.global_batch, train.micro_batch, replicas)
        slices = min(parallel.slices, SLICES)
        rows = max(rows * slices // parallel.slices, 1)
    stages = 2 - parallel.stages % 2 if isinstance(parallel.stages, int) else min(parallel.least_pp, 2)
    return overridden(
        config,
        {
            "parallel.slices": slices,
            "parallel.stages": stages,
            "train.micro_batch": rows,
            "train.global_batch": rows * replicas * (2 if train.global_batch > rows * replicas else 1),
        },
    )


def _pinned(config: TrainConfig, layout: Layout, with_sizes: bool) -> TrainConfig:
    """With the chosen layout. What a check cuts down, or changes by turning a pipeline off, stays open."""
    keys = layout.overrides()
    if layout.is_staged or not with_sizes:
        names = ["parallel.pp", "parallel.tp", "train.recompute", *["parallel.zero"] * (not layout.is_staged)]
        keys = {name: keys[name] for name in names}
    return overridden(config, keys)


def _plan_of(config: TrainConfig, facts: ModelFacts, hardware: Hardware) -> Plan:
    return make_plan(_with_short_schedule(config, hardware), facts, hardware)


@dataclass(frozen=True)
class Job:
    """It is the same on all ranks, and small enough to send to a worker."""

    config: TrainConfig  # with its layout
    asked: TrainConfig  # as the user gave it
    facts: ModelFacts
    hardware: Hardware
    budget: Budget
    samples: dict[int, Sample]  # by `parallel.pp`: for the job's, and for the same job without a pipeline

    @classmethod
    def of(
        cls,
        asked: TrainConfig,
        blueprint: Blueprint,
        hardware: Hardware,
        budget: Budget | None = None,
        layout: Layout | None = None,
    ) -> "Job":
        """Without a `layout`, it has the one for typical rates: the links may be too broken to measure.

        A run may then choose other slices, so the check takes two, which overlap.
        """
        is_known, layout = layout is not None, layout or choose_plan(asked, blueprint, hardware).plan.layout
        config, facts = _pinned(asked, layout, is_known), ModelFacts.of(blueprint, layout.tp)
        plans = {
            pp: _plan_of(overridden(config, {"parallel.pp": pp}), facts, hardware)
            for pp in dict.fromkeys([layout.pp, 1])
        }
        budget = budget or Budget.of(plans[1])
        samples = {pp: Sample.of(config, blueprint, plan, budget) for pp, plan in plans.items()}
        return cls(config, asked, facts, hardware, budget, samples)

    @cached_property
    def plan(self) -> Plan:
        return _plan_of(self.config, self.facts, self.hardware)

    @property
    def sample(self) -> Sample:
        return self.samples[self.config.parallel.least_pp]

    @cached_property
    def pipeline(self) -> PipelinePlan | None:
        """The stages and the schedule of the sample."""
        plan, sample = self.plan, self.sample
        if plan.pipeline is None:
            return None
        sizes = {
            "data.seq_len": sample.length,
            "train.micro_batch": sample.rows,
            "train.global_batch": sample.rows * plan.replicas * plan.micro_batches,
        }
        config = overridden(_with_short_schedule(self.config, self.hardware), sizes)
        facts = replace(ModelFacts.of(sample.blueprint, plan.tp), builtin=self.facts.builtin)
        return make_plan(config, facts, self.hardware).pipeline

    @property
    def shape(self) -> GPTConfig:
        return self.facts.blueprint.architecture

    def mixers[Kind](self, kind: type[Kind]) -> list[Kind]:
        """The model's different mixers of that kind."""
        mixers = dict.fromkeys(layer.mixer for layer in self.shape.all_layers())
        return [mixer for mixer in mixers if isinstance(mixer, kind)]

    def having(self, overrides: Iterable[str]) -> "Job":
        """The job that a user gets by adding these to the command line."""
        overrides = list(overrides)
        if (config := with_overrides(self.config, overrides)) == self.config:
            return self
        facts = replace(self.facts, blueprint=replace(self.facts.blueprint, args=config.model.args))
        return replace(self, config=config, asked=with_overrides(self.asked, overrides), facts=facts)
