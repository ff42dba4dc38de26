import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto import StrettoError, nn
from stretto.overlap import Packing, split_batch, split_seq


def test_a_batch_is_cut_between_rows_and_one_row_within():
    decoder = nn.ParallelContextDecoder([nn.build_block(nn.GPTConfig(5, 512, 1, 2), device="meta")], slices=2)
    assert decoder.cuts([0, 8, 16, 24, 32]) == [0, 16, 32]
    assert decoder.cuts([0, 8]) == [0, 4, 8]
    decoder.slices = 4
    assert decoder.cuts([0, 8, 16]) == [0, 4, 8, 12, 16]


def test_uneven_rows_are_balanced():
    assert split_batch([0, 30, 40, 50, 60], 2) == [0, 30, 60]
    assert split_batch([0, 20, 30, 40, 50, 60], 2, horizon=1) == [0, 20, 60]  # 400 against 4 x 100


def test_later_slices_of_a_sequence_are_shorter():
    assert split_seq([0, 8192], 2) == [0, 4096, 8192]
    assert split_seq([0, 8192], 2, horizon=1e-6) == [0, 5760, 8192]  # all attention: 8192 / sqrt 2, rounded


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=6), st.integers(1, 9), st.floats(1, 1e6))
def test_cuts_cover_every_token_once(lengths, slices, horizon):
    rows = [0, *itertools.accumulate(lengths)]
    for split, most in ((split_batch, len(lengths)), (split_seq, rows[-1])):
        cuts = split(rows, slices, horizon)
        assert cuts == sorted({0, *cuts, rows[-1]}) and len(cuts) - 1 == min(slices, most)
    assert set(split_batch(rows, slices, horizon)) <= set(rows)


def test_slices_rebase_offsets_and_keep_true_positions():
    first, second, third = Packing.of(2, 6, [0, 2, 9, 12]).cut([0, 4, 6, 12], torch.device("cpu"))
    assert (first.offsets.tolist(), first.positions.tolist()) == ([[0, 2, 4], [0, 2, 4]], [0, 1, 0, 1])
    assert (second.offsets.tolist(), second.positions.tolist(), second.earlier) == (
        [[0, 2], [2, 6]],
        [2, 3],
        4,
    )
    assert (third.offsets.tolist(), third.bounds.tolist(), third.earlier) == (
        [[0, 3, 6], [0, 3, 6]],
        [3, 3, 1],
        0,
    )


@pytest.mark.parametrize("offsets", [[], [1, 6], [0, 5], [0, 4, 2, 6], [0, 2.5, 6], torch.tensor([[0, 6]])])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(StrettoError, match="rise from 0 to 6"):
        Packing.of(2, 3, offsets)
