import torch

from stretto.ops.moves import SPLIT, move
from tests.ranks import DEVICE


def split_transposed(group):
    shard = move(torch.arange(12, device=DEVICE).view(3, 4).T, SPLIT, group)
    return shard.tolist(), shard.is_contiguous()


def test_a_shard_is_contiguous_as_collectives_need(ranks):
    assert ranks.run(2, split_transposed) == [
        ([[0, 4, 8], [1, 5, 9]], True),
        ([[2, 6, 10], [3, 7, 11]], True),
    ]
