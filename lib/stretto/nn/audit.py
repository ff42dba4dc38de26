"""Checks, on one real call, that a user's sublayer gives the same result however it is sliced and sharded.

Four experiments run beside the call, as shadows:

    change                                  which must not reach
    some of the tokens                      any other token, except through the context
    the first half of the local features    the last local feature
    an ordinary parameter's two ends        only the two ends of the local features
    a scan's inputs in earlier documents    its outputs in the slice's last document
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stretto.comm import Group, Partial
from stretto.nn.escapes import Collecting, confine
from stretto.nn.linear import ColumnParallelLinear, parallel_linears
from stretto.nn.shadow import Shadow, Shadowing
from stretto.nn.sharding import ShardedModule
from stretto.overlap import Context
from stretto.overlap.slices import Recurrence, by_token
from stretto.overlap.steps import Step, result_of
from stretto.runtime.modes import with_tensors
from stretto.runtime.private import next_node_number

_MIXES_TOKENS = (
    "A sublayer mixes tokens without its context, as a convolution or a batch norm does, so its result "
    "would depend on the slices. Take (x, context), and use context.extend, context.attend or context.scan."
)
_SCAN_LOOKS_AHEAD = (
    "The recurrence of context.scan lets a token change an earlier one, so its result would depend on the "
    "slices. It must go forward through the tokens."
)
_SCAN_LEAKS = (
    "The recurrence of context.scan lets one document change the next. "
    "It must start from a fresh state wherever the position is 0."
)
_MIXES_FEATURES = (
    "A sublayer mixes all of a rank's local features, as a norm or a softmax across them does, so its result "
    "would depend on the number of ranks. Move that before the column-parallel layer, or apply it to each "
    "head alike. If those features are one head, or fused matrices, tell the layer: unit= or parts=."
)
_LOCAL_PARAMETER = (
    "The parameter {} is sized by a rank's local features, but an ordinary parameter is the same on every "
    "rank. Put it before the column-parallel layer, or apply it to each head alike and give the layer unit=."
)
_LOCAL_LOSS = (
    "context.add_loss got a value that is made from this rank's local features. "
    "Pass Partial(value), so that the ranks' terms are summed."
)


class Audit:
    """`step` computes what the given step does. Its first call fills `faults` and `weights`."""

    def __init__(self, step: Step, group: Group, sliced: bool) -> None:
        self.original, self.sharded, self.sliced = step, group.size > 1, sliced
        self.faults: list[str] = []
        self.weights: set[Tensor] = set()  # the sharded ones that were used
        self.done = False

    @property
    def step(self) -> Step:
        return self.original._replace(norm=None, update=self._update, post_norm=None)

    def _update(self, x: Tensor, context: Context) -> Partial:
        if self.done:  # a recomputation
            return Partial(result_of(self.original, x, context))
        self.done, first_node = True, next_node_number()
        x, watch = x.view_as(x), _Watch(self.faults, self.weights)
        watched = _WatchedContext(context, watch)
        watched.received = context.received
        with ExitStack() as stack:
            watch.change_tokens(x)
            if self.sharded:
                watch.hook_into(self.original.modules, stack)
            # Or a function that the user has compiled would give up for good, on meeting the shadows.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            collecting = stack.enter_context(Collecting())
            stack.enter_context(watch.mode)
            y = result_of(self.original, x, watched)
        for value in (y, *watched.handed):
            watch.check_tokens(value)
        # A scan may mix a slice's own tokens directly, and add what `extend` tells of the earlier ones.
        if self.sliced and watch.mixes_tokens and not watched.reads_earlier_tokens:
            self.faults.append(_MIXES_TOKENS)
        if any(watch.is_local(loss) for loss in watched.losses):
            self.faults.append(_LOCAL_LOSS)
        for name in ("present", "losses", "loss_terms", "handed"):  # fresh views, as these may leave the step
            setattr(context, name, with_tensors(lambda value: value.view_as(value), getattr(watched, name)))
        y = y.view_as(y)
        if self.sharded:
            confine([x, *collecting.made], first_node)
        return Partial(y)


class _Watch:
    """The experiments of one call."""

    def __init__(self, faults: list[str], weights: set[Tensor]) -> None:
        self.faults, self.weights = faults, weights
        self.tokens, self.features = Shadow(), Shadow()
        self.mixes_tokens = False
        self.ends: dict[str, tuple[Shadow, Shadow]] = {}  # by parameter, for its first value and its last
        self.mode = Shadowing([self.tokens, self.features])
        self.units = math.inf  # the fewest that a column-parallel layer of this sublayer has on this rank

    def change_tokens(self, x: Tensor) -> None:
        if x.numel():
            with self.mode.pausing():
                self.tokens.forget(x)
                _disturb(self.tokens.branch(x)[_middle(x)])

    def check_tokens(self, x: Tensor) -> None:
        with self.mode.pausing():
            if (changed := self.tokens.of(x)) is not None and x.dim():
                middle = _middle(x)
                if any(
                    _differ(x[part], changed[part], x)
                    for part in (slice(middle.start), slice(middle.stop, None))
                ):
                    self.mixes_tokens = True

    def check_order(self, x: Tensor) -> None:
        with self.mode.pausing():
            if (changed := self.tokens.of(x)) is not None and not self.mixes_tokens:
                before = slice(_middle(x).start)
                if _differ(x[before], changed[before], x):
                    self.faults.append(_SCAN_LOOKS_AHEAD)

    def check_restart(
        self, scan: Callable[[], Tensor], positions: Tensor, inputs: Sequence[Tensor]
    ) -> Tensor:
        """Run `scan`. A change of its inputs before the slice's last document must not reach that."""
        shadow = Shadow()
        with self.mode.pausing():
            start = max(len(positions) - 1 - int(positions[-1]), 0)
            for x in (x for x in inputs if x.is_floating_point() and all(x.stride()) and x[:start].numel()):
                shadow.branch(x)[:start] = x[:start] / 2  # gently, so that a gate stays in its range
        self.mode.shadows.append(shadow)
        found = scan()
        self.mode.shadows.remove(shadow)
        with self.mode.pausing():
            if (changed := shadow.of(found)) is not None and _differ(found[start:], changed[start:], found):
                self.faults.append(_SCAN_LEAKS)
        return found

    def is_local(self, x: Tensor) -> bool:
        return self.features.of(x) is not None and not self.features.travelled

    def hook_into(self, modules: tuple[nn.Module, ...], stack: ExitStack) -> None:
        """Last in and first out, so that the hooks find the weights that FSDP2 or ZeRO-3 lend."""
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(self._change_parameters))
        for layer in dict.fromkeys(parallel_linears(modules)):
            if isinstance(layer, ColumnParallelLinear):
                stack.enter_context(layer.register_forward_hook(self._change_features, prepend=True))
            else:
                stack.enter_context(layer.register_forward_hook(self._check_features, prepend=True))

    def _change_parameters(self, sublayer: nn.Module, arguments: Any) -> None:
        self.units = math.inf
        for name, parameter in _ordinary_parameters(sublayer).items():
            self.ends[name] = ends = Shadow(), Shadow()
            self.mode.shadows += ends
            with self.mode.pausing():  # NaN shows even through a weight or an activation of zero
                for shadow, end in zip(ends, (0, -1), strict=True):
                    shadow.branch(parameter)[(end,) * parameter.dim()] = math.nan

    def _change_features(self, layer: Any, arguments: Any, output: Any) -> None:
        self.weights.update(layer.sharded_parameters())
        widths = [len(span) for span in layer.spans[layer.group.rank]]
        self.units = min(self.units, math.ceil(widths[0] / layer.unit))
        with self.mode.pausing():
            whole = output if isinstance(output, tuple) else (output,)
            for x in (x for x in whole if x.numel()):
                self.features.forget(x)
                for shadow in (shadow for ends in self.ends.values() for shadow in ends):
                    shadow.forget(x)  # what comes before this layer reaches all features, and rightly
            for x in (x for x in whole if x.numel()):
                changed = self.features.branch(x)
                parts = [changed.flatten(-2)] if isinstance(output, tuple) else changed.split(widths, -1)
                for part in parts:
                    _disturb(part[..., : math.ceil(part.shape[-1] / layer.unit) // 2 * layer.unit])

    def _check_features(self, layer: Any, arguments: Any, output: Any) -> None:
        self.weights.update(layer.sharded_parameters())
        if not arguments or self.features.travelled:  # a sublayer with collectives of its own may mix
            return
        with self.mode.pausing():
            x = arguments[0]
            if (changed := self.features.of(x)) is not None and _differ(x[..., -1], changed[..., -1], x):
                self.faults.append(_MIXES_FEATURES)
            for name, ends in self.ends.items():
                first, last = (_features_reached(x, shadow) for shadow in ends)
                if self.units > 1 and first and last and max(first) < min(last):
                    self.faults.append(_LOCAL_PARAMETER.format(name))


class _WatchedContext(Context):
    def __init__(self, context: Context, watch: _Watch) -> None:
        super().__init__(context.slice, context.past)
        self.watch = watch
        self.attentions = 0

    @property
    def reads_earlier_tokens(self) -> bool:
        """Whether the sublayer has called `extend` itself. Attention calls it for keys and for values."""
        return len(by_token(self.present)) > 2 * self.attentions

    def _scan(self, recurrence: Recurrence, initial: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """What goes in must not be mixed yet, and a change must reach only the rest of its documents."""
        for x in inputs:
            self.watch.check_tokens(x)
        scan = functools.partial(super()._scan, recurrence, initial, inputs)
        found = self.watch.check_restart(scan, self.positions, inputs)
        self.watch.check_order(found)
        self.watch.change_tokens(found)
        return found

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
        """What goes in must not be mixed yet, and what comes out is mixed in the right way."""
        self.attentions += 1
        for x in (q, k, v):
            self.watch.check_tokens(x)
        found = super()._attend(q, k, v, *options)
        self.watch.change_tokens(found)
        if k.shape[1] == 1:  # all local features belong together, whatever unit the layers were told
            self.watch.features.forget(found)
            self.watch.units = 1
        return found


def _ordinary_parameters(sublayer: nn.Module) -> dict[str, nn.Parameter]:
    """Those that could have been sized by local features."""
    if not parallel_linears([sublayer]):
        return {}
    return {
        name: parameter
        for path, module in sublayer.named_modules()
        if not isinstance(module, ShardedModule)
        for name, parameter in module.named_parameters(path, recurse=False)
        if type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.numel() > 1
    }


def _middle(x: Tensor) -> slice:
    """Tokens with others on both sides, as far as there are any."""
    return slice(len(x) // 3, max(2 * len(x) // 3, 1))


def _disturb(x: Tensor) -> None:
    if x.numel():
        x.mul_(-2).add_(x.abs().mean() + 0.1)


def _differ(real: Tensor, changed: Tensor, whole: Tensor) -> bool:
    """By more than a kernel could that adds in no fixed order."""
    tolerance = max(4 * torch.finfo(real.dtype).eps, 1e-4) * whole.abs().max()
    return bool(((real - changed).abs() > tolerance).any())


def _features_reached(x: Tensor, shadow: Shadow) -> list[int]:
    if (changed := shadow.of(x)) is None:
        return []
    return (changed.isnan() & ~x.isnan()).reshape(-1, x.shape[-1]).any(0).nonzero()[:, 0].tolist()
