import itertools
import math

import pytest

from stretto.data import Loader, validation_batches
from stretto.errors import StrettoError
from tests.data.helpers import jsonl, rows_of


def numbered(tmp_path, count):
    """Rows start with the ids 65, 66 and so on, and differ in their numbers of targets."""
    records = [{"prompt": chr(n), "completion": "x" * (4 + n % 3)} for n in range(65, 65 + count)]
    return rows_of(jsonl(tmp_path / "a.jsonl", records), seq_len=8)


def names(batches):
    return [first for batch in batches for first in batch.ids[:, 0].tolist() if first]


def take(loader, count, first=0):
    return list(itertools.islice(loader.steps(first), count))


@pytest.mark.parametrize("global_batch", [1, 5, 8, 17])
def test_a_step_has_the_same_rows_at_every_layout(tmp_path, global_batch):
    rows = numbered(tmp_path, 7)
    reference = take(Loader(rows, global_batch, global_batch, seed=3), 3)
    for replicas, micro_batch in itertools.product([1, 2, 3, 6], [1, 2, 4, 32]):
        loaders = [
            Loader(rows, global_batch, micro_batch, 3, replica, replicas) for replica in range(replicas)
        ]
        for expected, *shares in zip(reference, *(take(loader, 3) for loader in loaders), strict=True):
            batches = [batch for share in shares for batch in share.batches]
            assert sorted(names(batches)) == sorted(names(expected.batches))
            [(size, _)] = {batch.ids.shape for batch in batches}
            assert size <= micro_batch
            count = math.ceil(global_batch / (replicas * micro_batch))
            assert {len(share.batches) for share in shares} == {count}
            targets = sum(int((batch.labels >= 0).sum()) for batch in batches)
            tokens = sum(int(batch.ids.count_nonzero()) for batch in batches)
            assert {(share.targets, share.tokens) for share in shares} == {(targets, tokens)}
            assert all(set(range(0, 8 * size + 1, 8)) <= set(batch.offsets.tolist()) for batch in batches)


def test_epochs_are_different_shuffles_and_a_resume_continues_them(tmp_path):
    rows = numbered(tmp_path, 12)

    def order(seed, count, first=0):
        return names(batch for step in take(Loader(rows, 5, 2, seed), count, first) for batch in step.batches)

    whole = order(0, 9)
    assert whole == order(0, 3) + order(0, 3, first=3) + order(0, 3, first=6)
    assert sorted(whole[:12]) == sorted(whole[12:24]) == list(range(65, 77))
    assert whole[:12] != whole[12:24]
    assert len({tuple(order(seed, 3)) for seed in (0, 1, -1, 2**32)}) == 4


@pytest.mark.parametrize("count", [1, 5, 6])
def test_validation_counts_each_row_once(tmp_path, count):
    rows = numbered(tmp_path, count)
    first, second = (list(validation_batches(rows, 2, replica, 2)) for replica in range(2))
    assert len(first) == len(second)
    assert sorted(names(first + second)) == list(range(65, 65 + count))
    assert sum((batch.labels >= 0).sum() for batch in first + second) == rows.targets


def test_empty_batches_are_refused(tmp_path):
    rows = numbered(tmp_path, 2)
    with pytest.raises(StrettoError, match="global_batch=0"):
        Loader(rows, 0, 1, 0)
    with pytest.raises(StrettoError, match="micro_batch=0"):
        take(Loader(rows, 1, 0, 0), 1)


def test_the_batch_may_change_at_any_row_and_a_short_last_step_keeps_its_shapes(tmp_path):
    rows = numbered(tmp_path, 7)
    whole = names(batch for step in take(Loader(rows, 1, 1, seed=3), 23) for batch in step.batches)
    stretches = [(5, 0, 10), (3, 10, 13), (8, 13, 23), (4, 23, 23)]
    steps = [step for size, *span in stretches for step in Loader(rows, size, 2, 3).from_row(*span)]
    assert names(batch for step in steps for batch in step.batches) == whole
    shares = [list(Loader(rows, 12, 2, 3, replica, 3).from_row(9, 23))[-1] for replica in range(3)]
    assert [names(share.batches) for share in shares] == [[whole[21]], [whole[22]], []]
    assert all([batch.ids.shape for batch in share.batches] == [(2, 8)] * 2 for share in shares)
    assert shares[2].targets == sum((batch.labels >= 0).sum() for share in shares for batch in share.batches)
