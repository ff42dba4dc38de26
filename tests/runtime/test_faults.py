import errno
import os
import signal
from unittest import mock

import pytest
import torch

from stretto.errors import StrettoError
from stretto.runtime.faults import explain, stop_requests
from stretto.runtime.launch import choose_device


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), "Lower train.micro_batch, set train.recompute"),
        (OSError(errno.ENOSPC, "No space left on device"), "Free some space"),
        (torch.distributed.DistBackendError("NCCL error"), "Lost contact with another rank"),
        (KeyError("a bug"), "KeyError: 'a bug'"),
    ],
)
def test_errors_are_explained(error, message):
    assert message in explain(error)[0]


def test_the_second_ctrl_c_interrupts_and_handlers_are_put_back():
    before = signal.getsignal(signal.SIGTERM)
    with stop_requests() as requested:
        signal.raise_signal(signal.SIGINT)
        assert requested.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGTERM) is before


def choose(name, cards, rank, ranks):
    with (
        mock.patch.multiple(
            "stretto.runtime.launch", count_gpus=lambda: cards, start_gpu=lambda i: torch.device("cuda", i)
        ),
        mock.patch.dict(os.environ, LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks)),
    ):
        return str(choose_device(name))


def test_each_rank_needs_a_gpu_of_its_own():
    assert [choose("auto", 2, 1, 2), choose("cpu", 1, 1, 2), choose("auto", 0, 1, 2)] == [
        "cuda:1",
        "cpu",
        "cpu",
    ]
    for rank in (0, 1):
        with pytest.raises(StrettoError, match="runs 2 ranks but has 1 GPU"):
            choose("auto", 1, rank, 2)
    with pytest.raises(StrettoError, match="sees no GPU"):
        choose("cuda", 0, 0, 1)


def test_a_connection_closed_by_another_threads_timeout_is_lost_contact():
    assert "Lost contact" in explain(RuntimeError("Application timeout caused pair closure"))[0]
