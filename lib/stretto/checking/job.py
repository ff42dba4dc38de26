"""The job that is checked, and how much of it fits in a check."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from stretto.config import TrainConfig
from stretto.models.config import GPTConfig
from stretto.nn.lora import Lora
from stretto.planning.blueprint import FREE_OF_WEIGHTS, Blueprint
from stretto.planning.estimate import flops_per_token, memory
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import GIB, Hardware
from stretto.planning.overrides import with_overrides
from stretto.planning.plan import Plan, make_plan

BLOCKS = 2
VOCABULARY = 2048  # of the sample. The head has a check of its own, at the job's vocabulary.
SHORTEST = 32  # tokens in a row; with fewer, a gradient may be all rounding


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
    """A block or two of built-in layers, and the size of a micro-batch for them."""

    blueprint: Blueprint
    rows: int
    length: int

    @classmethod
    def of(cls, config: TrainConfig, blueprint: Blueprint, plan: Plan, budget: Budget) -> "Sample":
        """It has the job's own widths and micro-batch if they fit. The run then reuses what is compiled."""
        shape = blueprint.architecture
        no_dropout: dict[str, Any] = dict.fromkeys(FREE_OF_WEIGHTS, 0.0)
        shape = replace(
            shape,
            layers=min(shape.layers, BLOCKS),
            vocab_size=min(shape.vocab_size, VOCABULARY),
            **no_dropout,
        )
        assert config.data.seq_len
        length = max(config.data.seq_len, SHORTEST)
        shape = replace(shape, max_positions=max(shape.max_positions, length))
        if shape.activation == "relu":  # at its kink, honest rounding switches a gradient on or off
            shape = replace(shape, activation="gelu")
        sample = cls(Blueprint(shape, lora=_lora_of_sample(blueprint, shape)), plan.micro_batch, length)
        while (smaller := sample._cut_down(plan, budget)) != sample:
            sample = smaller
        return sample

    def _cut_down(self, plan: Plan, budget: Budget) -> "Sample":
        """The next smaller sample, or this one if it fits."""
        shape, facts = self.blueprint.architecture, ModelFacts.of(self.blueprint, plan.tp)
        unsharded = replace(plan, zero=0, offload=False, deepspeed=False, micro_batch=self.rows)
        needs = memory(facts, unsharded, self.length)
        one_row = memory(facts, replace(unsharded, recompute="none", micro_batch=1), self.length)
        # A graph keeps activations of its own. The reference's are of one row, but wider and unfused.
        activations = max(3 * needs.pop("activations"), 4 * one_row["activations"])
        # Beside the engine lie the references' weights and gradients.
        state = sum(needs.values()) + 16 * facts.parameters.local_trained + 8 * facts.parameters.local_frozen
        work = flops_per_token(facts, self.length) / 6 * self.rows * self.length / plan.tp
        if state + activations <= budget.memory and work <= budget.work:
            return self
        if shape.layers > 1:
            return self._with(replace(shape, layers=1))
        if state < 0.8 * budget.memory and self.rows > 1:
            return replace(self, rows=self.rows // 2)
        if state < 0.8 * budget.memory and self.length >= 2 * SHORTEST:
            return replace(self, length=self.length // 2)
        return self._with(_narrower(shape))

    def _with(self, shape: GPTConfig) -> "Sample":
        return replace(self, blueprint=replace(self.blueprint, architecture=shape))


def _lora_of_sample(blueprint: Blueprint, shape: GPTConfig) -> Lora | None:
    """Each layer that the job adapts in some block, in every block. A user's class has other names."""
    if (lora := blueprint.lora) is None:
        return None
    targets = {re.sub(r"^.*?\b\d+\.", "", name): size for name, size in (lora.targets or {}).items()}
    tokens = (1, shape.vocab_size - 1) if lora.tokens else ()
    return Lora(lora.rank, lora.alpha, targets=None if blueprint.target else targets or None, tokens=tokens)


def _narrower(shape: GPTConfig) -> GPTConfig:
    """Half the feed-forward's width, or half the heads. The stream and each head keep their widths."""
    assert shape.ffn_size and shape.kv_heads and shape.head_size
    if shape.ffn_size > shape.heads * shape.head_size:
        return replace(shape, ffn_size=shape.ffn_size // 2)
    if shape.kv_heads == 1:
        return replace(shape, heads=max(shape.heads // 2, 1))
    kv_heads = shape.kv_heads // 2
    return replace(shape, heads=shape.heads // shape.kv_heads * kv_heads, kv_heads=kv_heads)


@dataclass(frozen=True)
class Job:
    """It is the same on all ranks, and small enough to send to a worker."""

    config: TrainConfig
    facts: ModelFacts
    hardware: Hardware
    budget: Budget
    sample: Sample

    @classmethod
    def of(
        cls, config: TrainConfig, facts: ModelFacts, hardware: Hardware, budget: Budget | None = None
    ) -> "Job":
        plan = make_plan(config, facts, hardware)
        budget = budget or Budget.of(plan)
        return cls(config, facts, hardware, budget, Sample.of(config, facts.blueprint, plan, budget))

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.config, self.facts, self.hardware)

    @property
    def shape(self) -> GPTConfig:
        return self.facts.blueprint.architecture

    def having(self, overrides: Iterable[str]) -> "Job":
        """The job that a user gets by adding these to the command line."""
        config = with_overrides(self.config, overrides)
        facts = replace(self.facts, blueprint=replace(self.facts.blueprint, args=config.model.args))
        return replace(self, config=config, facts=facts)
