"""A value that is still spread over the ranks as terms of a sum."""

from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from stretto.errors import StrettoError

_TOO_EARLY = (
    "Inside a block, RowParallelLinear returns one rank's term of a sum, which the block completes later. "
    "It can be added to another such term or scaled by what all ranks share (term * factor); "
    "move anything else before that layer."
)


class Partial(NamedTuple):
    """This rank's `term [tokens, hidden]`. Not a tensor, so only what commutes with the sum is possible.

    It is a tuple so that the hooks of FSDP2 and DeepSpeed find the tensor inside.
    """

    term: Tensor

    def __add__(self, other: Any) -> "Partial":
        if not isinstance(other, Partial):
            raise StrettoError(_TOO_EARLY)
        return Partial(self.term + other.term)

    def __mul__(self, factor: Any) -> "Partial":
        if isinstance(factor, Partial):
            raise StrettoError(_TOO_EARLY)
        return Partial(self.term * factor)

    def __radd__(self, other: Any) -> "Partial":
        return self + other

    def __rmul__(self, factor: Any) -> "Partial":
        return self * factor

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise StrettoError(_TOO_EARLY)
