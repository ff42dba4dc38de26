"""Generation, evaluation and validation through a pipeline give what one process gives."""

import itertools
import random
import re
import threading
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.profiler import profile

from stretto import GPT, StrettoError
from stretto.config import ModelParallelConfig
from stretto.data import Batch
from stretto.models import decoding
from stretto.nn import ColumnParallelLinear, RowParallelLinear
from stretto.overlap.pipeline import Kind, cut_stages, forward_only
from stretto.planning.hardware import Hardware
from stretto.planning.inference import ForwardPlanner
from stretto.training import validation
from stretto.training.checkpoint import Saved
from tests.commands.conftest import small  # noqa: F401
from tests.commands.jobs import Job, assert_same_curves, run
from tests.models.test_decoding import greedy
from tests.models.test_language_model import DROPPING
from tests.nn.cases import CONFIGS, build
from tests.pipeline.tools import mesh_of, staged
from tests.planning.test_estimate import peak_of
from tests.planning.test_plan import job as described
from tests.ranks import assert_near

MODELS = CONFIGS | {"dropping": DROPPING}


def generates_as_one_process(_, layout, name, slices, per_rank, seed, **options):
    mesh, config, draw = mesh_of(*layout), replace(MODELS[name], layers=3), random.Random(seed)
    model, weights = build(mesh.tp_group, config, **options)
    alone, pipeline = build(None, config, options.get("lora", 0))[0], staged(model, mesh, per_rank, seed)
    lengths = [draw.choice([1, 2, 7, 19]) for _ in range(draw.randint(0, 3))] + [13]
    prompts = [[draw.randrange(config.vocab_size) for _ in range(length)] for length in lengths]
    with mock.patch.object(decoding.Cache, "store", autospec=True, side_effect=decoding.Cache.store) as store:
        made = list(zip(*pipeline.generate(prompts, slices=slices, max_new_tokens=4), strict=True))
    assert [list(row) for row in made] == [greedy(weights, config, prompt, 4) for prompt in prompts]
    assert model.decoder.dropout.training
    attention = [block.attention.out.weight for block in model.decoder.blocks]
    cached = {layer for call in store.call_args_list for layer in call.args[0].layers}
    assert len(cached) == sum(not weight.is_meta for weight in attention)
    sampling = {"max_new_tokens": 6, "temperature": 1.5, "top_p": 0.9, "vocab_limit": 20, "seed": seed}
    sampling["stop_ids"] = set(range(5))
    assert list(pipeline.generate(prompts, slices=slices, **sampling)) == list(
        alone.generate(prompts, **sampling)
    )


@pytest.mark.parametrize("seed", range(10))
def test_generation_gives_the_tokens_of_one_process(ranks, seed):
    draw, name = random.Random(seed), sorted(MODELS)[seed % 5]
    layout = [(4, 1), (2, 2), (2, 1)][seed % 3]
    per_rank = 2 if MODELS[name].tied else draw.randint(1, 3)
    slices, lora = draw.choice([1, 2, 5, 50]), draw.choice([0, 2])
    ranks.run(4, generates_as_one_process, layout, name, slices, per_rank, seed, lora=lora)


def test_compiled_steps_read_long_prompts(ranks):
    ranks.run(4, with_short_slices_compiled)


def with_short_slices_compiled(group):
    with mock.patch.object(decoding, "LONG", 2):
        generates_as_one_process(group, (4, 1), "gptj", 3, 1, 1, compiled="aot_eager")


class Gate(nn.Module):
    """A user's sublayer with an ordinary parameter, a buffer that is not saved, and a loss of its own."""

    def __init__(self, width, group):
        super().__init__()
        self.gain = nn.Parameter(torch.full((width,), 0.5))
        self.register_buffer("shift", torch.linspace(0, 1, width), persistent=False)
        self.up = ColumnParallelLinear(width, 14, group=group, std=0.3)
        self.down = RowParallelLinear(14, width, group=group, std=0.3)

    def forward(self, x, context):
        context.add_loss(0.01 * x.square().sum())
        return self.down(self.up(x * self.gain + self.shift).tanh())


class Gated(GPT):
    def __init__(self, config, *, group, **options):
        super().__init__(config, group=group, **options)
        for block in self.decoder.blocks:
            block.feed_forward = Gate(config.hidden_size, group)
        Gated.had_weights = not all(parameter.is_meta for parameter in self.parameters())


class Talkative(GPT):
    def generate(self, prompts, **options):
        return super().generate([[*prompt, 1] for prompt in prompts], **options)


RUNS = {
    "untied": ["model.tied=false", "model.window=7"],
    "tied": ["model.tied=true", "lora.rank=2"],
    "own": [f"model._target_={__name__}.Gated"],
}
SHORT = ["train.steps=2", "log.sample_tokens=12", "train.micro_batch=1", "model.layers=3"]


@pytest.fixture(scope="module")
def job(ranks, tmp_path_factory, small):  # noqa: F811
    return Job(ranks, tmp_path_factory.mktemp("inference"), [*small, *SHORT])


