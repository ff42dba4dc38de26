"""Both ways to travel, on both wires. On a CPU the stream's collectives run over Gloo."""

import contextlib
from unittest import mock

import pytest
import torch

from stretto.comm import Group
from stretto.comm.links import Link
from stretto.nn import shards
from tests.nn.cases import batch, build, check_loss
from tests.nn.test_exactness import check_model
from tests.ranks import DEVICE, assert_near


def travelling(by):
    return (
        mock.patch("torch.distributed.get_backend", lambda group: "nccl")
        if by == "stream"
        else contextlib.nullcontext()
    )


@torch.no_grad()
def round_trip(group, by, wire, poison):
    terms = torch.randn(group.size(), 4 * group.size(), 50, generator=torch.Generator().manual_seed(0))
    terms[1, 0, 0] += poison
    link = Link(Group(group), wire)
    with travelling(by):
        whole, extra = link.start(
            terms[group.rank()].to(DEVICE), lambda x: (2 * x, "kept"), torch.float32, ""
        )()
    assert extra == "kept"
    return whole.cpu(), 2 * terms.sum(0)


@pytest.mark.parametrize("tp", [2, 4])
@pytest.mark.parametrize("by", ["sockets", "stream"])
@pytest.mark.parametrize(("wire", "tolerance"), [("exact", 1e-6), ("int8", 0.012)])
def test_every_rank_gets_the_same_bits(ranks, tp, by, wire, tolerance):
    results = ranks.run(tp, round_trip, by, wire, 0.0)
    assert_near(*results[0], tolerance)
    assert all(torch.equal(whole, results[0][0]) for whole, _ in results)


@pytest.mark.parametrize("by", ["sockets", "stream"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_int8_hides_nothing_that_is_not_finite(ranks, by, poison):
    assert not any(whole[0, 0].isfinite() for whole, _ in ranks.run(2, round_trip, by, "int8", poison))


@torch.no_grad()
def where_the_middle_runs(group):
    module, link = torch.get_device_module(DEVICE), Link(Group(group))
    backend = torch.distributed.get_backend(group)
    with travelling("stream"):
        x = torch.ones(2, 2, device=DEVICE)
        _, stream = link.start(x, lambda x: (x, module.current_stream()), torch.float32, "")()
    return "nccl" in backend, stream != module.current_stream()


def test_the_stream_path_has_a_side_stream_and_on_a_gpu_nccl(ranks):
    assert ranks.run(2, where_the_middle_runs) == [(DEVICE.type == "cuda", True)] * 2


def check_by_stream(group):
    with travelling("stream"):
        check_model(group, "gpt2", 2, 1, 7, [0, 2, 7])


def test_the_model_is_exact_over_the_stream_path(ranks):
    ranks.run(3, check_by_stream)


def int8_gradients(group):
    model, weights = build(group, "llama", slices=2, wire="int8", dtype=torch.float32)
    check_loss(model, weights, *batch(model.config, 2, 20), tolerance=0.1)
    return [shard.parameter.grad.tolist() for shard in shards(model) if shard.is_replicated]


def test_int8_gradients_are_close_and_replicas_agree(ranks):
    first, *others = ranks.run(3, int8_gradients)
    assert first and others == [first, first]


@torch.no_grad()
def fail_in_the_middle(group):
    with pytest.raises(ZeroDivisionError):
        Link(Group(group)).start(torch.ones(2, 2, device=DEVICE), lambda x: 1 / 0, torch.float32, "")()


def test_an_error_within_a_trip_reaches_the_caller(ranks):
    ranks.run(2, fail_in_the_middle)
