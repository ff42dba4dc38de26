import functools
import re
from dataclasses import FrozenInstanceError, replace
from unittest import mock

import pytest
import torch

from stretto import GPT, train
from stretto.cli.compose import Composer
from stretto.config import TrainConfig
from stretto.data import Loader, load_tokenizer, prepare
from stretto.errors import StrettoError
from stretto.planning.blueprint import Blueprint
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import GIB, Hardware
from stretto.planning.overrides import with_overrides
from stretto.planning.plan import make_plan, model_options
from stretto.planning.search import choose_plan
from stretto.planning.summary import summary

GPUS = Hardware.described(8, 80)
CPUS = Hardware("cpu", 8, 8 * GIB)
# Every fast path applies to this job on `GPUS`.
EVERYTHING = "parallel.tp=2 train.global_batch=64"
OWN = "model._target_=tests.planning.test_plan."

GRAPHS, ATTENTION = "CUDA graphs", "fused attention"
CARRIED, EXCHANGES = "weight gradients in the next forward", "overlapped exchanges"
REDUCTION, GATHER = "gradient reduction behind backward", "weight all-gather behind forward"
TRITON, ACCUMULATION = "Triton kernels", "in-matmul accumulation"
QUEUE = ["deferred weight gradients", CARRIED]


class Subclass(GPT):
    pass


class NoOptions(GPT):
    def __init__(self, config, group):
        super().__init__(config, group=group, slices=3)


class OtherDefaults(GPT):
    def __init__(self, config, group, compiled=True, slices=5):
        super().__init__(config, group=group, compiled=compiled, slices=slices)


@functools.cache
def job(overrides):
    config = Composer(TrainConfig).load(["data.seq_len=128", *overrides.split()])
    return config, ModelFacts.of(Blueprint.of(config, load_tokenizer(None)), config.parallel.least_tp)


def planned(overrides, hardware=GPUS):
    """In the simplest layout."""
    return make_plan(*job(overrides), hardware)


def chosen(overrides, hardware=GPUS, rates=None):
    config, facts = job(overrides)
    return choose_plan(config, facts.blueprint, hardware, rates)


def built(overrides):
    config, facts = job(overrides)
    options = model_options(config, facts, planned(overrides))
    return facts.blueprint.build_on_meta(config.parallel.least_tp, **options)


def off(plan):
    return {path.name: path.off_because for path in plan.fast_paths if not path}


