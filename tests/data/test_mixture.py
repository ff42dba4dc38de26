import random
from collections import Counter
from fractions import Fraction

import pytest

from stretto.data import DataConfig, Loader
from stretto.errors import StrettoError
from tests.data.helpers import jsonl, rows_of


@pytest.fixture
def sources(tmp_path):
    """Plain text of a's that fills its rows, b's that leave nearly half as filler, and three rows of c's."""
    (tmp_path / "a.txt").write_text("a" * 3000)
    jsonl(tmp_path / "b.jsonl", [{"prompt": "b", "completion": "b" * 7}] * 40)
    jsonl(tmp_path / "c.jsonl", [{"prompt": "c", "completion": "c" * 14}] * 3)
    return [tmp_path / name for name in ("a.txt", "b.jsonl", "c.jsonl")]


def test_every_stretch_of_a_run_has_the_shares_of_tokens(sources):
    rows = rows_of(sources, weights=[5, 3, 2], seq_len=16)
    seen = Counter()
    for step in Loader(rows, 10, 10, seed=1).from_row(777, 2777):
        tokens = Counter()
        for row in step.batches[0].ids:
            tokens[chr(row[0])] += int(row.count_nonzero())
        assert tokens.total() == step.tokens
        seen += tokens
        for letter, share in zip("abc", (0.5, 0.3, 0.2), strict=True):
            assert abs(seen[letter] - share * seen.total()) < 2 * 16


def test_each_source_goes_through_shuffles_of_its_own(sources):
    rows = rows_of(sources, weights=[1, 1, 1], seq_len=16)
    order = rows.order(0)(0, 2000).tolist()
    assert len(rows) == 200 + 40 + 3
    for own in (range(200), range(200, 240), range(240, 243)):
        drawn = [index for index in order if index in own]
        passes = [drawn[at : at + len(own)] for at in range(0, len(drawn) - len(own), len(own))]
        assert all(sorted(one) == list(own) for one in passes)
        assert len(set(map(tuple, passes))) > 1
    assert order != rows.order(1)(0, 2000).tolist()


@pytest.mark.parametrize("seed", range(4))
def test_any_position_is_found_without_replaying_the_run(sources, seed):
    rng = random.Random(seed)
    weights = [rng.choice([1, 1, 7, 0.01, 300]) for _ in sources]
    rows = rows_of(sources, weights=weights, seq_len=16)
    order = rows.order(seed)
    whole = order(0, 300).tolist()
    assert whole == [order(at, at + 1).item() for at in range(300)]
    # The highest averages method, a row at a time.
    rates = [Fraction(str(w)) * len(part) / part.tokens for w, part in zip(weights, rows.parts, strict=True)]
    drawn = [0, 0, 0]
    for _ in whole:
        drawn[max(range(3), key=lambda part: rates[part] / (2 * drawn[part] + 1))] += 1
    found = Counter((index >= 200) + (index >= 240) for index in whole)
    assert all(abs(found[part] - drawn[part]) <= 1 for part in range(3))
    far = 10**10
    assert order(far, far + 9).tolist() == [*order(far, far + 4), *order(far + 4, far + 9)]


def test_the_summary_gives_shares_and_repeats(sources):
    rows = rows_of(sources, weights=[1, 0, 1], seq_len=16)
    head, first, second = rows.summary().splitlines()
    assert head == "a mixture of 203 rows of 16 tokens an epoch"
    assert first.startswith(f"{sources[0]}: 50.0% of the tokens, read 0.51 times an epoch; 1 records")
    assert second.startswith(f"{sources[2]}: 50.0% of the tokens, read 33.83 times an epoch; 3 records")
    steps = Loader(rows, 7, 7, seed=0).from_row(0, len(rows))
    assert sum(step.tokens for step in steps) == rows.tokens


def test_one_weighted_source_is_plain_data(sources):
    assert rows_of(sources, weights=[0, 2, 0]).fingerprint == rows_of(sources[1]).fingerprint


def test_a_file_belongs_to_the_first_entry_that_reaches_it(tmp_path, sources):
    with pytest.raises(StrettoError, match=r"a\.txt a share.*Move it before them"):
        rows_of([tmp_path, sources[0]], weights=[1, 1])
    rows = rows_of([sources[0], tmp_path], weights=[1, 1], seq_len=16)
    assert list(map(len, rows.parts)) == [200, 43]


@pytest.mark.parametrize(
    "weights", [[1], [1, 2, 3], [], [0, 0], [1, -1], [1, float("nan")], [1, float("inf")]]
)
def test_bad_weights_are_refused(weights):
    with pytest.raises(StrettoError, match=r"data\.weights="):
        DataConfig(train=["a", "b"], weights=weights)
