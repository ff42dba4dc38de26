import json
import os
import resource
from dataclasses import asdict, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.live_bytes import LiveBytes
from stretto.cli.compose import Composer
from stretto.comm.mesh import World
from stretto.config import TrainConfig
from stretto.planning import measuring
from stretto.planning.hardware import GIB, Hardware
from stretto.planning.measuring import device, links, measure_device, measure_rates
from stretto.planning.rates import LinkSpeed, Rates
from stretto.runtime import host_limits
from stretto.training.inputs import Inputs
from tests.ranks import DEVICE
from tests.streams import simulated_streams

SMALL = "data.seq_len=32 train.micro_batch=2"


def config_and_shape(overrides=SMALL):
    config = Composer(TrainConfig).load(overrides.split())
    return config, Inputs(config, None).blueprint().architecture


def _measure(group, per_node):
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(per_node)), World(DEVICE) as mesh:
        hardware = Hardware.survey(mesh)
        return hardware, measure_rates(*config_and_shape(), hardware, mesh)


@pytest.mark.parametrize("per_node", [4, 2, 1])
def test_all_ranks_get_the_same_rates(ranks, per_node):
    (hardware, rates), *others = ranks.run(4, _measure, per_node)
    assert others == [(hardware, rates)] * 3
    assert (hardware.per_node, hardware.nodes) == (per_node, 4 // per_node)
    assert (rates.bus == rates.network) == (per_node != 2)
    assumed = Rates.assumed(DEVICE.type)
    for name in ("attention", "stream", "update", "host", "bus"):
        assert getattr(rates, name) != getattr(assumed, name)
    assert min(rates.bus.rate, rates.bus.latency, rates.network.rate, *rates.matmul) > 0
    assert rates.shards == (1, 2, 4) and rates.matmul_on(64, tp=4) <= rates.matmul_on(64)
    assert Rates.from_json(json.loads(json.dumps(asdict(rates)))) == rates


def _measure_links_on_streams(group):
    with World("cpu") as mesh, simulated_streams():
        return links.measure_links(*config_and_shape(), Hardware("cpu", 4, GIB, node_size=2), mesh)


def test_the_links_are_timed_without_a_race_on_a_gpus_paths(ranks):
    first, *others = ranks.run(4, _measure_links_on_streams)
    assert others == [first] * 3 and first.bus != first.network


def _survey(group, hosts, launched):
    rank = dist.get_rank()
    with (
        mock.patch("socket.gethostname", lambda: hosts[rank]),
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=launched[rank])
        if launched
        else mock.patch.dict(os.environ),
        World(DEVICE) as mesh,
    ):
        return Hardware.survey(mesh).per_node


@pytest.mark.parametrize(
    ("hosts", "launched", "per_node"),
    [("aaaa", "", 4), ("aabb", "", 2), ("abab", "", 1), ("abcd", "4444", 4), ("aaab", "3331", 1)],
)
def test_nodes_are_found_by_the_launcher_or_by_name(ranks, hosts, launched, per_node):
    assert ranks.run(4, _survey, hosts, launched) == [per_node] * 4


