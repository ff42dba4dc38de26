"""Where ProcessGroupNCCL runs each transfer, and how it keeps the tensors allocated.

    call                    stream                                      its tensors are
    blocking collective     the current one                             not held
    async or functional     the group's own, after the current one      held until the wait
    send or receive         one for each peer, after the current one    given to `record_stream`

A wait holds up the current stream, and never the host. NCCL also runs a group's collectives in the order of
their launch, on whatever streams; the simulation does not let code rely on that.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist

from stretto.runtime.modes import tensors_in, with_tensors
from tests.streams.device import Event, Stream, callers

_work_wait = dist.Work.wait
_wait_tensor = torch.ops._c10d_functional.wait_tensor.default


class _Flight(NamedTuple):
    done: Event
    held: list


class Nccl:
    def __init__(self, device):
        self.device = device
        self.streams = {}
        self.flying = {}  # by the work's handle, or by the block of a functional collective's result

    def call(self, op, arguments):
        """An operator of `c10d`, as the functions of `torch.distributed` call them."""
        group = dist.ProcessGroup.unbox(arguments["process_group"]).group_name
        if op is torch.ops.c10d.send.default or op is torch.ops.c10d.recv_.default:
            return self._point_to_point(op, arguments, group)
        reads, writes = (
            tensors_in([value for name, value in arguments.items() if not name.startswith(other)])
            for other in ("output", "input")
        )
        result, work = _run_on_copies(op, arguments, writes)
        if arguments.get("async_op", True):
            self.flying[work] = _Flight(self._launch(group, op, reads, writes).record_event(), reads + writes)
        else:
            self.device.launch(self.device.current, str(op), reads, writes)
        return result

    def call_functional(self, op, arguments):
        if op is _wait_tensor:
            self._land(self.device.block_of(arguments["tensor"]))
            return arguments["tensor"]
        x = arguments["input"]
        result = _wait_tensor(op(**with_tensors(torch.clone, arguments))).clone()
        # An all-reduce works in place on a copy, which the current stream makes.
        copied = op is torch.ops._c10d_functional.all_reduce.default
        self.device.launch(self.device.current, str(op), [x] if copied else [])
        self.device.allocate(result)
        reads = [] if copied else [x]
        done = self._launch(arguments["group_name"], op, reads, [result]).record_event()
        self.flying[self.device.block_of(result)] = _Flight(done, [*reads, result])
        return result

    def wait(self, work):
        """Stands in for `Work.wait`."""
        self._land(work)
        return True

    def _point_to_point(self, op, arguments, group):
        """Gloo's message really is in flight until the wait, or two ranks could not swap tensors."""
        tensors, sends = arguments["tensors"], "dst" in arguments
        if arguments["tag"]:
            self.device.races.append(f"tag: NCCL ignores that of {op} in {next(callers())}")
        peer = f"{group} and rank {arguments['dst' if sends else 'src']}"
        stream = self._launch(peer, op, *((tensors, []) if sends else ([], tensors)))
        for x in tensors:
            self.device.block_of(x).recorded.add(stream)
        result = op(**arguments)
        self.flying[dist.Work.unbox(result)] = _Flight(stream.record_event(), [])
        return result

    def _launch(self, key, op, reads, writes):
        if key not in self.streams:
            self.streams[key] = Stream(self.device, f"NCCL's stream for group {key}")
        stream = self.streams[key]
        stream.clock |= self.device.current.clock
        self.device.launch(stream, str(op), reads, writes)
        return stream

    def _land(self, key):
        if flight := self.flying.pop(key, None):
            if not flight.held:
                _work_wait(key)
            flight.done.wait()


def _run_on_copies(op, arguments, writes):
    """Gloo holds on to its tensors, which would hide the moment at which they are freed."""
    copies = {id(x): x.clone() for x in tensors_in(arguments)}
    result = op(**with_tensors(lambda x: copies[id(x)], arguments))
    work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    _work_wait(work)
    for x in writes:
        x.data.copy_(copies[id(x)])
    return result, work
