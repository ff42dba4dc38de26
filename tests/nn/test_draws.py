"""Starting values do not depend on the model of the card."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from stretto.nn.sharding import Placement


def test_a_gpu_draws_no_more_at_once_than_a_small_card_has_threads():
    """Beyond that, torch deals the values to threads in a way that depends on the card."""
    placement, sizes = Placement("weight", (100, 3000), 0, (range(100),), std=2.0), []
    whole, share, normal = torch.empty(100, 3000), torch.empty(30, 3000), torch.Tensor.normal_

    def counted(x, **options):
        sizes.append(x.numel())
        return normal(x, **options)

    with mock.patch.multiple(torch.Tensor, is_cuda=True, normal_=counted):
        placement.draw(whole, 0)
        replace(placement, spans=(range(50, 80),)).draw(share, 0)
    assert max(sizes) <= 40 * 1024  # a T4's
    assert torch.equal(share, whole[50:80]) and float(whole.std()) == pytest.approx(2, 0.01)
    assert len(whole[:, 0].unique()) == 100
