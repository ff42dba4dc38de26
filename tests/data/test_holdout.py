import json
import random

import pytest

from stretto.data import DataConfig, prepare
from stretto.data.files import readers
from stretto.errors import StrettoError
from tests.data.helpers import BYTES, jsonl, pieces, small_tokenizer, targets

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def both(train, fraction, tokenizer=BYTES, **keys):
    config = DataConfig(train=train, valid_fraction=fraction, seq_len=2048, **keys)
    return [prepare(config, tokenizer, split) for split in ("train", "valid")]


def sides(train, fraction, tokenizer=BYTES, **keys):
    splits = both(train, fraction, tokenizer, **keys)
    return [sorted(tokenizer.decode(ids) for ids, _ in pieces(rows)) for rows in splits]


def pairs(count):
    return [{"prompt": f"q{number} ", "completion": f"a{number}"} for number in range(count)]


@pytest.mark.parametrize(
    ("count", "fraction", "held_out"), [(200, 0.1, 20), (20, 0.25, 5), (2, 0.001, 1), (3, 0.999, 2)]
)
def test_the_fraction_is_met_and_neither_side_is_empty(tmp_path, count, fraction, held_out):
    unused = [{"text": " "}, {"prompt": "q", "completion": ""}]
    train, valid = sides(jsonl(tmp_path / "a.jsonl", pairs(count) + unused * 9), fraction)
    assert len(valid) == held_out
    assert sorted(train + valid) == sorted(f"q{number} a{number}" for number in range(count))


def test_order_files_format_and_tokenizer_change_nothing_and_copies_stay_together(tmp_path):
    records = pairs(40) + pairs(25)
    train, valid = sides(jsonl(tmp_path / "a.jsonl", records), 0.3)
    assert not set(train) & set(valid)
    random.Random(0).shuffle(records)
    (tmp_path / "b.json").write_text(json.dumps(records[:30]))
    (tmp_path / "c.csv").write_text(
        "prompt,completion\n" + "\n".join(",".join(r.values()) for r in records[30:])
    )
    files = [tmp_path / "c.csv", tmp_path / "b.json"]
    assert sides(files, 0.3, small_tokenizer()) == [train, valid]
    assert sides(files, 0.3, weights=[1, 9]) == [train, valid]
    assert set(sides(files, 0.1)[1]) < set(valid)
    training, validation = both(files, 0.3)
    assert not training.sources & validation.sources


def test_the_shape_of_a_conversation_changes_nothing(tmp_path):
    turns = [(f"q{number}", f"a{number}") for number in range(20)]
    shapes = [
        lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
        lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
        lambda q, a: {"instruction": q, "input": "", "output": a},
    ]
    tokenizer = small_tokenizer(TEMPLATE)
    unanswered = [shapes[0](f"lone {number}", "") for number in range(50)]
    files = (jsonl(tmp_path / "a.jsonl", [shape(*turn) for turn in turns] + unanswered) for shape in shapes)
    first, *others = (sides(path, 0.2, tokenizer) for path in files)
    assert len(first[1]) == 4
    assert others == [first, first]


def test_ids_are_split_by_record(tmp_path):
    records = [{"input_ids": [65 + number, 66, 67]} for number in range(10)]
    train, valid = sides(jsonl(tmp_path / "a.jsonl", records * 2), 0.2)
    assert (len(train), len(valid)) == (16, 4)
    assert not set(train) & set(valid)


@pytest.mark.parametrize(("lines", "end"), [(300, "\n"), (20_000, "\n"), (20_000, " ")])
def test_one_text_file_is_divided_between_lines_or_words(tmp_path, monkeypatch, lines, end):
    monkeypatch.setattr(readers, "BLOCK", 5000)
    words = [f"w{number}" for number in range(lines)]
    (tmp_path / "a.txt").write_text(end.join(words))
    splits = both(tmp_path / "a.txt", 0.1)
    # The first token of each document is no target.
    train, valid = (BYTES.decode(targets(rows)).replace("w", "").split() for rows in splits)
    assert sorted(map(int, train + valid)) == list(range(lines))
    assert 0.07 < len(valid) / lines < 0.13
    same = both(jsonl(tmp_path / "a.jsonl", [{"text": end.join(words)}]), 0.1)
    assert [rows.fingerprint for rows in same] == [rows.fingerprint for rows in splits]


def test_what_cannot_be_split_is_refused(tmp_path):
    with pytest.raises(StrettoError, match=r"needs two different records.*has 1"):
        both(jsonl(tmp_path / "a.jsonl", pairs(1) * 5), 0.5)
    files = [jsonl(tmp_path / f"{number}.jsonl", [record]) for number, record in enumerate(pairs(2))]
    with pytest.raises(StrettoError, match="holds out all the records of one entry"):
        both(files, 0.5, weights=[1, 1])
    with pytest.raises(StrettoError, match="both say what to validate on"):
        DataConfig(train="a", valid="b", valid_fraction=0.1)


@pytest.mark.parametrize("fraction", [-0.1, 1, 5, float("nan")])
def test_a_fraction_out_of_range_is_refused(fraction):
    with pytest.raises(StrettoError, match=r"data\.valid_fraction=.*between 0 and 1"):
        DataConfig(valid_fraction=fraction)
