import pytest

from stretto.runtime.strings import common_prefix


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([], ""),
        (["alone"], "alone"),
        (["a/bc", "a/bd"], "a/b"),
        (["abcd", "ab", "abc"], "ab"),
        (["abx", "b", "aby"], ""),
    ],
)
def test_common_prefix(texts, expected):
    assert common_prefix(texts) == expected