@pytest.mark.parametrize("variant", ["", "lora.rank=8", "train.recompute=cheap", "train.recompute=full"])
@pytest.mark.parametrize("tp", [1, 2, 8])
def test_the_defaults_keep_their_fast_paths_on_eight_gpus(tp, variant):
    plan = planned(f"model=llama-1b parallel.tp={tp} {variant}")
    assert plan.compilation and plan.graphs and plan.matmul_accumulation and plan.deferred_gradients
    assert plan.fused_attention and not plan.deepspeed and plan.precision == "bf16"
    assert (plan.replicas, plan.zero) == (8 // tp, 0 if tp == 8 else 1)
    assert bool(plan.exchange_overlap) == (tp > 1)
    assert bool(plan.reduction_overlap) == bool(plan.gather_overlap) == (tp < 8)


@pytest.mark.parametrize(
    ("overrides", "paths", "reason"),
    [
        ("", [], ""),
        ("model._target_=stretto.GPT", [], ""),
        ("train.compile=false", ["compilation"], "train.compile=false"),
        ("train.graphs=false", [GRAPHS], "train.graphs=false"),
        ("model.dropout=0.1", [GRAPHS], "dropout"),
        ("model.attention_dropout=0.1", [GRAPHS], "dropout"),
        ("model.embedding_dropout=0.1", [GRAPHS], "dropout"),
        ("train.precision=fp32", [GRAPHS, ATTENTION, ACCUMULATION], "fp32"),
        ("model.head_size=12", [GRAPHS, ATTENTION], "heads of size 12"),
        ("model.head_size=520", [GRAPHS, ATTENTION], "heads of size 520"),
        ("train.precision=fp8", QUEUE, "fp8 matmuls"),
        ("parallel.zero=0", [GATHER], "stage 0"),
        ("parallel.zero=2", [GRAPHS, *QUEUE, GATHER], "DeepSpeed"),
        ("parallel.zero=3", [GRAPHS, *QUEUE, GATHER], "DeepSpeed"),
        ("parallel.offload=true", [GRAPHS, *QUEUE, GATHER], "DeepSpeed"),
        (f"{OWN}Subclass", [GRAPHS, *QUEUE, GATHER], "not the built-in model"),
        ("parallel.tp=1 parallel.slices=2", [CARRIED, EXCHANGES], "parallel.tp=1"),
        ("parallel.slices=1", [CARRIED, EXCHANGES], "one slice"),
        ("parallel.tp=8", [REDUCTION, GATHER], "one replica"),
        ("train.micro_batch=16", [CARRIED], "one micro-batch"),
        ("train.recompute=cheap", [CARRIED], "train.recompute=cheap"),
    ],
)
def test_a_setting_turns_off_just_its_paths_and_is_named(overrides, paths, reason):
    reasons = off(planned(f"{EVERYTHING} {overrides}"))
    assert set(reasons) == set(paths)
    assert all(reason in given for given in reasons.values())


@pytest.mark.parametrize("variant", ["", f"{OWN}OtherDefaults +model.args.compiled=true"])
def test_each_path_has_an_override_that_turns_it_off_as_typed(variant):
    overrides = f"{EVERYTHING} {variant}"
    config, facts = job(overrides)
    dependants = {ATTENTION: {GRAPHS}, QUEUE[0]: {CARRIED}, EXCHANGES: {CARRIED}}
    before = planned(overrides)
    for path in before.fast_paths:
        typed = Composer(TrainConfig).load(["data.seq_len=128", *overrides.split(), path.override])
        assert typed == with_overrides(config, [path.override])
        blueprint = replace(facts.blueprint, args=typed.model.args)
        after = make_plan(typed, replace(facts, blueprint=blueprint), GPUS)
        assert set(off(after)) == {*off(before), path.name, *dependants.get(path.name, ())}


def test_a_sparse_embedding_needs_stage_0_and_the_host():
    plan = planned(f"{EVERYTHING} model.tied=false train.sparse_embedding=true")
    assert off(plan) == {GRAPHS: "train.sparse_embedding=true", GATHER: "ZeRO stage 0"}


def test_the_hardware_has_its_say():
    assert off(planned(EVERYTHING, CPUS)) == {
        "compilation": "on a CPU only with train.compile=true",
        GRAPHS: "no GPU",
        TRITON: "no GPU",
        ACCUMULATION: "no GPU",
    }
    assert planned("train.compile=true", CPUS).compilation
    mixed = Hardware.weakest([GPUS, replace(GPUS, capability=(7, 5), memory=16 * GIB)])
    reasons = off(planned(EVERYTHING, mixed))
    assert set(reasons) == {GRAPHS, ATTENTION, TRITON, ACCUMULATION, "compilation"}
    assert "capability 7.5" in reasons[GRAPHS]
    assert mixed.memory == 16 * GIB


def test_a_plan_is_frozen_and_asks_no_device():
    arguments = job(EVERYTHING)
    with mock.patch.object(torch, "cuda", None), mock.patch.object(torch, "distributed", None):
        plan = make_plan(*arguments, GPUS)
    assert plan == planned(EVERYTHING)
    with pytest.raises(FrozenInstanceError):
        plan.slices = 3


def test_a_class_is_not_refused_for_what_only_a_default_asks():
    overrides = f"{EVERYTHING} {OWN}NoOptions"
    assert "no `compiled` argument" in off(planned(overrides))["compilation"]
    decoder = built(overrides).decoder
    assert not decoder.compiled and decoder.slices == planned(overrides).slices == 3
    for request, keyword in {"train.compile=true": "compiled", "parallel.slices=4": "slices"}.items():
        with pytest.raises(StrettoError, match=f"unexpected keyword argument '{keyword}'"):
            train.command([*overrides.split(), request, "dry_run=true", "cluster.gpu_gib=80"])


@pytest.mark.parametrize(
    ("overrides", "compiled"),
    [
        ("Subclass", True),
        ("OtherDefaults train.compile=false", False),
        ("OtherDefaults +model.args.compiled=false", False),
        ("OtherDefaults +model.args.compiled=true", True),
    ],
)
def test_a_class_is_built_as_the_plan_says(overrides, compiled):
    overrides = f"{EVERYTHING} {OWN}{overrides}"
    plan, decoder = planned(overrides), built(overrides).decoder
    assert (decoder.compiled, decoder.slices) == (bool(plan.compilation), plan.slices) == (compiled, 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.tp=3", "does not divide the world size, 8"),
        ("parallel.offload=true parallel.zero=0", "needs a ZeRO stage"),
        ("parallel.offload=true train.sparse_embedding=true", "needs parallel.zero=0"),
    ],
)
def test_impossible_jobs_have_no_plan(overrides, message):
    with pytest.raises(StrettoError, match=message):
        planned(overrides)


@pytest.mark.parametrize(("rows", "size", "count"), [(80, 5, 2), (64, 8, 1), (3, 1, 1), (130, 6, 3)])
def test_the_planned_micro_batches_are_those_that_the_loader_deals(rows, size, count):
    config, facts = job(f"train.global_batch={rows}")
    plan = make_plan(config, facts, GPUS)
    assert (plan.micro_batch, plan.micro_batches) == (size, count)
    data = prepare(config.data, load_tokenizer(None))
    for limit in (config.train.micro_batch, plan.micro_batch):
        step = next(Loader(data, rows, limit, 0, replica=7, replicas=8).steps())
        assert [len(batch.ids) for batch in step.batches] == [size] * count


@pytest.mark.parametrize("hardware", [GPUS, CPUS])
@pytest.mark.parametrize("overrides", [EVERYTHING, "parallel.zero=3 train.compile=false"])
def test_the_summary_lists_each_path_once(overrides, hardware):
    choice = chosen(overrides, hardware)
    plan, text = choice.plan, summary(job(overrides)[0], choice, {})
    sections = dict(re.findall(r"^(\w+) +(.*(?:\n .*)*)", text, flags=re.MULTILINE))
    groups = re.sub(r",\s+", ", ", sections.get("off", "")).splitlines()
    lines = [group.strip().split(": ") for group in groups]
    assert {name: reason for names, reason in lines for name in names.split(", ")} == off(plan)
    assert re.split(r",\s+", sections["on"]) == [path.name for path in plan.fast_paths if path]
