"""Finds out what depends on what, by running each operation again on changed copies of its inputs.

The user's code is called once, and computes what it always does. Indices, masks and control flow are those
of that real run, so a change spreads through arithmetic alone.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stretto.runtime.modes import DispatchMode, tensors_in, with_tensors, written_arguments


class Shadow:
    """One experiment: for some memory, the values that it would hold after a change."""

    def __init__(self) -> None:
        # For a storage, a flat copy of its values from some offset on. Views of one tensor so stay views.
        self.copies = WeakIdKeyDictionary()
        self.travelled = False  # whether the change reached a collective, beyond which it cannot be followed

    def of(self, x: Tensor) -> Tensor | None:
        """What `x` would be, if that may differ from what it is."""
        if not _is_plain(x) or (found := self.copies.get(x.untyped_storage())) is None:
            return None
        values, start = found
        offset = x.storage_offset() - start
        fits = values.dtype == x.dtype and 0 <= offset <= len(values) - _extent(x)
        return values.as_strided(x.shape, x.stride(), offset) if fits else None

    def branch(self, x: Tensor) -> Tensor:
        """The same, starting from the real values if need be, for the caller to change."""
        if self.of(x) is None:
            size = x.untyped_storage().nbytes() // x.element_size()
            # A parameter may be a small part of an engine's large buffer.
            start, size = (x.storage_offset(), _extent(x)) if x.is_leaf and x.requires_grad else (0, size)
            self.copies[x.untyped_storage()] = x.detach().as_strided((size,), (1,), start).clone(), start
        found = self.of(x)
        assert found is not None
        return found

    def forget(self, x: Tensor) -> None:
        if _is_plain(x):
            self.copies.pop(x.untyped_storage(), None)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The op's results here, or None where they are the real ones or cannot be had."""
        inputs = tensors_in((args, kwargs))
        if all(self.of(x) is None for x in inputs):
            return None
        written = [x for x in written_arguments(op, args, kwargs) if _is_plain(x)]
        self.travelled |= "c10d" in op.namespace
        if not self.travelled and kwargs.get("generator") is None:
            for x in written:
                self.branch(x)
            args, kwargs = with_tensors(lambda x: x if (copy := self.of(x)) is None else copy, (args, kwargs))
            gpus = list({x.device for x in inputs if x.is_cuda})
            # The real op then draws the same random numbers. Some ops refuse the changed values.
            with torch.random.fork_rng(gpus), contextlib.suppress(RuntimeError):
                return op(*args, **kwargs)
        for x in written:
            self.forget(x)
        return None

    def keep(self, real: Tensor, changed: Tensor) -> None:
        """Note one of an op's results."""
        if _is_plain(real) and real.shape == changed.shape and self.of(real) is None:
            self.branch(real).copy_(changed)


class Shadowing(DispatchMode):
    """Carries every shadow in `shadows` through the operations that run within."""

    def __init__(self, shadows: list[Shadow]) -> None:
        super().__init__()
        self.shadows, self.paused = shadows, False

    @contextlib.contextmanager
    def pausing(self) -> Any:
        """For looking at the shadows, which is no part of the experiment."""
        self.paused = True
        try:
            with torch.no_grad():
                yield
        finally:
            self.paused = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        shadows = [] if self.paused or op.is_view else self.shadows
        changed = [shadow.run(op, args, kwargs) for shadow in shadows]
        result = op(*args, **kwargs)
        for shadow, values in zip(shadows, changed, strict=True):
            for pair in zip(tensors_in(result), tensors_in(values), strict=False):
                shadow.keep(*pair)
        return result


def _is_plain(x: Tensor) -> bool:
    dense = x.layout == torch.strided and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    return dense and x.is_floating_point() and x.numel() > 0


def _extent(x: Tensor) -> int:
    """The values of its storage from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
