"""What steps cost, in multiply-adds over all ranks. Slices are cut and weight gradients paced by it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from stretto.nn.linear import QKVParallelLinear, parallel_linears
from stretto.overlap import Slice
from stretto.overlap.balance import Turn
from stretto.overlap.steps import Step

ATTENTION_BACKWARD = 2.5  # times its forward: five matmuls where that has two
ATTENTION_RATE = 0.5  # of plain matmuls', where it has not been measured


class Arithmetic(NamedTuple):
    matmuls: int  # for each token
    trained: int  # the same for the weights' gradients
    attention: int  # for each query and each key that it sees

    @classmethod
    def of(cls, modules: Iterable[nn.Module]) -> "Arithmetic":
        layers = parallel_linears(modules)
        return cls(
            sum(layer.in_features * layer.out_features for layer in layers),
            sum(matrix.size for layer in layers for matrix in layer.trained_matrices()),
            sum(
                2 * layer.heads * layer.head_size for layer in layers if isinstance(layer, QKVParallelLinear)
            ),
        )

    def horizon(self, attention_rate: float = ATTENTION_RATE) -> float:
        """The row length at which attention takes as long as the matmuls. A query sees half of a row."""
        return 2 * self.matmuls * attention_rate / self.attention if self.attention else math.inf

    def turn(self, tokens: float, reach: float, recompute: str) -> Turn:
        """On a slice whose tokens see half of `reach` keys on average."""
        matmuls, attention = self.matmuls * tokens, self.attention / 2 / ATTENTION_RATE * tokens * reach
        forward, backward = matmuls + attention, matmuls + ATTENTION_BACKWARD * attention
        return Turn(forward, backward + (forward if recompute == "full" else 0), self.trained * tokens)


def turns_of(steps: Sequence[Step], slices: Sequence[Slice], recompute: str) -> list[Turn]:
    """Each step on each slice, in the order of a forward pass."""
    costs = (Arithmetic.of(step.modules) for step in steps)
    return [cost.turn(len(slice), slice.reach, recompute) for cost in costs for slice in slices]
