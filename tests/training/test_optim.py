import dataclasses
import math

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR

from stretto.comm.mesh import Mesh
from stretto.config import OptimConfig
from stretto.errors import StrettoError
from stretto.training.optim import Rewarm, learning_rate

CONFIG = OptimConfig(lr=0.5, warmup=4, final_lr_fraction=0.2)


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ("cosine", lambda optimizer: CosineAnnealingLR(optimizer, 16, eta_min=0.1)),
        ("linear", lambda optimizer: LinearLR(optimizer, 1.0, 0.2, total_iters=16)),
        ("constant", lambda optimizer: LinearLR(optimizer, 1.0, 1.0)),
    ],
)
def test_warm_up_then_the_decay_of_torchs_schedulers(schedule, scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    decay, expected = scheduler(optimizer), [0.125, 0.25, 0.375, 0.5]
    for _ in range(16):
        optimizer.step()
        decay.step()
        expected += decay.get_last_lr()
    config = dataclasses.replace(CONFIG, schedule=schedule)
    assert [learning_rate(config, step, 20) for step in range(1, 21)] == pytest.approx(expected)


def test_wsd_holds_the_peak_and_then_falls_in_a_line():
    config = dataclasses.replace(CONFIG, schedule="wsd", decay_fraction=0.4)
    expected = [0.125, 0.25, 0.375, 0.5, 0.5, 0.5, 0.4, 0.3, 0.2, 0.1]
    assert [learning_rate(config, step, 10) for step in range(1, 11)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("done", "steps", "change", "expected"),
    [
        (60, 600, {}, Rewarm(60, 0.1, 4)),
        (60, 600, {"warmup": None}, Rewarm(60, 0.1, 20)),
        (4, 60, {"lr": 5.0}, Rewarm(4, 0.5, 4)),
        (30, 60, {}, Rewarm()),
        (30, 60, {"lr": 0.1}, Rewarm()),
        (30, 40, {}, Rewarm()),
        (2, 600, {"warmup": None}, Rewarm()),  # the first warm-up is still under way
    ],
)
def test_only_a_rate_that_would_jump_up_warms_up_again(done, steps, change, expected):
    stored = {"config": {"optim": dataclasses.asdict(CONFIG), "train": {"steps": 60}}}
    assert Rewarm.on_resume(dataclasses.replace(CONFIG, **change), steps, done, stored) == expected


@pytest.mark.parametrize(("warmup", "expected"), [(0, 0.5), (1, 0.5), (10, 0.05)])
def test_a_run_of_one_step_learns(warmup, expected):
    assert learning_rate(dataclasses.replace(CONFIG, warmup=warmup), 1, 1) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lr", -1.0),
        ("lr", math.nan),
        ("betas", [0.9]),
        ("betas", [0.9, 1.0]),
        ("eps", 0.0),
        ("weight_decay", -0.1),
        ("clip", -1.0),
        ("warmup", -1),
        ("schedule", "cosin"),
        ("final_lr_fraction", 2.0),
    ],
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(StrettoError, match=f"optim.{key}="):
        OptimConfig(**{key: value})


@pytest.mark.parametrize("tp", [0, 2])
def test_tp_must_divide_the_world(tp):
    with pytest.raises(StrettoError, match=f"parallel.tp={tp} does not divide the world size, 1"):
        Mesh(tp, "cpu")
