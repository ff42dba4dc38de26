"""Streams and events with vector clocks, and the caching allocator's rules for reusing memory."""

import contextlib
import itertools
import math
import sys
import weakref
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

_NOT_CALLERS = (str(Path(torch.__file__).parent), contextlib.__file__)
_SIMULATOR = {str(Path(__file__).with_name(f"{name}.py")) for name in ("device", "nccl", "simulation")}


class Race(AssertionError):
    pass


def callers():
    """The functions that led here, innermost first, leaving out torch's and the simulator's."""
    frame = sys._getframe()
    while frame := frame.f_back:
        code = frame.f_code
        if code.co_filename not in _SIMULATOR and not code.co_filename.startswith(_NOT_CALLERS):
            yield code.co_qualname.replace(".<locals>", "").replace(".<listcomp>", "")


class Stream:
    """`clock[s]` counts the operations of stream s that end before this stream's next one begins."""

    def __init__(self, device, name):
        self.device, self.name, self.clock = device, name, Counter()
        self.last = None
        self.freed = []  # other streams' uses of the blocks that are back in this stream's pool
        device.streams.append(self)

    def follows(self, use):
        return max(self.clock[use.stream], self.device.host.clock[use.stream]) >= use.number

    def record_event(self):
        event = Event(self.device)
        event.record(self)
        return event

    def wait_event(self, event):
        if self.device.heeds_wait():
            self.clock |= event.clock

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.device.host.wait_stream(self)


class Event:
    def __init__(self, device):
        self.device, self.clock = device, Counter()  # until it is recorded, a wait for it does nothing

    def record(self, stream=None):
        self.clock = (stream or self.device.current).clock.copy()

    def wait(self, stream=None):
        (stream or self.device.current).wait_event(self)

    def synchronize(self):
        self.wait(self.device.host)

    def elapsed_time(self, end):
        return 1.0


class Use(NamedTuple):
    """One operation on one stream."""

    stream: Stream
    number: int
    op: str
    caller: str

    def __str__(self):
        return f"{self.op} in {self.caller} on {self.stream.name}"


class Block:
    """The memory of one storage."""

    def __init__(self, owner):
        self.owner = owner  # the stream that allocated it
        self.pinned = False
        self.recorded = set()  # by `record_stream`
        self.uses = {}  # the latest for each (stream, writes, first byte, end byte)


class Device:
    """`without` names a wait to leave out. With `corrupt`, a read that races with a write finds NaN."""

    def __init__(self, without=None, corrupt=False):
        self.without, self.corrupt = without, corrupt
        self.streams, self.blocks = [], {}
        self.host = Stream(self, "the host")
        self.current = self.main = Stream(self, "the main stream")
        self.waits = set()  # the name of each that was met: its function and that function's caller
        self.races = []

    @contextlib.contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def heeds_wait(self):
        name = " < ".join(itertools.islice(callers(), 2))
        self.waits.add(name)
        return not (self.without and self.without in name)

    def synchronize(self):
        if self.heeds_wait():
            for stream in self.streams:
                self.host.clock |= stream.clock

    def launch(self, stream, op, reads=(), writes=()):
        stream.clock[stream] += 1
        stream.last = use = Use(stream, stream.clock[stream], op, next(callers()))
        for tensors, writing in ((reads, False), (writes, True)):
            for x in tensors:
                if x.numel():
                    self._access(use, x, writing)

    def allocate(self, x):
        """Make `x` new memory of the current stream. At worst it is any block that is back in its pool.

        The allocator waits only for the streams that `record_stream` has named.
        """
        stream = self.current
        for use in stream.freed:
            if not stream.follows(use):
                self.races.append(f"early reuse: {stream.last} may be given memory that {use} still uses")
        stream.freed.clear()
        self.block_of(x, stream).uses[stream, True, 0, math.inf] = stream.last

    def block_of(self, x, owner=None):
        """What was made before the simulation belongs to the main stream."""
        storage = x.untyped_storage()
        if id(storage) not in self.blocks:
            self.blocks[id(storage)] = Block(owner or self.main)
            weakref.finalize(storage, self._free, id(storage))
        return self.blocks[id(storage)]

    def knows(self, x):
        return id(x.untyped_storage()) in self.blocks

    def require_joined(self):
        """The capture of a CUDA graph fails unless every stream's work has rejoined the current stream."""
        for stream in self.streams:
            if stream is not self.host and stream.last and not self.current.follows(stream.last):
                self.races.append(f"not joined: nothing waits for {stream.last}")

    def _access(self, use, x, writing):
        block, first = self.block_of(x), x.storage_offset() * x.itemsize
        end = (
            first
            + (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))) * x.itemsize
        )
        for (_, wrote, other_first, other_end), other in block.uses.items():
            if (
                (writing or wrote)
                and first < other_end
                and other_first < end
                and not use.stream.follows(other)
            ):
                verb, other_verb = ("writes" if w else "reads" for w in (writing, wrote))
                self.races.append(f"race: {use} {verb} what {other} {other_verb}")
                if self.corrupt and wrote and x.is_floating_point():
                    x.data.fill_(math.nan)
        block.uses[use.stream, writing, first, end] = use

    def _free(self, key):
        block = self.blocks.pop(key)
        if not block.pinned:  # the allocator of pinned memory waits for the copies by itself
            block.owner.freed += [use for use in block.uses.values() if use.stream not in block.recorded]
