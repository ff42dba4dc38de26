"""The two recipes that use the layers directly."""

import contextlib
import io
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

from recipes import custom_model, top_eigenvalue
from stretto import nn
from tests.nn import dense
from tests.nn.cases import batch, build
from tests.ranks import DEVICE, WORLD


def as_a_script(group, path):
    """The pool's ranks stand in for torchrun's, and are already joined."""
    with (
        mock.patch("torch.distributed.init_process_group"),
        mock.patch("torch.distributed.destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(path, run_name="__main__")
    return printed.getvalue()


def test_the_custom_model_learns_as_it_does_in_one_process(ranks):
    alone = list(custom_model.train(None, DEVICE))
    last = float(ranks.run(WORLD, as_a_script, custom_model.__file__)[0].split()[-1])
    assert last == pytest.approx(alone[-1], abs=0.01) and last < 0.6 * alone[0]
    assert len(Path(custom_model.__file__).read_text().splitlines()) < 80


def test_the_eigenvalue_recipe_runs(ranks):
    assert abs(float(ranks.run(WORLD, as_a_script, top_eigenvalue.__file__)[0].split()[-1])) > 1


CONFIG = nn.GPTConfig(5, 4, 1, 2, kv_heads=1, ffn_size=3, max_positions=7)


def eigenvalue(group):
    model, _ = build(group, CONFIG, slices=2)
    return top_eigenvalue.top_eigenvalue(model, model.loss(*batch(CONFIG)), group, steps=100)


def test_power_iteration_finds_the_dense_hessians_top_eigenvalue(ranks):
    weights = build(None, CONFIG)[1]

    def loss(flat):
        parts = flat.split([w.numel() for w in weights.values()])
        return dense.loss(
            *batch(CONFIG),
            {n: p.view_as(w) for (n, w), p in zip(weights.items(), parts, strict=True)},
            CONFIG,
        )

    flat = torch.cat([w.detach().flatten() for w in weights.values()])
    spectrum = torch.linalg.eigvalsh(torch.autograd.functional.hessian(loss, flat, vectorize=True))
    assert ranks.run(2, eigenvalue) == pytest.approx([max(spectrum.tolist(), key=abs)] * 2, rel=1e-4)
