"""How often real batches find a graph, and how much padding that costs."""

import json
import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from stretto.data import Batch
from stretto.nn import GPTConfig
from stretto.runtime.capture import Recorder
from stretto.training.engines import build_engine
from stretto.training.graphs import MOST, Graphs
from stretto.training.profiling import traced
from tests.nn.cases import batch
from tests.training.engine_tools import OPTIM, awkward, make_model, mesh_of
from tests.training.test_graphs import CONFIG, grads_of, on_tape

STEPS = 200


def chats(random, rows, length, typical):
    """Packed conversations of log-normal lengths, each a masked question and then its answer."""
    sizes = random.lognormal(math.log(typical), 0.8, rows * length // 8).astype(int) + 2
    ends = np.cumsum(sizes)
    offsets = np.unique([*ends[ends < rows * length], *range(0, rows * length + 1, length)])
    labels = torch.zeros(rows * length, dtype=torch.int64)
    for start, size in zip(offsets, np.diff(offsets), strict=False):
        labels[start : start + int(size * random.uniform(0.1, 0.7))] = -100
    return Batch(labels.clamp(min=0).view(rows, -1), labels.view(rows, -1), torch.from_numpy(offsets))


def grid(slice):
    """Flash attention's blocks for one head (`run_flash_fwd` in flash_fwd_launch_template.h)."""
    return (slice.offsets.shape[1] - 1) * math.ceil(int(slice.bounds[0]) / 128)


@pytest.mark.parametrize("slices", [2, 4, 8])
@pytest.mark.parametrize(("rows", "length", "typical"), [(8, 1024, 150), (2, 4096, 1000)])
def test_masked_chats_replay_from_few_graphs_with_little_padding(slices, rows, length, typical):
    model = make_model(GPTConfig(8, 8, 1, 1, positions="rope"), slices=slices)
    graphs, random, plain_runs, padded, needed = (
        Graphs(model, mesh_of(None, 1)),
        np.random.default_rng(0),
        [],
        0,
        0,
    )

    def work(inputs, step):
        plain_runs.append(step)
        return torch.zeros(())

    with mock.patch.multiple(Recorder, capture=lambda *_: lambda: torch.zeros(()), has_room=lambda _: True):
        for step in range(STEPS):
            one = chats(random, rows, length, typical)
            inputs = model.prepare(one.ids, one.labels, one.offsets, graphs.agree_on_shapes([one]))
            exact = model.prepare(one.ids, None, one.offsets).slices
            for slice, unpadded in zip(inputs.slices, exact, strict=True):
                assert (slice.bounds[:2] >= unpadded.bounds[:2]).all()  # or flash would skip tokens
            padded += sum(map(grid, inputs.slices))
            needed += sum(map(grid, exact))
            graphs.train(partial(work, step=step), [inputs], None)
    assert len(plain_runs) <= 0.15 * STEPS and sum(step >= STEPS / 2 for step in plain_runs) <= 0.05 * STEPS
    assert len(graphs.training.graphs) <= MOST / 3  # a step's first, middle and last passes each need theirs
    assert padded <= 4 * needed


def test_traced_steps_run_plainly_and_so_have_named_ranges(tmp_path):
    engine = build_engine(make_model(CONFIG), awkward, mesh_of(None, 1), OPTIM, graphs=True)
    rows, ran = Batch(*batch(CONFIG), torch.tensor([0, 7, 14])), []

    def steps():
        for step in range(1, 9):
            with mock.patch.object(engine.model, "add_gradient", wraps=engine.model.add_gradient) as plain:
                engine.accumulate([rows], 1.0)
            ran.append(plain.called)
            yield step

    with on_tape(grads_of(engine)):
        list(traced(steps(), 8, tmp_path / "trace.json"))
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert names.count("slice 0: compute") == 3 * 2 * CONFIG.layers and "weight gradient" in names
    assert ran[-2:] == [False, False]
