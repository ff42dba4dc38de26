"""Planted faults are caught and named, and the other paths still report."""

import math
from unittest import mock

import pytest
import torch

from stretto.checking import checks, hazards
from stretto.checking.checker import Checker
from stretto.checking.isolation import Failed, Failure
from stretto.checking.tolerance import FLOORS, compare, compare_functions, worst
from stretto.comm import links
from stretto.comm.mesh import Mesh
from stretto.nn import vocabulary
from stretto.ops import cross_entropy, int8
from stretto.ops.cpu import attention as cpu_attention
from stretto.ops.cpu import softmax as cpu_softmax
from stretto.ops.embedding import embedding
from stretto.overlap import steps
from stretto.overlap.gradients import WeightGradients
from stretto.planning.hardware import Hardware
from stretto.runtime.capture import Recorder
from stretto.training import graphs
from stretto.training.engines import base, flat, reducer
from tests.checking.tools import BY_NAME, CPU, altering, attention_gradient_off, checked, failures, job_of
from tests.ranks import DEVICE, WORLD
from tests.streams import simulated_streams
from tests.training.test_graphs import on_tape

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the faults are planted in the CPU's kernels")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


BF16 = "train.precision=bf16"
FUSED = ["attention: whole rows", "attention: packed", "attention: continuing slice", "attention: window"]
LADDER = [check.name for check in checks.LADDER if check.name != "pipeline: stages"]
A_GPU = Hardware.described(1, 80)  # a plan for it has graphs and fp8, wherever it then runs


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("index", range(3))
def test_an_attention_gradient_that_is_5_percent_off(precision, index):
    with attention_gradient_off(index):
        rows = checked(job_of(f"train.precision={precision}"), *FUSED, "norm", ladder=LADDER[:1])
    assert failures(rows) == dict.fromkeys(FUSED, "train.fused_attention=false")
    assert all(f"gradient of {'qkv'[index]}" in rows[name].detail for name in FUSED)
    assert rows["norm"].result == rows["engine: stage 0"].result == "ok"


def test_a_small_gradient_cannot_hide_beside_large_ones():
    inputs = {"large": torch.randn(64, 64).bfloat16(), "small": torch.randn(64).bfloat16()}

    def layer(large, small, slope=1.0):
        return large * 1000 + (small.detach() + slope * (small - small.detach())) / 1000

    found = compare_functions(lambda *x: layer(*x, 1.05), layer, inputs, torch.randn(64, 64).bfloat16())
    assert {each.what.split(",")[0] for each in found if each.ratio > 1} == {"gradient of small"}


def test_one_wrong_token_cannot_hide_among_thousands():
    exact = torch.randn(20000, 16)
    wrong = exact.bfloat16().index_fill(0, torch.tensor(77), 0)
    whole, row = compare("x", wrong, exact.bfloat16(), exact, FLOORS[torch.bfloat16])
    assert whole.ratio < 1 < row.ratio


@pytest.mark.parametrize("plain", [0.0, math.nan])
def test_a_broken_reference_excuses_nothing(plain):
    exact = torch.randn(8, 8)
    assert worst(*compare("x", exact * 0, exact * plain, exact, 1e-4)).ratio > 1


def test_one_weights_gradient_that_is_5_percent_off_in_a_whole_bf16_step():
    multiply = WeightGradients._multiply

    def too_large(queue, parts, grad, x):
        multiply(queue, parts, grad * 1.05 if parts[0].shape == (48, 48) else grad, x)

    with mock.patch.object(WeightGradients, "_multiply", too_large):
        (row,) = checked(job_of(BF16), ladder=["deferred weight gradients"]).values()
    assert row.failed and "attention.out.weight" in row.detail


def adamw_at_a_higher_rate(*tensors, lr, honest=torch._fused_adamw_, **options):
    honest(*tensors, lr=1.05 * lr, **options)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("softmax: gradient", altering(cpu_softmax, "_exp_", lambda x: x.mul_(1.05))),
        ("softmax: statistics", altering(cpu_softmax, "_exp_", lambda x: x.mul_(1.05))),
        ("fused head", altering(cross_entropy, "_scaled", lambda x: x * 1.05)),
        ("AdamW", mock.patch.object(torch, "_fused_adamw_", adamw_at_a_higher_rate)),
        ("int8: codec", altering(int8, "_rotate", lambda x: x * 1.05)),
        ("matmul: fp8", altering(torch, "_scaled_mm", lambda x: x * 1.05)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kernel_passes_until_it_is_spoilt(name, fault):
    job = job_of("train.precision=fp8", "parallel.wire=int8", "model.vocab_size=4100", hardware=A_GPU)
    assert checked(job, name)[name].result == "ok"
    with fault:
        assert checked(job, name)[name].failed


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("norm", altering(torch.linalg, "vector_norm", lambda x: x * 1.05 if x.shape[-1] == 1 else x)),
        ("fused head", altering(cross_entropy, "_scaled", lambda x: x * 1.05)),
    ],
    ids=["norm", "head"],
)
def test_the_override_of_a_fusion_gets_a_step_past_its_fault(name, fault):
    with fault:
        rows = checked(job_of(), name, ladder=LADDER[:2])
    assert failures(rows) == {name: f"train.fused_{name.split()[-1]}=false"}
    assert rows["deferred weight gradients"].result == "ok"


