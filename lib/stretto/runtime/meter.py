"""Measures steps without making the host wait for the device."""

import resource
import time

import torch
from torch import Tensor

from stretto.runtime.host_limits import room_for_tensors


class Moment:
    """When the device gets through the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self.time, self.event = time.perf_counter(), None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record()

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits for this moment, and not for work that was queued after it."""
        if self.event is None or earlier.event is None:
            return self.time - earlier.time
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000


class Reading:
    """Scalars on their way to the host."""

    def __init__(self, start: Moment, *scalars: Tensor) -> None:
        values = torch.stack([scalar.float() for scalar in scalars])
        self.values = values.to("cpu", non_blocking=True)  # from a GPU, into pinned memory
        self.start, self.end = start, Moment(values.device)

    def take(self) -> list[float]:
        """The seconds since `start`, and then the scalars."""
        return [self.end.seconds_since(self.start), *self.values.tolist()]


def device_memory(device: torch.device) -> int:
    """In bytes: all of a GPU's, or what this rank's tensors can have of the machine's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return room_for_tensors()


def peak_memory(device: torch.device) -> int:
    """In bytes: what tensors took on a GPU, or the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
