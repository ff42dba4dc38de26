import json
from unittest import mock

import pytest
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from stretto.cli.compose import Composer
from stretto.comm.mesh import build_mesh
from stretto.config import TrainConfig
from stretto.data import Loader
from stretto.ops.cpu import matmul
from stretto.planning.estimate import Census, memory
from stretto.training.trainer import Run

SHAPE = (
    "device=cpu model.hidden_size=64 model.heads=4 model.layers=6 model.vocab_size=2000 train.global_batch=8"
)


@pytest.fixture(autouse=True)
def plain_products():
    """As on a GPU: oneDNN has buffers of its own."""
    with mock.patch.object(matmul, "MKL_IS_SLOW", False):
        yield


def set_up(folder, overrides):
    config = Composer(TrainConfig).load(
        f"{SHAPE} {overrides} run_dir={folder} data.cache_dir={folder}".split()
    )
    run = Run.of(config, build_mesh(config.device, config.parallel.tp, config.parallel.timeout))
    return run, next(Loader(run.rows, 8, 8, 0).steps()).batches[0]


@pytest.mark.parametrize("recompute", ["none", "cheap", "full"])
@pytest.mark.parametrize("model", ["tiny", "gpt2-124m", "gptj-6b model.rope_size=8"])
def test_the_memory_estimate_is_near_the_allocators_peak(tmp_path, model, recompute):
    run, batch = set_up(tmp_path, f"model={model} train.recompute={recompute}")
    with profile(profile_memory=True) as trace:
        run.build(resumed=False).accumulate([batch], 1.0)
    trace.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    totals = [event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]"]
    assert sum(memory(run.census, run.layout, 128).values()) == pytest.approx(max(totals) - totals[0], 0.15)


@pytest.mark.parametrize("overrides", ["model=gpt2-124m", "model.tied=false", "lora.rank=4"])
def test_flops_are_those_that_torch_counts(tmp_path, overrides):
    run, batch = set_up(tmp_path, overrides)
    model = run.blueprint.build(None).to_empty(device="cpu")
    with FlopCounterMode(display=False) as counter:
        model(batch.ids).sum().backward()
    counted = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    # At length 1 attention, which the counter does not see, costs next to nothing.
    assert run.census.flops_per_token(1) * batch.ids.numel() == pytest.approx(counted, 0.05)


def test_a_rank_is_counted_without_a_world(tmp_path):
    blueprint = set_up(tmp_path, "")[0].blueprint
    whole, halved = Census.of(blueprint, 1), Census.of(blueprint, 2)
    norms = 13 * 64
    assert halved.trained == whole.trained == whole.local_trained == 2 * halved.local_trained - norms