def test_a_kernel_that_fails_only_within_a_model_still_gets_its_override():
    with attention_gradient_off():
        rows = checked(job_of("model.layers=1"), ladder=LADDER[:2], ingredients=checks.INGREDIENTS)
    assert failures(rows) == {"fused attention in a step": "train.fused_attention=false"}
    assert rows["engine: stage 0"].result == rows["deferred weight gradients"].result == "ok"


def test_a_fault_that_does_not_come_again_is_still_a_failure():
    factors = iter([1.05, 1.05])  # in the warm-up, and in the step that is compared
    with altering(cross_entropy, "_scaled", lambda x: x * next(factors, 1)):
        rows = checked(job_of("model.layers=1"), ladder=LADDER[:1], ingredients=checks.INGREDIENTS[:1])
    assert list(failures(rows)) == ["engine: stage 0"]


def test_an_update_that_never_reaches_the_bf16_weights():
    update = base.Engine._update
    with mock.patch.object(
        base.Engine, "_update", lambda e, part, grad, _, *rest: update(e, part, grad, None, *rest)
    ):
        rows = checked(job_of(BF16), ladder=LADDER[:2])
    assert "updated" in rows["engine: stage 0"].detail
    assert rows["deferred weight gradients"].result == "skipped"


def test_output_that_is_never_written():
    """The kernel leaves out the gradients of keys that no query sees. In fresh memory they would be right."""

    def unseen_keys_unwritten(grads):
        dq, dk, dv = grads
        return dq, dk.where(dk.any(-1, keepdim=True), torch.empty_like(dk)), dv

    with altering(cpu_attention, "sum_gradients", unseen_keys_unwritten):
        row = checked(job_of(BF16), "attention: continuing slice")["attention: continuing slice"]
    assert row.failed and math.isnan(row.difference.error) and "gradient of k" in row.detail


def test_dropout_that_draws_another_mask_in_backward():
    honest = cpu_attention.attention_tiles.backward

    def other_mask(*arguments):
        return honest(*arguments[:6], arguments[6] + 1, *arguments[7:])

    with mock.patch.object(cpu_attention.attention_tiles, "backward", other_mask):
        rows = checked(job_of(BF16), "attention: packed", "attention: dropout")
    assert list(failures(rows)) == ["attention: dropout"]


@pytest.mark.parametrize("stale", [None, "ids", "offsets", "last target"])
def test_a_stale_graph_input(stale):
    sums, copy = [], graphs.copy_each_

    def copy_most(static, new):
        left_out = {
            "ids": static[0],
            "offsets": next(x for x in static if x.dtype == torch.int32),
            "last target": static[-1],
        }.get(stale)
        copy(
            *map(
                list,
                zip(*((a, b) for a, b in zip(static, new, strict=True) if a is not left_out), strict=True),
            )
        )

    with (
        altering(flat.FlatEngine, "_allocate", lambda bucket: sums.append(bucket.grads) or bucket),
        mock.patch.object(vocabulary, "embedding", embedding.__wrapped__),  # the CPU's has no static shapes
        on_tape(sums),
        mock.patch.object(graphs, "copy_each_", copy_most),
    ):
        rows = checked(job_of("train.compile=false", hardware=A_GPU), ladder=[LADDER[0], "CUDA graphs"])
    assert rows["engine: stage 0"].result == "ok"
    assert (rows["CUDA graphs"].result, rows["CUDA graphs"].override) == (
        ("FAILED", "train.graphs=false") if stale else ("ok", "")
    )


def test_a_graph_of_whole_rows_is_compared_too():
    def launch(shelf, work, inputs, role):
        shelf.graphs[role] = None
        is_whole = bool(inputs[0].slices[0].bounds[2])
        shelf.seen[is_whole] += 1
        return work(inputs) * (1.05 if is_whole and shelf.seen[is_whole] > graphs.WARM_UP else 1)

    with mock.patch.object(graphs._Shelf, "launch", launch):
        (row,) = checked(job_of("train.compile=false", hardware=A_GPU), ladder=["CUDA graphs"]).values()
    assert row.failed and "loss of whole rows" in row.detail


