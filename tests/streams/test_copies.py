"""Copies between host and GPU do not wait, so each reader has to."""

import contextlib
from unittest import mock

import pytest
import torch

from stretto.overlap.slices import upload
from stretto.runtime import meter
from stretto.training.checkpoint.snapshot import Snapshot
from tests.ranks import DEVICE
from tests.streams import Race, as_cuda, simulated_streams
from tests.training.engine_tools import make_engine, train

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the simulation stands in for a GPU")

CUDA = torch.device("cuda", 0)


def races_if(condition, message):
    return pytest.raises(Race, match=message) if condition else contextlib.nullcontext()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_batch_may_be_overwritten_once_it_is_uploaded_unless_its_memory_is_pinned(pinned):
    with races_if(pinned, "on the host writes what aten.copy_.default in upload"):  # noqa: SIM117
        with simulated_streams() as device, as_cuda(device):
            ids = torch.ones(4, pin_memory=pinned)
            uploaded = upload(ids, CUDA)
            ids.zero_()
            assert uploaded.sum() == 4


@pytest.mark.parametrize("without", [None, "Snapshot.take"])
def test_a_snapshot_is_whole_before_it_is_written_and_the_next_step_leaves_it_alone(without):
    engine = make_engine(None, 1, 0)
    with (
        races_if(without, "on the host reads what .* in Snapshot.take"),
        simulated_streams(without) as device,
    ):
        with as_cuda(device), mock.patch.object(engine.mesh, "device", CUDA):
            with mock.patch("stretto.training.checkpoint.snapshot.pin"):
                snapshot = Snapshot(engine)
            for block in map(device.block_of, snapshot.host):  # as registering their memory would leave them
                block.pinned, block.uses = True, {}
            boxes = snapshot.take()
        before = [box.values.clone() for box in boxes]
        train(engine, [0])
        assert all(torch.equal(box.values, values) for box, values in zip(boxes, before, strict=True))


@pytest.mark.parametrize("without", [None, "Moment.seconds_since"])
def test_a_steps_numbers_are_read_only_after_they_have_arrived(without):
    moment = meter.Moment
    with (
        races_if(without, "tolist in Reading.take on the host reads"),
        simulated_streams(without) as device,
        as_cuda(device),
        mock.patch.object(meter, "Moment", lambda _: moment(CUDA)),
    ):
        assert meter.Reading(moment(CUDA), torch.tensor(2.0), torch.tensor(3.0)).take()[1:] == [2, 3]
