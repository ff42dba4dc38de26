"""What steps cost, in multiply-adds over all ranks. Slices are cut and weight gradients paced by it."""

import math
from collections.abc import Iterable, Sequence

from torch import nn

from stretto.nn.linear import QKVParallelLinear, parallel_linears
from stretto.overlap import Slice
from stretto.overlap.balance import Turn
from stretto.overlap.steps import Step

ATTENTION_BACKWARD = 2.5  # times its forward: five matmuls where that has two


def _matmuls(modules: Iterable[nn.Module]) -> int:
    """For each token."""
    return sum(layer.in_features * layer.out_features for layer in parallel_linears(modules))


def _attention(modules: Iterable[nn.Module]) -> int:
    """For each token, and each token of its row.

    Two matmuls on half of the row make one for each query feature. That counts twice, because attention
    kernels reach about half the rate of plain matmuls.
    """
    layers = (layer for layer in parallel_linears(modules) if isinstance(layer, QKVParallelLinear))
    return 2 * sum(layer.heads * layer.head_size for layer in layers)


def horizon(blocks: nn.Module) -> float:
    """The length at which causal attention costs as much as the matmuls."""
    attention = _attention([blocks])
    return _matmuls([blocks]) / attention if attention else math.inf


def turns_of(steps: Sequence[Step], slices: Sequence[Slice], recompute: str) -> list[Turn]:
    """Each step on each slice, in the order of a forward pass."""
    turns = []
    for step in steps:
        weights, mixing = _matmuls(step.modules), _attention(step.modules)
        trained = sum(m.size for layer in parallel_linears(step.modules) for m in layer.trained_matrices())
        for slice in slices:
            matmuls, attention = weights * len(slice), mixing * len(slice) * slice.reach
            forward, backward = matmuls + attention, matmuls + ATTENTION_BACKWARD * attention
            turns.append(
                Turn(forward, backward + (forward if recompute == "full" else 0), trained * len(slice))
            )
    return turns