def test_a_fault_in_compiled_code_is_not_blamed_on_the_graphs_above_it():
    def miscompiled(backend):
        return lambda *arguments: ((result := steps._run(*arguments))[0] * 1.05, *result[1:])

    with (
        mock.patch.object(steps, "_compiled", miscompiled),
        mock.patch.object(Recorder, "has_room", lambda _: False),
    ):
        rows = checked(job_of(hardware=A_GPU), ladder=[LADDER[0], "compilation", "CUDA graphs"])
    assert failures(rows) == {"compilation": "train.compile=false"}
    assert "no room" in rows["CUDA graphs"].notes[0]


def _without_waiting_for_the_exchange(link, exchange, honest=links.Link._by_messages):
    """A CPU's side stream is a thread. This hands out its result without waiting for that."""
    if not link.background:
        return honest(link, exchange)
    _unfinished.append(links.gloo.in_background(exchange.group, exchange.send, exchange.finish))
    return lambda: (exchange.gathered.view(-1, exchange.own.shape[1]), None)


def _without_waiting_for_the_sums(self):
    while self.waiting:
        self._start_next()
    _unfinished.extend(self.started)


_unfinished = []
FAULTS = {
    "none": lambda: mock.patch.object(hazards, "LATE_EXCHANGE", 0.001),
    "thread": lambda: mock.patch.object(links.Link, "_by_messages", _without_waiting_for_the_exchange),
    "sums": lambda: mock.patch.object(reducer.Reducer, "finish", _without_waiting_for_the_sums),
}


def on_ranks(group, job, fault, names, ladder):
    """Any other `fault` names a function whose waits the simulated streams leave out."""
    planting = (
        FAULTS[fault]() if fault in FAULTS else simulated_streams(without=fault, corrupt=True, check=False)
    )
    with Mesh(job.plan.tp, CPU) as mesh:
        with planting:
            rows = checked(job, *names, ladder=ladder, mesh=mesh)
        while _unfinished:
            _unfinished.pop()()
    return rows


def on_four_ranks(ranks, overrides, fault, names=(), ladder=()):
    job = job_of("parallel.tp=2", "model.layers=1", "train.global_batch=8", *overrides, ranks=WORLD)
    first, *others = ranks.run(WORLD, on_ranks, job, fault, names, ladder)
    assert all(failures(rows) == failures(first) for rows in others)
    return first


def test_honest_ranks_pass_every_transfer_and_every_rung(ranks):
    overrides = [BF16, "parallel.wire=int8", "model.kv_heads=1"]
    rows = on_four_ranks(ranks, overrides, "none", [check.name for check in checks.TRANSFERS], LADDER)
    off = {name for name, row in rows.items() if row.result != "ok"}
    staged = {"pipeline: messages", "pipeline: half exchanges", "pipeline: slices", "slice recomputation"}
    assert off == {"engine: DeepSpeed", "compilation", "CUDA graphs", *staged}
    assert [note.split(",")[0] for note in rows["bus rates"].notes[1:]] == ["bus of TP 2", "bus of DP 2"]


def test_ranks_pass_without_the_fused_norm_and_head(ranks):
    overrides = ["train.fused_norm=false", "train.fused_head=false", "model.tied=true", "model.norm=layer"]
    assert not failures(on_four_ranks(ranks, overrides, "none", ladder=["engine: stage 1"]))


def test_the_delays_bring_out_a_missing_wait_for_the_side_stream(ranks):
    rows = on_four_ranks(
        ranks, [], "thread", ["collectives", "side stream"], [LADDER[0], "overlapped exchanges"]
    )
    assert failures(rows) == {"side stream": "parallel.slices=1"}
    assert (rows["engine: stage 0"].result, rows["overlapped exchanges"].result) == ("ok", "off")


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("Link._on_stream.wait", "overlapped exchanges"),
        ("sums", "engine: stage 1"),
        ("Gatherer.wait_for", "engine: stage 1"),
    ],
)
def test_a_missing_wait_in_a_whole_step(ranks, fault, name):
    assert on_four_ranks(ranks, [], fault, ladder=[name])[name].failed


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["parallel.zero=3"],
        ["parallel.offload=true"],
        ["train.precision=fp8", "parallel.wire=int8"],
        ["train.recompute=full", "train.sparse_embedding=true"],
        ["parallel.pp=2", "train.recompute=slice"],
    ],
    ids=str,
)
def test_the_advice_for_any_one_path_is_a_valid_job_without_it(options):
    hardware = Hardware.described(4, 80)
    job = job_of("parallel.tp=2", "train.global_batch=8", *options, hardware=hardware)
    for check in BY_NAME.values():
        workers = mock.Mock(
            control=None, timeout=600, **{"ask.side_effect": Failed(Failure("crashed", ""), "")}
        )
        checker = Checker(job, workers)
        if check in checks.LADDER:
            checker.climb(checks.LADDER[checks.LADDER.index(check) :])
        else:
            checker.run([check])
        if (row := checker.rows[0]).override:
            assert check.switch(job.having([row.override]).plan).off_because, row
        elif row.failed:
            assert row.name in ("matmul", "collectives", "bus rates", "engine: stage 0")