def trained(job, name):
    if not (job.folder / name).exists():
        job(name, *RUNS[name], "log.sample_tokens=0")
    return f"run_dir={job.folder / name}"


def run_and_count(group, *arguments):
    """What a command printed, and the names of the weights that this rank read."""
    with mock.patch.object(Saved, "fill", autospec=True, side_effect=Saved.fill) as fill:
        Gated.had_weights = False
        output = run(group, *arguments)
    assert group is None or not Gated.had_weights
    return output, {call.args[1].name for call in fill.call_args_list}


def in_one_process_and_in_stages(job, pp, tp, *arguments, slices="auto"):
    expected, names = run_and_count(None, *arguments)
    layout = f"parallel.pp={pp}", f"parallel.tp={tp}", f"parallel.slices={slices}"
    outputs, read = zip(*job.ranks.run(4, run_and_count, *arguments, *layout), strict=True)
    assert "Error" not in expected + "".join(outputs), (expected, outputs)
    assert all(read) and Counter(itertools.chain(*read)) == dict.fromkeys(names, 4 // pp)
    return expected, outputs[0]


def loss_in(output):
    return float(re.search(r"^loss (\S+),", output, re.MULTILINE)[1])


CASES = [("untied", 4, 1, "auto"), ("tied", 2, 2, 3), ("tied", 2, 1, 5), ("own", 2, 2, 4)]


@pytest.mark.parametrize(("name", "pp", "tp", "slices"), CASES)
def test_generate_loads_only_its_stages_and_prints_the_same(job, name, pp, tp, slices):
    keys = trained(job, name), "prompt=['1+2=','10+20+30+40=']", "max_new_tokens=8", "temperature=0.8"
    expected, found = in_one_process_and_in_stages(job, pp, tp, "generate", *keys, slices=slices)
    assert found == expected


@pytest.mark.parametrize(("name", "pp", "tp", "slices"), CASES)
def test_evaluate_loads_only_its_stages_and_gives_the_validation_loss(job, name, pp, tp, slices):
    keys = trained(job, name), "train.micro_batch=1"
    outputs = in_one_process_and_in_stages(job, pp, tp, "evaluate", *keys, slices=slices)
    assert_near([*map(loss_in, outputs)], [job.metrics(name)[-1]["valid_loss"]] * 2, 1e-5)


def test_a_run_validates_and_samples_as_one_process_does(job):
    outputs = [job("one"), job("staged", "parallel.pp=2", world=4)]
    expected, found = (output.partition("Sample:")[2] for output in outputs)
    assert expected and found == expected
    assert_near(*(job.metrics(name)[-1]["valid_loss"] for name in ("staged", "one")), 1e-5)


def test_a_pipeline_that_cannot_be_built_is_refused_with_its_cause(job):
    job("bigram", "model._target_=tests.commands.jobs.Bigram", "parallel.slices=auto")
    for command in (["evaluate"], ["generate", "prompt=a"]):
        for output in job.ranks.run(4, run, *command, f"run_dir={job.folder / 'bigram'}", "parallel.pp=2"):
            assert "parallel.pp=2 cannot run tests.commands.jobs.Bigram: it is no subclass" in output
    with pytest.raises(StrettoError, match="at most 4 pipeline ranks"):
        planner("model.layers=1", pp=5).for_generation([3], 1)


def test_a_users_generate_method_is_never_bypassed(job):
    output = job("talks", f"model._target_={__name__}.Talkative", "parallel.pp=2", world=4)
    assert "Sample:" not in output and "No sample" in output
    arguments = "generate", f"run_dir={job.folder / 'talks'}", "prompt=a", "max_new_tokens=2"
    for output in job.ranks.run(4, run, *arguments, "parallel.pp=2"):
        assert "Talkative has a generate method of its own" in output
    assert "Error" not in run(None, *arguments)


def peak_while(group, folder, *arguments):
    with profile(profile_memory=True) as trace:
        output = run(group, *arguments)
    assert "Error" not in output, output
    return peak_of(trace, folder / f"trace{group.rank() if group else 0}.json")


@pytest.mark.parametrize("pp", [1, 4])
def test_long_rows_are_evaluated_in_less_memory_than_training_took(job, tmp_path, pp):
    """Whole micro-batches would take more than training did, in the wide feed-forward networks."""
    (text := tmp_path / "long.txt").write_text("abcdefg " * 500)
    shared = f"run_dir={tmp_path / 'run'}", f"parallel.pp={pp}", "parallel.slices=8"
    keys = "data.seq_len=512 model.ffn_size=1024 model.layers=2 train.recompute=slice train.global_batch=1"
    data = f"data.train={text}", "data.valid=null", "train.steps=1", "log.sample_tokens=0"
    training = job.ranks.run(pp, peak_while, tmp_path, "train", *job.overrides, *keys.split(), *data, *shared)
    evaluation = job.ranks.run(pp, peak_while, tmp_path, "evaluate", f"data.valid={text}", *shared)
    assert max(evaluation) < max(training)


def planner(keys, gib=24, **parallel):
    parallel = ModelParallelConfig(**parallel)
    facts = described(f"model=llama-8b parallel.tp={parallel.least_tp} {keys}")[1]
    return ForwardPlanner(facts, Hardware.described(8, gib), torch.bfloat16, parallel)


def by_rank(plan, values):
    totals = Counter()
    for rank, parts in plan.stages:
        totals[rank] += sum(values[part] for part in parts)
    return list(totals.values())


# Of Llama-8B: the weights of the embedding or the head, of attention and of a feed-forward network.
TABLE, ATTENTION, FEED = 128256 * 4096, 4096 * (2 * 4096 + 2 * 1024), 3 * 4096 * 14336


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("tokens", [100, 100_000])
def test_generation_evens_out_weights_and_cache(tied, tokens):
    plan = planner(f"model.tied={tied}", pp=4).for_generation([tokens, 5], 28)
    cache = 2 * (tokens + 28) * 2 * 1024
    sizes = by_rank(plan, [TABLE, *[ATTENTION + cache, FEED] * 32, 0 if tied else TABLE])
    assert len(sizes) == 4 and max(sizes) < 1.06 * sum(sizes) / 4
    assert plan.slices == (1 if tokens == 100 else 49)


def test_a_generous_limit_of_tokens_leaves_room_for_the_weights():
    plan = planner("", gib=4.5, pp=4).for_generation([5], 10**7)
    assert 2 * max(by_rank(plan, [TABLE, *[ATTENTION, FEED] * 32, TABLE])) < 0.9 * 4.5 * 2**30


def test_evaluation_evens_out_the_arithmetic_as_far_as_memory_allows():
    costs = [0, *[ATTENTION + 2 * 4096 * 1024, FEED] * 32, TABLE]
    sizes = [2 * size for size in (TABLE, *[ATTENTION, FEED] * 32, TABLE)]
    roomy, tight = (planner("", gib, pp=4).for_evaluation(1024, 8, False) for gib in (24, 4.4))
    assert max(by_rank(roomy, costs)) < 1.05 * sum(costs) / 4
    assert max(by_rank(tight, sizes)) < 0.9 * 4.4 * 2**30 < max(by_rank(roomy, sizes))


def test_only_long_rows_are_sliced_without_a_pipeline():
    assert planner("").for_evaluation(8192, 8, False) is None
    assert planner("").for_evaluation(8192, 8, True)[1:] == (4, 1)
    assert planner("", tp=2).for_evaluation(2**18, 8, False)[1:] == (128, 1)
    assert planner("", slices=64).for_evaluation(2**18, 8, False)[1:] == (64, 1)


@pytest.mark.parametrize(("units", "stages"), [(1, 5), (3, 8), (40, 4), (7, 1)])
def test_a_forward_pass_leaves_two_inputs_at_a_stage_at_most(units, stages):
    waiting, most = Counter(), 0
    for action in forward_only(units, stages):
        source = stages if action.kind is Kind.LOSS else action.stage
        waiting[source] -= source > 0
        waiting[source + 1] += source < stages
        assert waiting[source] >= 0
        most = max(most, *waiting.values())
    assert not +waiting and most == (2 if min(units, stages) > 1 else 1)


class Numbered:
    """Rows whose loss is their number."""

    targets = 1

    def __len__(self):
        return 11

    def batch(self, indices, size):
        return Batch(torch.tensor(indices) + 1, None, None)


def validates_in_groups(group, stop_in_call):
    mesh, stop, calls = mesh_of(2), threading.Event(), []

    def score(batches):
        calls.append(len(batches))
        if len(calls) == stop_in_call and mesh.rank == 3:
            stop.set()
        return sum(batch.ids.sum() for batch in batches) * mesh.pp_rank

    try:
        return validation.mean_loss(score, Numbered(), 1, mesh, stop, at_once=4), calls
    except validation.Interrupted:
        return None, calls


def test_validation_counts_each_row_once_and_stops_after_the_present_group(ranks):
    assert ranks.run(4, validates_in_groups, None) == [(66, [4, 2])] * 4
    assert ranks.run(4, validates_in_groups, 1) == [(None, [4])] * 4


def run_with_other_ties(group, *arguments):
    """The ranks round differently, as other CPUs do, so that each would cut the model elsewhere."""

    def cut(costs, *others):
        return cut_stages([cost * 10 ** (group.rank() * place) for place, cost in enumerate(costs)], *others)

    with (
        mock.patch("stretto.planning.pipeline.cut_stages", cut),
        mock.patch("stretto.planning.inference.cut_stages", cut),
    ):
        return run(group, *arguments)


def test_all_ranks_follow_the_first_ranks_plan(job):
    folder, layout = trained(job, "untied"), "parallel.pp=4"
    for command in (["evaluate", folder], ["generate", folder, "prompt=Hi", "max_new_tokens=3"]):
        assert job.ranks.run(4, run_with_other_ties, *command, layout)[0] == run(None, *command)
    keys = [*job.overrides, *RUNS["untied"], "parallel.slices=auto", f"run_dir={job.folder / 'ties'}"]
    job.ranks.run(4, run_with_other_ties, "train", *keys, layout)
    assert_same_curves(job.metrics("ties"), job.metrics("untied"))
