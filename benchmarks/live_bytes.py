"""The bytes of live tensors on a CPU rank, as `torch.cuda.memory_allocated` has them for a GPU."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self
from unittest import mock

import torch
from torch import Tensor

from stretto.comm import gloo
from stretto.comm.mesh import Mesh
from stretto.config import TrainConfig
from stretto.data import Batch
from stretto.planning.facts import ModelFacts
from stretto.planning.kernels import kernels_of
from stretto.planning.plan import Plan, engine_options, model_options
from stretto.runtime.modes import DispatchMode
from stretto.training.engines import build_engine

_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)


class LiveBytes(DispatchMode):
    """Counts each storage from the operator that returns it until it is freed, by whichever thread.

    It looks into Stretto's operators, but not into torch's. The profiler would miss what Gloo's threads free.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, tuple[int, Any]] = {}  # by the storage's id, with the reference that watches it
        self.now = self.peak = 0

    @contextmanager
    def watching(self) -> Iterator[Self]:
        """The mode, and what no mode sees: exchanges on other threads, and storages that FSDP2 resizes."""
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
            resize(storage, size)
            self._count(storage)
            return storage

        with (
            _exchanges_on_this_thread(),
            mock.patch.object(torch.UntypedStorage, "resize_", counted_resize),
            self,
        ):
            yield self

    def count_existing(self) -> None:
        """Add the tensors that Python holds now, and their gradients."""
        gc.unfreeze()  # or the collector would not list what a job has frozen
        gc.collect()
        for x in gc.get_objects():
            if issubclass(type(x), Tensor):
                self._count_tensor(x)
                self._count_tensor(x.grad if x.is_leaf else None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(map(_is_plain, types)):  # a DTensor's operators come back as those of its local tensor
            return NotImplemented
        if op.namespace == "stretto":
            with self:
                return op.redispatch(_KERNEL, *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        for x in result if isinstance(result, list | tuple) else [result]:
            self._count_tensor(x)
        return result

    def _count_tensor(self, x: object) -> None:
        if isinstance(x, Tensor) and _is_plain(type(x)) and x.is_cpu:
            storage = (x._values() if x.is_sparse else x).untyped_storage()
            if storage.resizable():  # others wrap the host's own memory, such as that reserved for saving
                self._count(storage)

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        before, watcher = self.sizes.get(key) or (0, weakref.ref(storage, lambda _: self._forget(key)))
        self.sizes[key] = size, watcher
        self.now += size - before
        self.peak = max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        size, _ = self.sizes.pop(key)
        self.now -= size


def _is_plain(kind: type[Tensor]) -> bool:
    """Other tensors, such as DTensors and fake ones, have no memory of their own."""
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


class StepBytes(NamedTuple):
    before: int
    peak: int
    after: int

    @property
    def growth(self) -> int:
        return self.peak - self.before


def measure_step(config: TrainConfig, facts: ModelFacts, plan: Plan, mesh: Mesh) -> StepBytes:
    """This rank's bytes around one step of the job, with its weights and optimizer. Every rank calls it."""
    shape, seq_len = facts.blueprint.architecture, config.data.seq_len
    assert seq_len
    model = facts.blueprint.build(mesh.tp_group, **model_options(config, facts, plan))
    fill = facts.blueprint.start(model, 0)
    with kernels_of(plan), LiveBytes().watching() as live:
        engine = build_engine(model, fill, mesh, config.optim, **engine_options(plan))
        ids = torch.randint(shape.vocab_size, (plan.micro_batch, seq_len), generator=torch.Generator())
        batches = [Batch(ids, ids, torch.arange(0, ids.numel() + 1, seq_len))] * plan.micro_batches
        before = live.peak = live.now
        engine.accumulate(batches, 1 / ids.numel())
        engine.step(1e-3)
        found = StepBytes(before, live.peak, live.now)
    engine.release()
    return found


@contextmanager
def _exchanges_on_this_thread() -> Iterator[None]:
    """A dispatch mode sees one thread. As on a GPU, an exchange's buffers live from its start to its wait."""

    def in_turn(group: Any, send: Callable[[], None], finish: Callable[[], Any]) -> Callable[[], Any]:
        send()
        return finish

    with mock.patch.object(gloo, "in_background", in_turn):
        yield
