"""Finds out what depends on what, by running each operation again on changed copies of its inputs.

The user's code is called once, and computes what it always does. Indices, masks and control flow are those
of that real run, so a change spreads through arithmetic alone.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from stretto.runtime.modes import DispatchMode, tensors_in, with_tensors, written_arguments

# These read no values, or stop a GPU on values that they were not meant for.
_UNFOLLOWED = re.compile(
    r"empty|_like|::new_|multinomial|bernoulli|binomial|poisson|normal|cross_entropy|assert"
)


@dataclass
class _Copy:
    """Some bytes of a storage, as they would be after a change."""

    values: Tensor
    start: int
    checksum: int = 0  # of the real bytes, when an op last wrote them


class Shadow:
    """One experiment: for some memory, the values that it would hold after a change."""

    def __init__(self) -> None:
        self.copies = WeakIdKeyDictionary()  # by storage, so that views of one tensor stay views
        self.travelled = False  # whether the change reached a collective, beyond which it cannot be followed

    def of(self, x: Tensor) -> Tensor | None:
        """What `x` would be, if that may differ from what it is."""
        if not _is_plain(x) or (copy := self.copies.get(x.untyped_storage())) is None:
            return None
        first, size = _bytes_of(x)
        if not 0 <= first - copy.start <= len(copy.values) - size:
            return None
        if copy.checksum != _checksum(x, copy):  # a kernel has written there, past torch's dispatcher
            self.forget(x)
            return None
        return x.new_empty(0).set_(
            copy.values.untyped_storage(), (first - copy.start) // x.element_size(), x.shape, x.stride()
        )

    def branch(self, x: Tensor) -> Tensor:
        """The same, starting from the real values if need be, for the caller to change."""
        if self.of(x) is None:
            # A parameter may be a small part of an engine's large buffer.
            start, size = _bytes_of(x) if isinstance(x, nn.Parameter) else (0, x.untyped_storage().nbytes())
            self.copies[x.untyped_storage()] = _Copy(_real_bytes(x, start, size).clone(), start)
            self.note_write(x)
        found = self.of(x)
        assert found is not None
        return found

    def forget(self, x: Tensor) -> None:
        if _is_plain(x):
            self.copies.pop(x.untyped_storage(), None)

    def note_write(self, x: Tensor) -> None:
        if _is_plain(x) and (copy := self.copies.get(x.untyped_storage())):
            copy.checksum = _checksum(x, copy)

    def run(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        """The op's results here, or None where they are the real ones or cannot be had."""
        inputs = tensors_in((args, kwargs))
        if all(self.of(x) is None for x in inputs):
            return None
        self.travelled |= "c10d" in op.namespace
        repeatable = all(map(_is_plain, written)) and kwargs.get("generator") is None
        if repeatable and not self.travelled and not _UNFOLLOWED.search(op.name()):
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

    supports_higher_order_operators = True  # such as FlexAttention, which no shadow follows

    def __init__(self, shadows: list[Shadow]) -> None:
        super().__init__()
        self.shadows, self.paused = shadows, False

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """For looking at the shadows, which is no part of the experiment."""
        outer, self.paused = self.paused, True
        try:
            with torch.no_grad():
                yield
        finally:
            self.paused = outer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or getattr(op, "is_view", True):
            return op(*args, **kwargs)
        written = written_arguments(op, args, kwargs)
        changed = [shadow.run(op, args, kwargs, written) for shadow in self.shadows]
        result = op(*args, **kwargs)
        for shadow, values in zip(self.shadows, changed, strict=True):
            for x in written:
                shadow.note_write(x)
            for pair in zip(tensors_in(result), tensors_in(values), strict=False):
                shadow.keep(*pair)
        return result


def _is_plain(x: Tensor) -> bool:
    """Whether its values are real or complex numbers that lie in its storage as they are."""
    dense = x.layout == torch.strided and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    numbers = x.is_floating_point() or x.is_complex()
    return dense and numbers and x.numel() > 0 and not (x.is_conj() or x.is_neg())


def _bytes_of(x: Tensor) -> tuple[int, int]:
    """Where a tensor starts in its storage, and how far it reaches from there."""
    values = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return int(x.storage_offset()) * x.element_size(), values * x.element_size()


def _real_bytes(x: Tensor, start: int, size: int) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage(), start, (size,), (1,))


def _checksum(x: Tensor, copy: _Copy) -> int:
    real = _real_bytes(x, copy.start, len(copy.values))
    # In the bytes' own type, which wraps around, the sum needs no wider copy of them.
    words = real[: len(real) - len(real) % 4].view(torch.int32) if copy.start % 4 == 0 else real
    return int(words.sum(dtype=words.dtype))
