from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._functorch import partitioners

from tests.nn.cases import batch, build
from tests.training.test_graphs import CONFIG


def test_compiled_recomputation_draws_its_masks_from_the_generator_that_a_pass_seeds():
    """On a GPU torch would move them to generators of its own. Here it is told that a CPU has those too."""
    if not hasattr(partitioners, "supports_graphsafe_rng"):
        pytest.skip("this torch asks for the device's name instead")
    config = replace(CONFIG, layers=1, attention_dropout=0.5)
    model, _ = build(None, config, recompute="full", compiled="aot_eager")
    ids = batch(config)[0]

    def loss(seed):
        torch.manual_seed(seed)
        return model(ids, ids).item()

    with (
        mock.patch.object(partitioners, "supports_graphsafe_rng", return_value=True) as asked,
        mock.patch.object(partitioners, "apply_graphsafe_rng_functionalization", side_effect=AssertionError),
    ):
        assert loss(0) == loss(0) != loss(1)
    assert asked.called
