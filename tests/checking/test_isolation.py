"""Real workers: a crash or a hang of one rank is a row in the report, and the other rows still come."""

import ctypes
import getpass
import resource
import socket
import threading
from pathlib import Path

import pytest
import torch.distributed as dist

from stretto.checking.checker import Checker
from stretto.checking.isolation import Workers
from stretto.checking.privacy import anonymous
from stretto.checking.report import table, verdict
from stretto.planning.kernels import TRITON_OPS
from tests.checking.tools import BY_NAME, job_of, planted
from tests.ops.test_triton import kernel, start_interpreter


def crash(bench):
    if bench.mesh.rank == 1:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    dist.barrier()


def hang(bench):
    if bench.mesh.rank == 1:
        threading.Event().wait()
    dist.barrier()


def on_triton(bench):
    """The GPU's kernels, in Triton's interpreter. That needs a new process, which the worker is."""
    start_interpreter()
    names = (
        "adamw.step_",
        "softmax.statistics",
        "softmax.gradient_",
        "convolution.forward",
        "convolution.backward",
        "int8.encode",
        "int8.decode",
        "int8.decode_sum",
    )
    for op, name in zip(TRITON_OPS, names, strict=True):
        op.register_kernel("cpu", kernel(name))
    for name in ("AdamW", "softmax: statistics", "softmax: gradient", "int8: codec"):
        yield from BY_NAME[name].run(bench)


def survive(group, job):
    # Not a new group: torch names groups by a count, which would then differ among the pool's ranks.
    workers = Workers(job.config, group)
    checker = Checker(job, workers)
    checker.run(
        [planted("attention: packed", crash), planted("AdamW", on_triton), BY_NAME["engine: stage 0"]]
    )
    last = workers.process.process
    checker.run([planted("side stream", hang, patience=0.01)])
    return checker.rows, last.poll()


def test_a_crash_and_a_hang_of_one_rank(ranks):
    job = job_of("parallel.tp=2", "train.precision=bf16", "model.layers=1", "train.global_batch=1", ranks=2)
    (rows, code), (others, _) = ranks.run(2, survive, job, deadline=600)
    assert rows == others and code is not None
    assert [row.result for row in rows] == ["FAILED", "ok", "ok", "FAILED"], table(rows)
    lines = table(rows).splitlines()
    assert "crashed on rank 1: signal 11" in lines[1] and "off with train.fused_attention=false" in lines[1]
    assert "hung on all ranks" in lines[4] and "off with parallel.slices=1" in lines[4]
    assert "add: train.fused_attention=false parallel.slices=1\n" in verdict(rows)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("No such file: '/home/ada/x.so'", "No such file: '<path>'"),
        (
            "[../third_party/gloo/pair.cc:5] closed by peer [10.0.0.7]:80",
            "[<path>:5] closed by peer [<address>]:80",
        ),
        ("closed by [fe80::1]:80, or by\nnode-7.lab<4711>", "closed by <address>:80, or by <address>"),
        (f"{getpass.getuser()}@{socket.gethostname()} in {Path.cwd()}", "<name>@<name> in <path>"),
        (
            "CUDA error: an illegal memory access, in x[1:2]",
            "CUDA error: an illegal memory access, in x[1:2]",
        ),
    ],
    ids=range(5),
)
def test_messages_name_no_user_host_or_path(message, expected):
    assert anonymous(message) == expected
