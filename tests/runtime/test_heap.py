import ctypes
import gc

import torch

from stretto.runtime.heap import suit_heap_to, with_short_collections


def test_the_heap_is_frozen_only_while_steps_run():
    frozen = {step: gc.get_freeze_count() for step in with_short_collections(iter([4, 5]))}
    assert list(frozen) == [4, 5]
    assert min(frozen.values()) > 0 == gc.get_freeze_count()


def test_a_job_that_is_short_of_room_gives_freed_tensors_back():
    def mapped_beside_a_tensor(room):
        suit_heap_to(peak=10, passing=5, room=room)
        before = _mallinfo().mapped_bytes
        # More than the heap has free, so that it must either grow or map them.
        tensors = [torch.empty(2**24, dtype=torch.uint8) for _ in range(_mallinfo().free_bytes // 2**24 + 1)]
        return (_mallinfo().mapped_bytes - before) / tensors[0].nbytes

    assert mapped_beside_a_tensor(room=20) >= 1 > mapped_beside_a_tensor(room=25)


class _Statistics(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped_bytes e f g free_bytes h".split()]  # noqa: SIM905


def _mallinfo():
    function = ctypes.CDLL(None).mallinfo2
    function.restype = _Statistics
    return function()
