import functools
import shutil

import pytest

from tests.hf import models


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(name)` is the folder that transformers wrote for a tiny model, in several files. Read only."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        models.build(name).save_pretrained(folder, max_shard_size="20KB")
        return folder

    return save


@pytest.fixture
def editable(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / name)
