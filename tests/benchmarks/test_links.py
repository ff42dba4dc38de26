import os
import shutil
import subprocess

import pytest
import torch
import torch.distributed as dist

from benchmarks.links import namespaces
from benchmarks.links.modelled import ModelledLink
from benchmarks.overlap.race import Race, Speed
from benchmarks.overlap.workload import Workload
from tests.ranks import DEVICE

C10D = torch.ops._c10d_functional


@pytest.fixture
def link():
    yield ModelledLink(4, DEVICE)
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
@pytest.mark.parametrize(
    ("collective", "trips"),
    [
        (lambda x, group: dist.all_reduce(x, group=group), 2),
        (lambda x, group: dist.reduce_scatter_tensor(x[:2].clone(), x, group=group), 1),
        (lambda x, group: dist.all_gather_into_tensor(x, x[:2], group=group), 1),
        (lambda x, group: dist.all_to_all_single(x.clone(), x, group=group), 1),
        (lambda x, group: C10D.wait_tensor(C10D.all_reduce(x, "sum", group.group_name)), 2),
        (lambda x, group: C10D.wait_tensor(C10D.reduce_scatter_tensor(x, "sum", 4, group.group_name)), 1),
        (lambda x, group: C10D.wait_tensor(C10D.all_gather_into_tensor(x[:2], 4, group.group_name)), 1),
    ],
)
def test_modelled_collectives_send_a_rings_bytes_and_are_waited_for(link, monkeypatch, collective, trips):
    waits = []
    monkeypatch.setattr("benchmarks.links.modelled.Transfer.wait", lambda *_: waits.append(1) or True)
    collective(torch.ones(8, 5, device=DEVICE), link.group(4))
    assert link.sent() == trips * 6 * 5 * 4
    assert len(waits) == 1


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU a stream keeps the order")
def test_modelled_transfers_queue_behind_each_other_across_groups(link):
    link.set_rate(1.0)
    x = torch.ones(100)
    dist.all_reduce(x, group=link.group(4), async_op=True)
    first = link.wire.free_at
    dist.all_reduce(x, group=link.group(2), async_op=True)
    assert link.wire.free_at - first == pytest.approx(400)


@pytest.mark.parametrize("block", ["sequential", "j", "llama"])
def test_stretto_sends_the_textbook_bytes_and_int8_about_half(link, block):
    workload = Workload(block, batch=2, dtype="bf16", tp=4, tokens=512, layers=2, hidden=32, heads=4)
    race = Race(link, workload, ["stretto:2", "stretto:2:int8"], check=True)
    (result,) = race.run([Speed(rate=1e9)], repeats=1)
    exact, int8 = (timing.sent / workload.ring_bytes for timing in result.timings.values())
    assert 1 <= exact < 1.02  # the rest is replicated parameters' gradients
    assert 0.5 < int8 < 0.7
    assert result.wire == workload.ring_bytes / 1e9


def _can_shape():
    tools = all(map(shutil.which, ["ip", "tc", "sysctl", "taskset", "unshare"]))
    return tools and os.geteuid() == 0 and subprocess.call(["unshare", "--net", "--mount", "true"]) == 0


@pytest.mark.skipif(not _can_shape(), reason="needs root and iproute2")
def test_a_failing_rank_ends_the_other_and_the_namespaces_go():
    script = "import os, signal; os._exit(3) if os.environ['RANK'] == '1' else signal.pause()"
    with pytest.raises(SystemExit, match="status 3"), namespaces.joined_namespaces() as names:
        assert all(name in subprocess.check_output(["ip", "netns"], text=True) for name in names)
        namespaces.run_ranks(names, ["-c", script])
    assert not any(name in subprocess.check_output(["ip", "netns"], text=True) for name in names)


def test_shaping_without_root_says_so(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(SystemExit, match="sudo"), namespaces.joined_namespaces():
        pass
