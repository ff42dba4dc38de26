"""What the search chooses on described hardware, beside trying every layout."""

import itertools
import json
import random
from dataclasses import replace

import pytest

from stretto.errors import StrettoError
from stretto.planning.advice import advise
from stretto.planning.candidate import Candidate
from stretto.planning.estimate import memory
from stretto.planning.hardware import GIB, Hardware
from stretto.planning.layout import Layout
from stretto.planning.overrides import as_typed
from stretto.planning.ranking import TIE
from stretto.planning.rates import Rates
from stretto.planning.search import choose_in
from stretto.planning.space import RECOMPUTE, Space
from stretto.training.stored_plan import StoredPlan, store_plan, stored_plan
from tests.planning.test_plan import CPUS, GPUS, OWN, built, chosen, job

LLAMA = "model=llama-8b model.layers=8 model.vocab_size=32000 data.seq_len=4096"
PCIE, NVLINK = (Rates.assumed("cuda").with_links(bus, 3) for bus in (5, 300))


def typed(overrides):
    return " ".join(as_typed(overrides))


def space_of(overrides, hardware):
    config, facts = job(overrides)
    return Space(config, facts.blueprint, hardware)


def every_layout(space):
    """Written out here, so that it misses nothing that the search's own lists would."""
    ranks, rows = space.hardware.ranks, space.config.train.global_batch
    for tp, pp, zero, recompute in itertools.product((1, 2, 4), (1, 2, 4), (0, 1, 2, 3), RECOMPUTE):
        replicas, staged = ranks // (tp * pp), pp > 1 or recompute == "slice"
        if tp * pp > ranks or (zero and replicas == 1) or (staged and zero != min(replicas - 1, 1)):
            continue
        for size, slices, stages in itertools.product((1, 2, 4), (1, 2, 4, 8), (1, 2, 4) if pp > 1 else (1,)):
            if size <= max(rows // replicas, 1) and (size == 1 or slices <= 2):
                yield Layout(pp, tp, replicas, zero, recompute, size, slices, stages)


@pytest.mark.parametrize(
    ("rows", "gib", "rates", "per_node"),
    [(1, 80, PCIE, 4), (4, 80, NVLINK, 2), (4, 13, PCIE, 4), (8, 14, NVLINK, 4)],
)
def test_no_layout_that_fits_is_much_faster_than_the_choice(rows, gib, rates, per_node):
    space = space_of(f"{LLAMA} train.global_batch={rows}", Hardware.described(4, gib, per_node))
    choice, candidates = (
        choose_in(space, rates),
        (Candidate(space, each, rates) for each in every_layout(space)),
    )
    fastest = min(each.option.time.seconds for each in candidates if each.fits)
    assert choice.fits and choice.best.memory == sum(memory(choice.model, choice.plan, 4096).values())
    assert choice.best.time.seconds <= 1.03 * fastest


def test_the_link_and_the_rows_decide():
    def layout(rows, rates, hardware=GPUS):
        return chosen(f"{LLAMA} train.global_batch={rows}", hardware, rates).plan

    assert layout(1, PCIE).pp > 1 and layout(1, PCIE).replicas == 1
    assert layout(1, NVLINK).tp == 8
    assert layout(512, NVLINK).replicas == 8
    # On two nodes, only the residual stream crosses the slow network.
    assert layout(8, NVLINK, Hardware.described(8, 80, 4)).pp > 1
    assert layout(4, NVLINK, Hardware.described(32, 80)).replicas <= 4


def test_runners_up_are_other_meshes_that_fit_and_are_no_faster():
    choice = chosen(f"{LLAMA} train.global_batch=8", Hardware.described(8, 16), PCIE)
    times = [option.time.seconds for option in choice.runners_up]
    assert len({option.layout[:3] for option in (choice.best, *choice.runners_up)}) == 4
    assert times == sorted(times) and choice.best.time.seconds < 1.02 * TIE * times[0]
    assert all(option.memory < 16 * GIB for option in choice.runners_up)


def test_where_nothing_but_arithmetic_takes_time_the_simplest_layout_wins():
    free = replace(NVLINK.with_links(1e9, 1e9), matmul=(1e13,) * len(NVLINK.tokens), stream=1e20, update=1e20)
    assert chosen(f"{LLAMA} train.global_batch=64", GPUS, free).plan.layout[:5] == (1, 1, 8, 1, "none")


@pytest.mark.parametrize("seed", range(8))
def test_given_keys_are_kept_and_the_choice_can_be_asked_for(seed):
    draw = random.Random(seed)
    choices = {
        "parallel.tp": [1, 2],
        "parallel.pp": [1, 2],
        "parallel.zero": [0, 1],
        "parallel.slices": [1, 2, 3],
        "train.recompute": RECOMPUTE,
    }
    given = {key: draw.choice(choices[key]) for key in draw.sample(sorted(choices), 2)}
    keys = f"{LLAMA} train.global_batch=6 train.micro_batch=3 {typed(given)}"
    hardware, rates = Hardware.described(8, draw.choice([12, 80])), draw.choice([PCIE, NVLINK])
    choice = chosen(keys, hardware, rates)
    overrides = choice.plan.layout.overrides()
    assert overrides.items() >= given.items() and choice.plan.micro_batch <= 3
    assert not set(choice.chosen) & set(given)
    assert (choice.plan.wire, choice.plan.precision, choice.plan.offload) == ("exact", "bf16", False)
    assert chosen(f"{keys} {typed(overrides)}", hardware, rates).plan == choice.plan


@pytest.mark.parametrize(
    ("overrides", "holds"),
    [
        ("parallel.zero=3", lambda plan: plan.pp == 1 and plan.replicas > 1),
        ("parallel.offload=true", lambda plan: plan.pp == 1 and plan.zero > 0),
        ("train.sparse_embedding=true", lambda plan: plan.zero == 0),
        ("model.tied=true parallel.stages=1", lambda plan: plan.pp == 1),
        ("model.heads=6 model.kv_heads=3 model.head_size=64", lambda plan: plan.tp <= 2),
    ],
)
def test_the_rest_is_chosen_around_what_a_key_rules_out(overrides, holds):
    assert holds(chosen(f"{LLAMA} train.global_batch=1 {overrides}", GPUS, PCIE).plan)


@pytest.mark.parametrize("own", [f"{OWN}Subclass", "model._target_=tests.commands.jobs.Bigram"])
@pytest.mark.parametrize("gib", [1, 80])
def test_an_own_class_gets_only_replicas_unless_it_asks_for_more(own, gib):
    keys, hardware = f"{LLAMA} train.global_batch=32 {own}", Hardware.described(8, gib)
    choice = chosen(keys, hardware, PCIE)
    assert choice.plan.layout == Layout(1, 1, 8, 1, "none", 4, 1, 1) and "your own class" in choice.notes[0]
    assert chosen(f"{keys} parallel.tp=2", hardware, PCIE).plan.layout[:3] == (1, 2, 4)


def test_one_device_takes_the_largest_micro_batch_whatever_was_measured():
    falling = replace(PCIE, matmul=PCIE.matmul[::-1])
    keys = f"{LLAMA} data.seq_len=512"
    assert chosen(keys, Hardware.described(1, 80), falling).plan.micro_batch == 8
    smaller = chosen(f"{LLAMA} data.seq_len=2048", Hardware.described(1, 48), PCIE)
    assert smaller.plan.micro_batch < 8 and smaller.plan.recompute == "none"
    assert smaller.fits and "train.micro_batch" in smaller.chosen


def test_on_cpus_a_given_number_of_slices_makes_the_plan_independent_of_the_measurement():
    slow, fast = (
        chosen("parallel.slices=2 parallel.pp=2", CPUS, Rates.assumed("cpu", tflops).with_links(bus, bus))
        for tflops, bus in ((0.001, 100), (1, 0.001))
    )
    assert slow.plan == fast.plan and "bit for bit" in slow.notes[0]
    assert slow.best.time.compute > 3 * fast.best.time.compute


@pytest.mark.parametrize(
    ("overrides", "ranks", "gib", "first"),
    [
        ("parallel.tp=1 parallel.pp=1 parallel.zero=1", 8, 8, "parallel."),
        ("parallel.zero=3 parallel.offload=true parallel.tp=1 data.seq_len=65536", 8, 12, "parallel."),
        ("", 1, 24, "parallel.offload"),
        ("train.sparse_embedding=true", 1, 10, "lora.rank"),
        ("lora.rank=8 data.seq_len=262144", 1, 10, "data.seq_len"),
        (f"{OWN}Subclass", 8, 8, "parallel."),
        (f"{OWN}NoOptions", 8, 10, "parallel."),
    ],
)
def test_all_advice_for_a_job_that_does_not_fit_is_true(overrides, ranks, gib, first):
    keys, hardware = f"{LLAMA} train.global_batch=8 {overrides}", Hardware.described(ranks, gib)
    config, facts = job(keys)
    assert not chosen(keys, hardware).fits
    found = advise(config, facts.blueprint, hardware)
    assert next(key for advice in found for key in advice.overrides).startswith(first)
    for advice in found:
        assert chosen(f"{keys} {typed(advice.overrides)}", replace(hardware, ranks=advice.ranks)).fits
        if OWN in keys and advice.overrides:
            built(f"{keys} {typed(advice.overrides)}")


def test_keys_that_no_layout_suits_are_refused():
    with pytest.raises(StrettoError, match=r"parallel\.pp=3 does not divide"):
        chosen("parallel.pp=3")
    with pytest.raises(StrettoError, match=r"parallel\.tp=fast is not valid"):
        job("parallel.tp=fast")


def test_a_stored_plan_gives_the_same_schedule_on_the_same_hardware_only(tmp_path):
    keys = f"{LLAMA} train.global_batch=2 run_dir={tmp_path}"
    space, rates = space_of(keys, GPUS), replace(PCIE, attention=1.234e13)
    choice = choose_in(space, rates)
    store_plan(space.config, choice)
    kept = stored_plan(space.config, replace(GPUS, memory=79.9 * GIB))
    assert choice.plan.pipeline and choose_in(space, kept.rates, kept.overrides).plan == choice.plan
    for other in (Hardware.described(8, 40), Hardware.described(4, 80), Hardware.described(8, 80, 4)):
        assert stored_plan(space.config, other) == StoredPlan()
    assert stored_plan(job(f"{keys} parallel.pp=1")[0], GPUS) == StoredPlan()


def test_a_plan_file_of_the_first_release_keeps_its_layout(tmp_path):
    """It holds the limit of 8 rows where 5 ran, and says that stage 1 has no graphs."""
    layout = {"device": "cuda", "tp": 2, "replicas": 4, "micro_batch": 8, "zero": 1, "offload": False}
    layout |= {"wire": "exact", "precision": "bf16", "recompute": "none", "compiled": True}
    layout |= {"graphs": False, "slices": "auto"}
    (tmp_path / "plan.json").write_text(json.dumps({"slices": 4, "layout": layout}))

    def kept(overrides, hardware=GPUS):
        space = space_of(f"parallel.tp=2 train.global_batch=40 run_dir={tmp_path} {overrides}", hardware)
        overrides = stored_plan(space.config, hardware).overrides
        return overrides and choose_in(space, PCIE, overrides).plan.layout

    assert kept("") == Layout(1, 2, 4, 1, "none", 5, 4, 1)
    for overrides in ("train.micro_batch=2", "parallel.wire=int8", "parallel.pp=2", "parallel.zero=0"):
        assert kept(overrides) is None
    assert kept("", Hardware.described(4, 80)) is None