@pytest.mark.parametrize("nodes", range(2, 8))
def test_every_rank_has_partners_and_all_are_on_other_nodes(nodes):
    groups = links.across(torch.arange(2 * nodes).view(nodes, 2).tolist())
    assert sorted(rank for group in groups for rank in group) == list(range(2 * nodes))
    assert all(2 <= len({rank // 2 for rank in group}) == len(group) <= 3 for group in groups)


@pytest.mark.parametrize("rate", [1e5, 1e7, 1e9])
def test_a_links_rate_and_latency_are_told_apart_whatever_one_timing_says(rate):
    sizes = []

    def timing(size, repeats=1):
        sizes.append(size)
        sent, stall = 1.5 * size, 5.0 * (len(sizes) == 4)
        return links._Timing(sent, 6 * 1e-4 + sent / rate + stall, sent * 1e-10)

    timer = links._Timer(None, None, size=4)
    with mock.patch.object(timer, "_time", timing):
        assert asdict(timer.link(most=2**25)) == pytest.approx(asdict(LinkSpeed(rate, 1e-4, 1e-10)))
    assert max(sizes) <= 2**25 and 1.5 * max(sizes) / rate < 0.5


@pytest.mark.parametrize(("length", "window"), [(64, None), (16, 9)])
def test_packed_documents_cost_what_a_window_does(tmp_path, length, window):
    (tmp_path / "ids.jsonl").write_text(200 * (json.dumps({"input_ids": [7] * length}) + "\n"))
    keys = [f"data.train={tmp_path}/ids.jsonl", f"data.cache_dir={tmp_path}/cache", "data.seq_len=64"]
    rates = Rates.assumed("cpu").for_rows(Inputs(Composer(TrainConfig).load(keys), None).rows())
    assert (rates.window, rates.targets) == (window, 1 - 1 / length)


def test_noise_does_not_make_a_larger_matmul_slower():
    assert device.rising([1, 4, 2, 5, 9, 8, 4]) == [1, 3, 3, 5, 7, 7, 7]


def test_the_slowest_gpu_counts_and_a_disturbed_cpu_does_not():
    for kind, expected in {"cuda": 1.0, "cpu": 9.0}.items():
        found = [replace(Rates.assumed(kind), attention=rate) for rate in (9.0, 1.0, 10.0)]
        assert measuring._of_all(found, Hardware(kind, 3, GIB)).attention == expected


def test_a_gpu_that_could_not_be_timed_does_not_stop_the_others():
    failed = Rates.assumed("cuda")
    timed = replace(failed, tokens=(256,), matmul=(1e12,), shards=(1, 2), narrowed=(1.0, 0.9))
    assert measuring._of_all([timed, failed], Hardware("cuda", 2, GIB)) == timed


def test_a_huge_model_is_timed_within_a_small_memory_and_draws_no_random_numbers():
    config, shape = config_and_shape("model=llama-70b model.layers=1 data.seq_len=8192")
    before = torch.get_rng_state()
    with LiveBytes().watching() as live, mock.patch.object(device, "ROUNDS", (1, 1)):
        rates = measure_device(config, shape, Hardware("cpu", 8, 2**25), torch.device("cpu"))
    assert live.peak < 2**25 / 2 and len(rates.matmul) == len(rates.tokens) > 1
    assert torch.equal(torch.get_rng_state(), before)


def test_a_kernel_that_is_turned_off_is_not_timed():
    config, shape = config_and_shape(f"{SMALL} train.fused_attention=false")
    with mock.patch("stretto.ops.cpu.attention._flash", side_effect=RuntimeError("broken")):
        assert measure_device(config, shape, Hardware("cpu", 1, GIB), torch.device("cpu")).attention > 0


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 6 * GIB, "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": 6 * GIB}),
        ("5:cpu:/a\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 6 * GIB, "a/memory.max": 1}),
    ],
)
def test_a_cpu_rank_gets_its_share_of_a_containers_memory(monkeypatch, tmp_path, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_limits, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(host_limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sysconf", lambda name: 2**20)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert Hardware.of(torch.device("cpu"), 3).memory == 1.5 * GIB


def test_a_process_cap_counts_what_is_mapped_already(monkeypatch):
    def room_under(cap):
        caps = {resource.RLIMIT_DATA: cap}
        monkeypatch.setattr(resource, "getrlimit", lambda kind: (caps.get(kind, resource.RLIM_INFINITY),) * 2)
        return host_limits.room_for_tensors()

    monkeypatch.setattr(host_limits, "node_memory", lambda: 2**50)
    room = room_under(2**40)
    _mapped = torch.empty(GIB, dtype=torch.uint8)
    assert 2**39 < room < 2**40 and room - room_under(2**40) == pytest.approx(GIB, rel=0.1)
