"""The simulation follows the rules in torch's notes on CUDA semantics and in ProcessGroupNCCL."""

import pytest
import torch
import torch.distributed as dist

from tests.streams import Race, as_cuda, simulated_streams


def kinds(device):
    return {race.split(":")[0] for race in device.races}


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait"])
def test_memory_that_another_stream_reads_must_not_be_freed(remedy):
    with simulated_streams(check=False) as device, as_cuda(device):
        side, x = torch.cuda.Stream(), torch.ones(3)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        if remedy == "record_stream":
            x.record_stream(side)
        elif remedy == "wait":
            torch.cuda.current_stream().wait_stream(side)
        del x
        torch.zeros(3)
    assert kinds(device) == (set() if remedy else {"early reuse"})


@pytest.mark.parametrize(("part", "found"), [(slice(4, 8), set()), (slice(3, 8), {"race"})])
def test_streams_may_share_a_buffer_but_not_an_element(part, found):
    x = torch.zeros(8)
    with simulated_streams(check=False) as device:
        with torch.cpu.stream(torch.cpu.Stream()):
            x[:4].add_(1)
        x[part].sum()
    assert kinds(device) == found


def test_an_event_covers_only_what_came_before_it():
    x = torch.zeros(3)
    message = r"aten.sum.default in test_an_event.* on the main stream reads what aten.mul_.* a side stream"
    with pytest.raises(Race, match=message), simulated_streams(corrupt=True):
        with torch.cpu.stream(torch.cpu.Stream()):
            x.add_(1)
            done = torch.cpu.current_stream().record_event()
            x.mul_(2)
        done.wait()
        total = x.sum()
    assert total.isnan()


def collectives(group):
    """What is found in each way of using a group."""

    def blocking(x):
        dist.all_reduce(x, group=group)
        assert x.tolist() == [2, 2]

    def waited(x):
        dist.all_reduce(x, group=group, async_op=True).wait()
        x.sum()

    def read_too_soon(x):
        work = dist.all_reduce(x, group=group, async_op=True)
        x.sum()
        work.wait()

    def dropped_in_flight(x):
        work = dist.all_reduce(x + 1, group=group, async_op=True)
        x + 1
        work.wait()

    def blocking_on_a_side_stream(x):
        side, y = torch.cpu.Stream(), x + 1
        side.wait_stream(torch.cpu.current_stream())
        with torch.cpu.stream(side):
            dist.all_reduce(y, group=group)
        del y
        x + 1

    def swap(x, wait_for_send=True):
        inbox, peer = torch.zeros(2), 1 - group.rank()
        receiving = dist.irecv(inbox, group=group, group_src=peer)
        sending = dist.isend(x, group=group, group_dst=peer)
        receiving.wait()
        assert inbox.sum() == 2
        if not wait_for_send:
            x.mul_(1)
        sending.wait()
        x.zero_()

    def overwritten_while_sent(x):
        swap(x, wait_for_send=False)

    found = {}
    uses = blocking, waited, read_too_soon, dropped_in_flight, blocking_on_a_side_stream
    for use in (*uses, swap, overwritten_while_sent):
        with simulated_streams(check=False) as device:
            use(torch.ones(2))
        found[use.__name__] = kinds(device)
    return {name: faults for name, faults in found.items() if faults}


def test_transfers_run_where_nccl_runs_them(ranks):
    expected = {
        "read_too_soon": {"race"},
        "blocking_on_a_side_stream": {"early reuse"},
        "overwritten_while_sent": {"race"},
    }
    assert ranks.run(2, collectives) == [expected] * 2
