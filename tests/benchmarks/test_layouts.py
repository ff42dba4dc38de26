import gc
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.layouts import cases, contenders, pace
from benchmarks.layouts.cases import CASES, Case, Memory, parse_case
from benchmarks.layouts.charges import causal_pairs, charging
from benchmarks.layouts.contenders.llama import Llama, causal_attention
from benchmarks.layouts.contenders.ours import planning_for
from benchmarks.layouts.contenders.splits import Action, Cost, Simulation
from benchmarks.layouts.problem import Problem
from benchmarks.layouts.report import report
from benchmarks.layouts.results import Course, Measurement, Result, faults, read_results
from benchmarks.live_bytes import LiveBytes
from stretto.nn import LanguageModel
from stretto.ops.attention import attention
from stretto.ops.cpu import matmul as cpu
from stretto.ops.linear import linear
from stretto.ops.matmul import add_weight_gradient_, matmul
from stretto.planning.hardware import Hardware
from stretto.planning.plan import make_plan
from stretto.planning.rates import Rates
from tests.planning.test_plan import job


def charged(work):
    costs = []
    with charging(lambda flops, kernel: costs.append(flops) or kernel()):
        work()
    return sum(costs)


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(
    ("work", "matmuls"),
    [
        (lambda x, w, y: x @ w.T, 1),
        (lambda x, w, y: x.view(2, -1, 96) @ w.T.expand(2, -1, -1), 1),
        (lambda x, w, y: F.linear(x, w, y[0]), 1),
        (lambda x, w, y: matmul(x, w), 1),
        (lambda x, w, y: matmul(x, w, out=y), 1),
        (lambda x, w, y: matmul(x, w, y[0].clone(), out=y), 1),
        (lambda x, w, y: add_weight_gradient_(w, y, x), 1),
        (lambda x, w, y: add_weight_gradient_(w, y.bfloat16(), x.bfloat16()), 1),
        (lambda x, w, y: linear(x.requires_grad_(), w).backward(y), 2),
        (lambda x, w, y: linear(x.requires_grad_(), w.requires_grad_()).backward(y), 3),
    ],
)
def test_a_matmul_costs_the_same_by_every_route(monkeypatch, onednn, work, matmuls):
    monkeypatch.setattr(cpu, "MKL_IS_SLOW", onednn and torch.backends.mkldnn.is_available())
    x, w, y = torch.randn(512, 96), torch.randn(100, 96), torch.randn(512, 100)
    assert charged(lambda: work(x, w, y)) == matmuls * 2 * 512 * 96 * 100


@pytest.mark.parametrize(
    ("queries", "keys", "window"), [(9, 9, 0), (4, 9, 0), (4, 9, 3), (7, 9, 5), (4, 9, 20)]
)
def test_attention_costs_its_causal_pairs_by_either_kernel(queries, keys, window):
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    mask = (distance >= 0) & (distance < (window or keys))
    assert causal_pairs(queries, keys, window) == mask.sum()
    q, k, v = (torch.randn(n, 4, 8, requires_grad=True) for n in (queries, keys, keys))
    offsets, bounds = (
        torch.tensor([[0, queries], [0, keys]], dtype=torch.int32),
        torch.tensor([queries, keys, 1]),
    )
    masking = {"is_causal": True} if queries == keys else {"attn_mask": mask}
    forward = 2 * 2 * int(mask.sum()) * 4 * 8
    for attend in (
        lambda: attention(q, k, v, offsets, bounds, window),
        lambda: F.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in (q, k, v)), **masking),
    ):
        assert charged(attend) == pytest.approx(forward)
        assert charged(lambda attend=attend: attend().sum().backward()) == pytest.approx(3.5 * forward)


def test_attention_runs_while_bytes_are_counted_and_after_the_charges_end():
    x = torch.randn(1, 9, 4, 8)
    with LiveBytes().watching():
        assert charged(lambda: causal_attention(x, x, x)) == 4 * 45 * 4 * 8
        expected = F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True)
        torch.testing.assert_close(causal_attention(x, x, x), expected.transpose(1, 2))


