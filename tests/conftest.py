import os

import pytest
import torch

from tests.ranks import Pool, settle_heap

torch.set_num_threads(1)
# Ranks outnumber the cores, so no thread may spin. Gloo's does when it has preempted the holder of its lock.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(autouse=True)
def small_heap():
    settle_heap()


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
