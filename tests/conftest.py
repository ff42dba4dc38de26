import pytest
import torch

from tests.ranks import Pool

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    pool = Pool()
    yield pool
    pool.stop()
