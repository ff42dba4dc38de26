"""Puts the simulated device under torch: it is told what each operation reads, writes and allocates."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stretto.comm import gloo
from stretto.runtime.modes import DispatchMode, written_arguments
from tests.streams.device import Device, Event, Race, Stream
from tests.streams.nccl import Nccl

aten = torch.ops.aten
# These take only the shape and type of their argument.
_READ_NOTHING = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


@contextlib.contextmanager
def simulated_streams(without=None, corrupt=False, check=True):
    """Within, Stretto takes a GPU's paths between ranks. Yields the `Device`, and with `check` raises `Race`.

    To plant a fault, name a function in `without`, such as "Link._on_stream.wait": its waits do nothing.
    With `corrupt`, a race also spoils the values, as it may on a GPU.
    """
    device = Device(without, corrupt)
    nccl = Nccl(device)
    with (
        _streams_in(torch.cpu, device),
        mock.patch.object(gloo, "is_gloo", lambda x, group: False),
        mock.patch.object(dist.Work, "wait", lambda work, timeout=None: nccl.wait(work)),
        mock.patch.object(Tensor, "record_stream", lambda x, stream: device.block_of(x).recorded.add(stream)),
        _Operations(device, nccl),
    ):
        yield device
    if check and device.races:
        raise Race("\n".join(list(dict.fromkeys(device.races))[:10]))


@contextlib.contextmanager
def as_cuda(device):
    """For code that copies between host and GPU: tensors say `is_cuda`, and memory can be pinned."""
    with _streams_in(torch.cuda, device), mock.patch.object(Tensor, "is_cuda", True), _Transfers(device):
        yield


def _streams_in(module, device):
    return mock.patch.multiple(
        module,
        Stream=lambda *_, **__: Stream(device, "a side stream"),
        Event=lambda **_: Event(device),
        current_stream=lambda *_: device.current,
        stream=device.on,
        synchronize=lambda *_: device.synchronize(),
    )


def _dense(nested):
    """The tensors in an operator's arguments or results. A sparse one counts as its indices and values."""
    if isinstance(nested, list | tuple):
        return [x for each in nested for x in _dense(each)]
    if not isinstance(nested, Tensor) or nested.is_meta:
        return []
    return [nested._indices(), nested._values()] if nested.is_sparse else [nested]


class _Operations(DispatchMode):
    def __init__(self, device, nccl):
        super().__init__()
        self.device, self.nccl = device, nccl

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        device, kwargs = self.device, kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        if op.namespace in ("c10d", "_c10d_functional"):
            arguments = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
            return (self.nccl.call if op.namespace == "c10d" else self.nccl.call_functional)(op, arguments)
        given = _dense((*args, *kwargs.values()))
        pinned = [device.block_of(x).pinned for x in given]
        transfers = op is aten.copy_.default and pinned[0] != pinned[1]
        stream = device.host if any(pinned) and not transfers else device.current
        reads = [] if op.overloadpacket in _READ_NOTHING else given
        writes = _dense(written_arguments(op, args, kwargs)) if op._schema.is_mutable else []
        device.launch(stream, str(op), reads, writes)
        if transfers and not any(args[2:]):  # a blocking copy
            stream.synchronize()
        result = op(*args, **kwargs)
        for x in _dense(result):
            if x.numel() and not device.knows(x):
                with device.on(stream):
                    device.allocate(x)
        return result


class _Transfers(TorchFunctionMode):
    """The calls that a build of torch for CPUs refuses, or that do not reach the dispatcher."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        device, kwargs = self.device, dict(kwargs or {})
        if kwargs.pop("pin_memory", False):
            return self._pinned(function(*args, **kwargs))
        if function is Tensor.pin_memory:
            return args[0] if device.block_of(args[0]).pinned else self._pinned(args[0].clone())
        if function is Tensor.to and kwargs.get("non_blocking"):
            copy = torch.empty_like(args[0])
            return (self._pinned(copy) if torch.device(args[1]).type == "cpu" else copy).copy_(args[0], True)
        if function in (Tensor.tolist, Tensor.numpy) and device.block_of(args[0]).pinned:
            device.launch(device.host, function.__name__, reads=args[:1])
        return function(*args, **kwargs)

    def _pinned(self, x):
        """Make `x` host memory, of which no stream knows yet."""
        block = self.device.block_of(x)
        block.pinned, block.uses = True, {}
        return x
