"""The libraries under test. A contender is named `library:option:option`, such as `stretto:2:int8`."""

import importlib.util

from torch.distributed import ProcessGroup

from benchmarks.overlap.contenders.base import CannotRun, Contender
from benchmarks.overlap.workload import Problem

# Each module is imported only when asked for. Values: the class, and the options besides `graph`.
LIBRARIES = {
    "stretto": ("ours.Stretto", "int8|custom|autograd|eager|[1-9][0-9]*"),
    "domino": ("domino.Domino", "intra"),
    "autotp": ("autotp.AutoTP", ""),
    "dtensor": ("dtensor.DTensor", "compiled"),
    "megatron": ("megatron.Megatron", "compiled"),
}
# The package that a library needs, and what to give to `pip install`.
PACKAGES = {
    "domino": ("deepspeed", "deepspeed"),
    "autotp": ("deepspeed", "deepspeed"),
    "megatron": ("megatron", "--no-deps megatron-core"),
}


def build(name: str, problem: Problem, group: ProcessGroup) -> Contender:
    library, *options = name.split(":")
    module, _, kind = LIBRARIES[library][0].partition(".")
    if library in PACKAGES and not importlib.util.find_spec(PACKAGES[library][0]):
        raise CannotRun(f"is not installed: `pip install {PACKAGES[library][1]}`")
    return getattr(importlib.import_module(f"{__name__}.{module}"), kind)(problem, group, options)