@pytest.mark.parametrize("tied", [False, True])
def test_stretto_in_slices_and_the_peers_model_agree_and_are_charged_the_limit(monkeypatch, tied):
    monkeypatch.setitem(cases.MODELS, "short", replace(cases.MODELS["llama-8b"], layers=2, tied=tied))
    case = Case("short", rows=1, length=1024)
    problem = Problem(case)
    ours, theirs = LanguageModel(problem.config, slices=4), Llama(problem, recompute=False)
    ours.load_state_dict(problem.weights)
    assert charged(lambda: ours(problem.ids, problem.ids).backward()) == case.flops
    # The peers make logits for the last token too, which has no target.
    last_logits = 6 * problem.config.hidden_size * problem.config.vocab_size
    assert charged(lambda: theirs(problem.ids, problem.targets).backward()) == case.flops + last_logits
    torch.testing.assert_close(theirs.embedding.weight.grad, ours.embedding.weight.grad, rtol=1e-3, atol=1e-5)


def test_the_scale_model_keeps_the_real_ratio_of_wire_to_compute():
    case = parse_case("8x8k:gflops=2")
    assert case.rate(case.link) == pytest.approx(12.8e6)
    flops = 8 * 8192 * (6 * 7.505e9 + 7 * 32 * 4096 * 8192)  # Llama-3-8B without its embedding
    assert case.seconds(case.flops) / case.slowdown == pytest.approx(flops / 8 / 150e12, rel=2e-3)
    bf16_bytes = 32 * 4 * 2 * 7 / 8 * (8 * 8192 * 4096 * 2)
    assert case.tp_bytes / case.rate(15) / case.slowdown == pytest.approx(bf16_bytes / 15e9)


class Clock:
    """Stands in for the `time` module. Every sleep lasts a millisecond too long."""

    def __init__(self):
        self.now = self.busy = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 1e-3


@pytest.mark.parametrize(
    ("busy", "blocked", "hides_host", "seconds"),
    [
        (0, 0, True, 0.01),
        (0.004, 0, True, 0.01),
        (0.015, 0, True, 0.015),  # the host cannot keep up
        (0.004, 0, False, 0.0148),
        (0, 0.05, True, 0.061),  # a device that has idled keeps no credit
        (0.001, 0.05, True, 0.061),
    ],
)
def test_host_time_and_oversleep_are_credited_but_waits_are_not(
    monkeypatch, busy, blocked, hides_host, seconds
):
    monkeypatch.setattr(pace, "time", clock := Clock())
    monkeypatch.setattr(pace.Pace, "_busy_seconds", lambda _: clock.busy)
    device = pace.Pace()
    device.rate, device.hides_host = 1e9, hides_host
    for _ in range(200):
        clock.now, clock.busy = clock.now + busy + blocked, clock.busy + busy
        device.hold(1e7, lambda: None)
    assert clock.now / 200 == pytest.approx(seconds, rel=2e-3)
    assert (device.flops, device.host) == pytest.approx((2e9, 200 * busy))


def test_the_search_gives_the_stage_with_the_head_fewer_layers():
    orders = [[Action(kind, stage, row) for kind in "FB" for row in range(4)] for stage in range(2)]
    simulation = Simulation(orders, [Cost(0, 0, 0), *[Cost(1, 1, 1)] * 8, Cost(4, 4, 4)], transfer=1)
    assert simulation.best_cuts() == [0, 7, 10]
    assert simulation.length([0, 7, 10]) == (4 + 1) * 18 + 2


