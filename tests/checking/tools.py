"""Jobs, planted faults, and workers without processes, for the tests of the check."""

import contextlib
import functools
from dataclasses import replace
from unittest import mock

import torch

from stretto.checking import checks
from stretto.checking.checker import Checker
from stretto.checking.job import Budget, Job
from stretto.checking.survey import describe
from stretto.checking.worker import Worker
from stretto.cli.compose import Composer
from stretto.comm.mesh import Mesh, gather
from stretto.config import TrainConfig
from stretto.hf import GPT
from stretto.ops.cpu import attention as cpu_attention
from stretto.planning.hardware import GIB, Hardware

SMALL = [
    "device=cpu",
    "data.seq_len=32",
    "train.micro_batch=2",
    "train.global_batch=2",
    "model.hidden_size=48",
    "parallel.tp=1",
    "parallel.pp=1",
]
BUDGET = Budget(GIB, 2**33, 48)
CPU = torch.device("cpu")
BY_NAME = {
    check.name: check for check in (*checks.KERNELS, *checks.TRANSFERS, *checks.LADDER, *checks.INGREDIENTS)
}


class Subclass(GPT):
    pass


@functools.cache
def described(*overrides):
    return describe(Composer(TrainConfig).load([*SMALL, *overrides]))


def job_of(*overrides, ranks=1, hardware=None):
    return Job.of(*described(*overrides), hardware or Hardware.of(CPU, ranks), BUDGET)


class InProcess:
    """`Workers` that run each order on the calling rank, which saves an import of torch."""

    running, timeout = True, 600

    def __init__(self, config=None, control=None, mesh=None):
        self.worker, self.control = Worker(mesh or Mesh(1, CPU)), control
        self.rank = self.worker.mesh.rank

    def start(self):
        return [(Hardware.of(CPU, 1), {"device": "a CPU"})]

    def ask(self, order, seconds):
        with torch.random.fork_rng():
            return gather(order(self.worker), self.control)

    def close(self):
        pass


def checked(job, *names, ladder=(), ingredients=(), mesh=None):
    """The rows of these checks, by name."""
    checker = Checker(job, InProcess(control=mesh and mesh.control, mesh=mesh))
    checker.seed = 0
    checker.run([BY_NAME[name] for name in names])
    checker.climb([BY_NAME[name] for name in ladder], ingredients)
    return {row.name: row for row in checker.rows}


def failures(rows):
    return {name: row.override for name, row in rows.items() if row.failed}


def planted(name, run, **changes):
    return replace(BY_NAME[name], run=run, **changes)


@contextlib.contextmanager
def altering(owner, name, change):
    """Pass what the function `owner.name` returns through `change`."""
    honest = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **kwargs: change(honest(*args, **kwargs))):
        yield


def attention_gradient_off(index=1):
    """The CPU's fused kernel, with one of its three gradients 5% too large."""
    return altering(
        cpu_attention,
        "_flash_backward",
        lambda grads: [x * 1.05 if i == index else x for i, x in enumerate(grads)],
    )
