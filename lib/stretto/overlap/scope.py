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
def step_scope(modules: tuple[nn.Module, ...], loans: Sequence[Loan]) -> Iterator[None]:
    outer = dict(vars(_thread))
    _thread.running, _thread.modules = True, modules
    try:
        with lent(loans):
            yield
    finally:
        vars(_thread).clear()
        vars(_thread).update(outer)


def is_step_running() -> bool:
    return getattr(_thread, "running", False)


def in_step(layer: nn.Module) -> bool:
    """Whether a step of its own is calling `layer`, so that the exchanges around it do its collectives."""
    if torch.compiler.is_compiling():  # code that looked at which layer it is could serve no other block
        return is_step_running()
    if is_step_running():
        modules = _thread.modules
    else:  # a checkpoint within a user's sublayer calls its layers again in backward, long after the step
        node = running_node()
        modules = () if node is None else node.metadata.get(STEP, ())
    return any(layer in module.modules() for module in reversed(modules))
