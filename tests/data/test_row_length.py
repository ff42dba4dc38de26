import re

import pytest

from stretto.data import DataConfig, prepare
from tests.data.helpers import BYTES, END, jsonl, pieces


def completions(path, lengths):
    return jsonl(path, [{"prompt": "q" * 9, "completion": "a" * (length - 10)} for length in lengths])


@pytest.mark.parametrize(
    ("lengths", "limit", "seq_len", "note"),
    [
        ([20, 30], 2048, 128, "to hold every conversation whole"),
        ([20, 30], 48, 48, "to hold every conversation whole"),
        ([300, 320], None, 320, "to hold every conversation whole"),
        ([50] * 200 + [4000], 2**17, 4032, "to hold every conversation whole"),
        ([5000, 9000, 30_000], 2**17, 30_016, "to hold every conversation whole"),
        ([50, 1500], 1000, 1000, "as the model's limit"),
        ([150] * 20 + [60_000], 2**17, 192, "to hold all but 1 far longer .* data.seq_len=60032"),
        ([150] * 300 + [9000, 60_000], 8192, 192, "to hold all but 2 far longer .* data.seq_len=8192"),
    ],
)
def test_the_default_holds_conversations_whole_bar_outliers(tmp_path, lengths, limit, seq_len, note):
    rows = prepare(DataConfig(train=completions(tmp_path / "a.jsonl", lengths)), BYTES, limit=limit)
    assert rows.seq_len == seq_len
    assert re.search(f"data.seq_len={seq_len} was chosen {note}", rows.summary())
    whole = [length for length in lengths if length <= seq_len]
    assert sorted(len(ids) for ids, _ in pieces(rows) if ids[0] == ord("q") and ids[-1] == END) == whole
    assert f"{len(lengths) - len(whole)} of {len(lengths)} conversations cut" in rows.summary()


def test_plain_text_keeps_128(tmp_path):
    (tmp_path / "a.txt").write_text("word " * 1000)
    rows = prepare(DataConfig(train=tmp_path / "a.txt"), BYTES, limit=4096)
    assert rows.seq_len == 128
    assert "chosen" not in rows.summary()


def test_validation_data_counts_and_a_resume_keeps_the_choice(tmp_path):
    train, valid = completions(tmp_path / "a.jsonl", [50]), completions(tmp_path / "b.jsonl", [500])
    config = DataConfig(train=train, valid=valid)
    origin = prepare(config, BYTES).origin
    completions(valid, [50])
    assert [prepare(config, BYTES, split, origin=origin).seq_len for split in ("train", "valid")] == [
        512,
        512,
    ]
    assert prepare(config, BYTES).seq_len == 128


def test_a_small_source_of_long_conversations_is_no_outlier(tmp_path):
    files = [completions(tmp_path / "a.jsonl", [50] * 500), completions(tmp_path / "b.jsonl", [6000, 6400])]
    assert prepare(DataConfig(train=files, weights=[1, 1]), BYTES).seq_len == 6400
