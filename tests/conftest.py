import pytest
import torch

from tests.ranks import Pool

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    pool = Pool()
    yield pool
    pool.stop(grace=15)


@pytest.fixture(scope="session", autouse=True)
def data_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRETTO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