def test_a_wrong_gradient_or_a_free_kernel_is_a_fault_and_a_rerun_replaces_it(tmp_path):
    case, path = CASES["8x8k"], tmp_path / "results.jsonl"

    def add(contender, seconds, norm=2.0, share=1.0):
        measured = Measurement(
            [seconds], share * case.flops, 0.1, 1.0, 1e6, [Memory(2**27, 2**24, 2**24)], 1.0
        )
        Result("8x8k", case, contender, 12.8e6, 2, True, 20.0, Course([9.0], [norm]), measured).append_to(
            path
        )
        return faults(read_results(path))

    assert add("fsdp", 9.0) == []
    assert "gradient norms [2.001]" in add("stretto", 7.5, norm=2.001)[0]
    assert "charged 99.00%" in add("stretto", 7.5, share=0.99)[0]
    assert add("stretto", 7.5) == []
    assert "stretto takes 7.50 s and fsdp takes 9.00 s: 1.20x" in report(read_results(path))


def test_a_plan_for_a_card_is_shown_beside_the_peers_that_fit_it(tmp_path):
    path = tmp_path / "results.jsonl"

    def add(name, contender, seconds, *memory):
        case = parse_case(name)
        measured = Measurement([seconds], case.flops, 0.1, 1.0, 1e6, list(memory), 1.0)
        Result(name, case, contender, 12.8e6, 2, True, 20.0, Course([9.0], [2.0]), measured).append_to(path)
        return report(read_results(path))

    # A MiB here is a GiB there: 18 of state, and half of the rest.
    small, large = (Memory(peak * 2**20, 16 * 2**20, 18 * 2**20) for peak in (28, 29))
    add("8x8k:gib=24", "stretto", 8.0, small)
    add("8x8k", "stretto", 7.0, large)
    add("8x8k", "fsdp", 7.7, small, large)
    tables = add("8x8k", "fsdp:recompute", 10.0, small)
    assert tables.count("**8x8k") == tables.count("**8x8k**") == 1
    assert "stretto, planned for 24 GiB takes 8.00 s and fsdp:recompute takes 10.00 s: 1.25x" in tables
    assert "stretto takes 7.00 s and fsdp takes 7.70 s: 1.10x" in tables
    assert "Within" not in add("8x8k", "ddp", 6.9)


def test_planning_for_a_card_sees_what_would_be_reported_for_it():
    config, facts = job("model=llama-1b model.layers=1 data.seq_len=64 train.recompute=slice")
    rates, held = Rates.assumed("cpu"), facts.parameters.trained
    with planning_for(24):
        card = Hardware.of(torch.device("cpu"), 1)
    roomy = replace(card, memory=2**40)
    (here,) = make_plan(config, facts, roomy, rates=rates).pipeline.memory
    with planning_for(24):
        (seen,) = make_plan(config, facts, roomy, rates=rates).pipeline.memory
    real = Case().real_bytes(Memory(sum(here.values()) - here["checkpoint"], 16 * held, 18 * held))
    assert sum(seen.values()) / card.memory == pytest.approx(real / (24 * 2**30))


def test_live_bytes_follows_older_tensors_and_resized_storages():
    before, live = LiveBytes(), LiveBytes()
    before.count_existing()
    weight, dropped = torch.zeros(1000, requires_grad=True), torch.zeros(500)
    weight.sum().backward()
    _on_the_host = torch.frombuffer(bytearray(400), dtype=torch.uint8)
    gc.freeze()
    live.count_existing()
    assert live.now - before.now == 4 * 2500
    with live.watching():
        del dropped
        gathered = torch.zeros(10)
        gathered.untyped_storage().resize_(4 * 3000)
        gathered.untyped_storage().resize_(0)
    assert (live.now - before.now, live.peak - before.now) == (4 * 2000, 4 * 5000)


def test_names_are_checked_before_any_rank_starts():
    assert parse_case("8x8k:rows=64:link=2.5") == Case(rows=64, link=2.5)
    for name in CASES:
        assert contenders.chosen(name, ["all-peers", "ours"])
    assert contenders.chosen("8x8k:gib=24", ["peers"]) == contenders.BEST_PEERS["8x8k"]
    with pytest.raises(ValueError, match="size of a card"):
        parse_case("real-8x512:gib=24")
    with pytest.raises(ValueError, match="has no row"):
        parse_case("8x8k:row=64")
    with pytest.raises(ValueError, match="not a contender"):
        contenders.chosen("8x8k", ["fsdp:kept"])
