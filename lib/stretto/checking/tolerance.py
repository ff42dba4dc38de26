"""When a result is wrong, and when it is only rounded.

A plain reference runs twice: in the job's own type, and in a wider one, whose result counts as exact. The
distance between the two is what honest rounding costs on these very values.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# A fast path may err by these multiples of the plain reference's error. A maximum is the noisier measure,
# and is there for gross faults in one place.
WHOLE, WORST_ROW = 2.5, 8.0
# On a few values the reference may be exact by luck, so the limit of a whole has this much more.
FLOORS = {torch.bfloat16: 2**-8, torch.float32: 1e-4}
CEILING = 0.5  # a broken reference must not excuse everything; zeros have an error of 1

type Results = dict[str, Tensor]


class Difference(NamedTuple):
    what: str
    error: float  # relative
    limit: float

    @property
    def ratio(self) -> float:
        """Above 1 is a failure, and so is any NaN."""
        ratio = self.error / self.limit
        return math.inf if math.isnan(ratio) else ratio


def worst(*differences: Difference) -> Difference:
    return max(differences, key=lambda difference: difference.ratio)


def telling_cap(cap: float | None) -> float | None:
    """A soft cap low enough to change ordinary values. A kernel could ignore a cap of 50 and pass."""
    return cap and min(cap, 2.0)


def wider(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float32 else torch.float32


def compare(what: str, fast: Tensor, plain: Tensor, exact: Tensor, floor: float) -> Iterator[Difference]:
    """Each tensor is judged alone, so that a small gradient cannot hide beside a large one.

    It is judged as a whole and row by row, so that one wrong token cannot hide among thousands.
    """
    if fast.shape != exact.shape:
        yield Difference(f"{what}, its shape", math.inf, floor)
    elif exact.numel():
        (whole, row), (plain_whole, plain_row) = _errors(fast, exact), _errors(plain, exact)
        chance = 1 + 4 / math.sqrt(exact.numel())  # few values say less about the size of an error
        yield Difference(what, whole, min(WHOLE * chance * plain_whole + floor, CEILING))
        yield Difference(f"{what}, worst row", row, WORST_ROW * plain_row + 4 * floor)


def compare_all(fast: Results, plain: Results, exact: Results, floor: float) -> Iterator[Difference]:
    for what in exact:
        yield from compare(what, fast[what], plain[what], exact[what], floor)


def compare_functions(
    fast: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    inputs: Results,
    grad: Tensor,
    floor: float | None = None,
) -> Iterator[Difference]:
    """Compare the outputs, and the gradient of each input when the output's is `grad`."""
    dtype = next(iter(inputs.values())).dtype
    # The fast path goes first, so that it cannot find the right answer in memory that it leaves unwritten.
    found = differentiate(fast, inputs, grad, dtype)
    plain, exact = (differentiate(reference, inputs, grad, each) for each in (dtype, wider(dtype)))
    return compare_all(found, plain, exact, floor or FLOORS[dtype])


def differentiate(
    function: Callable[..., Tensor], inputs: Results, grad: Tensor, dtype: torch.dtype
) -> Results:
    """The output and the gradients of `function`, given the values of `inputs` in that type."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs.values()]
    output = function(*leaves)
    grads = torch.autograd.grad(output, leaves, grad.to(output.dtype), allow_unused=True)
    named = {f"gradient of {name}": x for name, x in zip(inputs, grads, strict=True) if x is not None}
    return {"output": output.detach(), **named}


def _errors(found: Tensor, exact: Tensor) -> tuple[float, float]:
    """The relative error of the whole, and of the worst row. Small rows count as if of the usual size."""
    width = exact.shape[-1] if exact.dim() > 1 else 1
    errors, sizes = (
        torch.linalg.vector_norm(x.reshape(-1, width), dim=1).double() for x in (found - exact, exact)
    )
    usual = sizes.square().mean().sqrt().clamp(min=1e-30)
    return float(errors.square().mean().sqrt() / usual), float((errors / sizes.maximum(usual)).max())
