"""What holds for the length of one step's call, and how a layer finds out that it is in one.

A sublayer calls its layers with tensors alone, so a pass cannot hand them anything as an argument. It lends
them stand-ins for their parameters, as `torch.func.functional_call` does, and takes them back afterwards.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from stretto.runtime.private import own_parameters, running_node

STEP = "stretto step"  # in the metadata of an autograd node that a user's sublayer made: the step's modules

_thread = threading.local()


class Loan(NamedTuple):
    module: nn.Module
    name: str
    stand_in: Any


@contextmanager
def lent(loans: Sequence[Loan]) -> Iterator[None]:
    """Within, each module's attribute is the stand-in. `parameters()` still finds the real ones."""
    before = [vars(module).get(name) for module, name, _ in loans]
    for module, name, stand_in in loans:
        vars(module)[name] = stand_in
    try:
        yield
    finally:
        for (module, name, stand_in), original in zip(loans, before, strict=True):
            if vars(module).get(name) is not stand_in:
                continue  # the module has set a new value, which stays
            if original is None and name in own_parameters(module):
                del vars(module)[name]
            else:
                vars(module)[name] = original


@contextmanager
def step_scope(loans: Sequence[Loan]) -> Iterator[None]:
    outer, _thread.in_step = is_step_running(), True
    try:
        with lent(loans):
            yield
    finally:
        _thread.in_step = outer


def is_step_running() -> bool:
    return getattr(_thread, "in_step", False)


def in_step(layer: nn.Module) -> bool:
    """Whether a step is calling `layer`, so that the exchanges around the step do its collectives."""
    if is_step_running():
        return True
    if torch.compiler.is_compiling() or (node := running_node()) is None:
        return False
    # A checkpoint within a user's sublayer calls its layers again in backward, long after the step.
    return any(layer in module.modules() for module in node.metadata.get(STEP, ()))
