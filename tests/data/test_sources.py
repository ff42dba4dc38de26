import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from stretto.data import DataConfig, prepare
from stretto.data.files.sources import find_sources
from stretto.errors import StrettoError
from tests.data.helpers import BYTES, jsonl, rows_of, texts


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "corpus [1]"
    for name in ["b.txt", "a.txt", "sub/c.txt", "README.md", ".hidden/d.txt"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def test_folders_globs_and_lists(corpus, monkeypatch):
    assert texts(corpus) == ["a.txt", "b.txt", "sub/c.txt"]
    assert "1 files of unknown format left out" in rows_of(corpus).summary()
    monkeypatch.chdir(corpus)
    assert texts("**/[bc].txt") == ["b.txt", "sub/c.txt"]
    assert texts(OmegaConf.create(["sub", "a.txt"])) == ["sub/c.txt", "a.txt"]
    assert texts("*.md", format="text") == ["README.md"]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ("missing.txt", "missing.txt does not exist"),
        ("absent/missing.jsonl", "does not exist"),
        ("sub/missing", "does not exist"),
        ("*.csv", "does not exist"),
        ("README.md", "set data.format"),
        ([], "must be a file"),
        ("", "must be a file"),
        (3, "must be a file"),
    ],
)
def test_missing_data_is_named(corpus, monkeypatch, train, message):
    monkeypatch.chdir(corpus)
    with pytest.raises(StrettoError, match=f"data.train.*{message}"):
        rows_of(train)


def test_a_broken_link_is_not_skipped(corpus):
    (corpus / "link.txt").symlink_to("nowhere")
    with pytest.raises(StrettoError, match=r"link\.txt is a pipe or a broken link"):
        rows_of(corpus)


def test_own_data_has_no_validation_unless_given(corpus):
    assert prepare(DataConfig(train=corpus), BYTES, "valid") is None
    assert prepare(DataConfig(valid=corpus / "a.txt"), BYTES, "valid").targets == len("a.txt")


def test_the_built_in_text_holds_out_paragraphs_that_training_never_sees():
    def paragraphs(split):
        [source] = find_sources(DataConfig(), split).sources
        return {part for record in source.read(int) for part in "".join(record.parts).split("\n\n")}

    train, valid = paragraphs("train"), paragraphs("valid")
    assert not train & valid
    assert 20 < len(valid) < len(train) / 5


def test_the_default_job_and_its_saved_tokenizer_import_nothing_heavy(tmp_path):
    script = (
        "import sys; from stretto.data import *; load_tokenizer(None).save(sys.argv[1]);"
        "next(Loader(prepare(DataConfig(), load_tokenizer(sys.argv[1])), 2, 2, 0).steps(0));"
        "print({'transformers', 'tokenizers', 'datasets', 'pyarrow'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    )
    assert done.stdout == "set()\n"
    assert "Tokenising" not in done.stderr  # no progress bar when not on a terminal


def test_a_hub_data_set_by_name(tmp_path, monkeypatch):
    """The real `datasets` loads a local folder that stands in for the hub."""
    import datasets

    (tmp_path / "hub").mkdir()
    jsonl(tmp_path / "hub/train.jsonl", [{"text": "one", "n": 1}, {"text": "two", "n": 2}])
    jsonl(tmp_path / "hub/test.jsonl", [{"text": "three", "n": 3}])
    load = datasets.load_dataset

    def load_locally(name, subset, split):
        assert name == "owner/name"
        return load(str(tmp_path / "hub"), subset, split=split, cache_dir=str(tmp_path / "arrow"))

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert texts("owner/name") == ["one", "two"]
    assert texts("owner/name", train_split="train[:1]") == ["one"]
    assert texts("owner/name", train_split="train[1:]") == ["two"]
    assert prepare(DataConfig(valid="owner/name", valid_split="test"), BYTES, "valid").targets == len("three")
    with pytest.raises(StrettoError, match=r"(?s)not a local path.*data.valid_split"):
        prepare(DataConfig(valid="owner/name"), BYTES, "valid")


@pytest.mark.parametrize("pattern", [".", "**/*.txt", "**", "*", "**/*"])
def test_links_add_nothing_and_change_no_order(corpus, monkeypatch, pattern):
    monkeypatch.chdir(corpus)
    (corpus / "a-sibling").symlink_to("sub")
    (corpus / "sub/parent").symlink_to("..")
    (corpus / "sub/itself").symlink_to(".")
    (corpus / "sub/beyond").symlink_to("../..")
    (corpus.parent / "outside.txt").write_text("not of the corpus")
    (corpus / "0.txt").symlink_to("b.txt")
    (corpus / "hard.txt").hardlink_to(corpus / "a.txt")
    assert texts(pattern) == ["a.txt", "b.txt", "sub/c.txt"]


def test_a_link_to_other_data_is_followed_and_a_copy_is_read_again(corpus, tmp_path):
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/x.txt").write_text("a.txt")
    (tmp_path / "shards/back").symlink_to(corpus)
    (corpus / "z").symlink_to(tmp_path / "shards")
    assert texts(corpus) == ["a.txt", "b.txt", "sub/c.txt", "a.txt"]


def test_overlapping_entries_read_a_file_once_and_a_repeated_entry_twice(corpus, monkeypatch):
    monkeypatch.chdir(corpus)
    assert texts(["b.*", "*.txt", "sub/../a.txt"]) == ["b.txt", "a.txt"]
    assert "1 further paths to a file left out (first: b.txt)" in rows_of(["b.*", "*.txt"]).summary()
    assert texts(["a.txt", "b.txt", "a.txt"]) == ["a.txt", "b.txt", "a.txt"]
    assert "repeats is read each time" in rows_of(["a.txt", "a.txt"]).summary()
