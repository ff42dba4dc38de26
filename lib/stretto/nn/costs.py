"""What steps cost, in multiply-adds over all ranks. Slices are cut and weight gradients paced by it."""

import math
from collections.abc import Iterable, Sequence
from functools import singledispatch
from typing import NamedTuple

from torch import nn

from stretto.nn.delta_net import GatedDeltaNet
from stretto.nn.linear import ParallelLinear, QKVParallelLinear
from stretto.nn.sublayers import Attention
from stretto.overlap import Slice
from stretto.overlap.balance import Turn
from stretto.overlap.steps import Step

# Times their forward. Attention's has five matmuls where that has two, and a recurrence runs again.
ATTENTION_BACKWARD, RECURRENCE_BACKWARD = 2.5, 3.0
# Shares of plain matmuls' rate, where they have not been measured.
ATTENTION_RATE, RECURRENCE_RATE = 0.5, 0.07


class Arithmetic(NamedTuple):
    matmuls: int = 0  # for each token
    trained: int = 0  # the same for the weights' gradients
    attention: int = 0  # for each query and each key that it sees
    recurrence: int = 0  # for each token, in reading and writing a state
    window: float = 0  # the most keys that a query sees

    @classmethod
    def of(cls, modules: Iterable[nn.Module], local: bool = False) -> "Arithmetic":
        """If `local`, it is this rank's share, with LoRA's matmuls."""
        return cls.total([_arithmetic(module, local) for module in modules])

    @classmethod
    def total(cls, costs: Iterable["Arithmetic"]) -> "Arithmetic":
        matmuls, trained, attention, recurrence, window = zip(cls(), *costs, strict=True)
        return cls(sum(matmuls), sum(trained), sum(attention), sum(recurrence), max(window))

    def turn(self, tokens: float, reach: float, recompute: str) -> Turn:
        """On a slice whose tokens would see half of `reach` keys on average, without a window."""
        attention = self.attention / ATTENTION_RATE * tokens * min(reach / 2, self.window)
        matmuls, recurrence = self.matmuls * tokens, self.recurrence / RECURRENCE_RATE * tokens
        forward = matmuls + attention + recurrence
        backward = matmuls + ATTENTION_BACKWARD * attention + RECURRENCE_BACKWARD * recurrence
        return Turn(forward, backward + (forward if recompute == "full" else 0), self.trained * tokens)


@singledispatch
def _arithmetic(module: nn.Module, local: bool) -> Arithmetic:
    """A module that does more than its children do registers its own."""
    return Arithmetic.of(module.children(), local)


@_arithmetic.register
def _of_linear(layer: ParallelLinear, local: bool) -> Arithmetic:
    if not local:
        trained = sum(matrix.size for matrix in layer.trained_matrices())
        return Arithmetic(layer.in_features * layer.out_features, trained)
    matrices = [parameter for parameter in layer.parameters(recurse=False) if parameter.dim() == 2]
    return Arithmetic(sum(m.numel() for m in matrices), sum(m.numel() for m in matrices if m.requires_grad))


@_arithmetic.register
def _of_qkv(layer: QKVParallelLinear, local: bool) -> Arithmetic:
    """Whichever sublayer has one is taken to attend with its results."""
    heads = layer.local_heads[0] if local else layer.heads
    return _of_linear(layer, local)._replace(attention=2 * heads * layer.head_size, window=math.inf)


@_arithmetic.register
def _of_attention(sublayer: Attention, local: bool) -> Arithmetic:
    return Arithmetic.of(sublayer.children(), local)._replace(window=sublayer.window or math.inf)


@_arithmetic.register
def _of_delta_net(sublayer: GatedDeltaNet, local: bool) -> Arithmetic:
    """A token reads the state for its key, writes to it, and reads it for its query."""
    values = sublayer.conv.widths[-1] if local else sublayer.value_heads * sublayer.value_size
    return Arithmetic.of(sublayer.children(), local)._replace(recurrence=3 * sublayer.key_size * values)


def horizon(
    costs: Sequence[Arithmetic],
    longest_flat: float | None = None,
    attention_rate: float = ATTENTION_RATE,
    recurrence_rate: float = RECURRENCE_RATE,
) -> float:
    """The row length at which attention that grows along a row takes as long as all other work.

    With a window of up to `longest_flat`, a token costs the same wherever it stands. By default that holds
    for all windows but the widest.
    """
    total = Arithmetic.total(costs)
    flat = [
        c for c in costs if (c.window < total.window if longest_flat is None else c.window <= longest_flat)
    ]
    growing = total.attention - sum(cost.attention for cost in flat)
    others = attention_rate * (total.matmuls + total.recurrence / recurrence_rate)
    others += sum(cost.attention * cost.window for cost in flat)
    return 2 * others / growing if growing else math.inf  # a query sees half of a row


def turns_of(steps: Sequence[Step], slices: Sequence[Slice], recompute: str) -> list[Turn]:
    """Each step on each slice, in the order of a forward pass."""
    costs = (Arithmetic.of(step.modules) for step in steps)
    return [cost.turn(len(slice), slice.reach, recompute) for cost in costs for slice in slices]
