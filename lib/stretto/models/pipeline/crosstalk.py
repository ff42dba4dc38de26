"""Finds parts of a user's model that pass each other more than the residual stream.

In a pipeline the reader would run on another rank or at another time, and find nothing or another slice's
value. So each part that has a user's code is tried on a few tokens, on the meta device, once in forward order
and once in reverse. None may use what another has made or owns, and each must compute alike both times.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from stretto.models.inputs import Targets
from stretto.models.language_model import LanguageModel
from stretto.models.pipeline.parts import Part, is_replaced, parts_of
from stretto.models.pipeline.reach import Reach, can_change
from stretto.nn.builtin import has_builtin_equation, is_builtin
from stretto.overlap import Packing
from stretto.overlap.carried import TOKEN_IDS
from stretto.overlap.steps import Given, Runner
from stretto.runtime.modes import DispatchMode, tensors_in, with_tensors, written_arguments
from stretto.runtime.private import is_persistent

TOKENS = 8
LARGEST_STAND_IN = 1 << 24  # values of a tensor that is made up for an operation that needs real ones


def why_entangled(model: LanguageModel) -> str | None:
    """`model` can be cut into parts, lies on the meta device for one rank, and is of no use afterwards."""
    if is_builtin(model) or not getattr(model, "stretto_audit", True):
        return None
    model.train().decoder.inspect()
    parts, reach = parts_of(model), Reach(model)
    places = [place for place in range(len(parts)) if _code_of(model, parts, place)]
    restore, trials = reach.restorer(model), []
    for order in (places, places[::-1]):
        trials.append(trial := _Trial(model, parts))
        for place in order:
            trial.run(place)
        restore()  # the model's classes, and their globals, will serve the real one too
        if trial.faults:
            return trial.faults[0]
    first, second = trials
    for place in places:
        if first.traces[place] != second.traces[place]:
            return f"what {parts[place].name} computes depends on which other parts have run before it"
    return _why_unproven(model, parts, reach, first.failures)


def _code_of(model: LanguageModel, parts: Sequence[Part], place: int) -> list[Any]:
    """The modules and functions by which a part runs a user's code."""
    part = parts[place]
    code: list[Any] = [module for module in part.modules if not is_builtin(module)]
    if part.step:
        return (
            code
            if has_builtin_equation(part.step)
            else [*code, part.step.update, part.step.norm, part.step.post_norm]
        )
    method = "slice_loss" if place else "embed"
    return [*code, getattr(model, method)] if is_replaced(model, LanguageModel, method) else code


def _why_unproven(
    model: LanguageModel, parts: Sequence[Part], reach: Reach, failures: dict[int, Exception]
) -> str | None:
    """A part that could not be tried to its end must share nothing that can change."""
    if not failures:
        return None
    reached = []
    for place, part in enumerate(parts):
        found = reach.walk((type(root).__name__, root) for root in _code_of(model, parts, place))
        reached.append(found | {id(parameter): ("", parameter) for parameter in part.parameters()})
    for place, other in itertools.product(failures, range(len(parts))):
        own, cause = set(map(id, parts[place].parameters())), str(failures[place]).partition("\n")[0]
        for key, (name, value) in reached[place].items():
            if other != place and key in reached[other] and key not in own and can_change(value):
                return (
                    f"{parts[place].name} and {parts[other].name} share the {type(value).__name__} `{name}`, "
                    f"and the first cannot run on the meta device to show that it is only read ({cause})"
                )
    return None


class _Trial(DispatchMode):
    """Runs parts one after another, and follows what comes of each one's input and parameters."""

    supports_higher_order_operators = True

    def __init__(self, model: LanguageModel, parts: Sequence[Part]) -> None:
        super().__init__()
        self.model, self.parts, self.place = model, parts, 0
        self.faults: list[str] = []
        self.failures: dict[int, Exception] = {}
        self.traces: dict[int, list[str]] = {}  # the operations that depend on a part's input or parameters
        # These are by storage, so that a view counts as its tensor.
        self.names = {p.untyped_storage(): name for name, p in model.named_parameters()}
        self.makers = WeakIdKeyDictionary()
        self.own: set[Any] = set()  # the running part's parameters
        self.new: set[Any] = set()  # what it has allocated
        self.written: set[Any] = set()

    def run(self, place: int) -> None:
        part, before = self.parts[place], self._buffers()
        self.place, self.traces[place] = place, []
        self.own, self.new, self.written = {p.untyped_storage() for p in part.parameters()}, set(), set()
        call = self._call_of(place)
        try:
            with _same_random_numbers(), self:
                call()
        except Exception as error:  # a user's code may need real values, or a GPU
            self.failures[place] = error
        for (name, module), buffer in self._buffers().items():
            changed = buffer is not before.get((name, module)) or buffer.untyped_storage() in self.written
            if changed and [each for each in self.parts if module in each.all_modules()] != [part]:
                self.faults.append(f"{part.name} changes the buffer {name}, which is not its alone")

    def _call_of(self, place: int) -> Callable[[], object]:
        model, step, meta = self.model, self.parts[place].step, torch.device("meta")
        slices = Packing.of(1, TOKENS).cut([0, TOKENS], meta)
        ids = torch.empty(TOKENS, dtype=torch.long, device=meta)
        x = torch.empty(TOKENS, model.config.hidden_size, device=meta, requires_grad=True)
        received = tuple(
            ids if value == TOKEN_IDS else x.new_empty(TOKENS, *value.shape)
            for value in (step.reads if step else ())
            for _ in range(value.tensors)
        )
        for given in (ids, x, slices[0].positions, *received):
            self.makers[given.untyped_storage()] = place
        if step:
            return lambda: self._read(Runner()(step, x, None, slices[0], (), (), Given(received)))
        if place == 0:
            return lambda: self._read(model.embed(ids, slices).term)
        norm = model.decoder.norm or nn.Identity()
        return lambda: self._read(model.slice_loss(norm(x), Targets(ids, None), None))

    def _buffers(self) -> dict[tuple[str, nn.Module], Tensor]:
        """Those that a checkpoint takes from the rank that runs their module."""
        return {
            (f"{path}.{name}".lstrip("."), module): buffer
            for path, module in self.model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if is_persistent(module, name)
        }

    def _read(self, values: Any) -> bool:
        """Note a fault if any of the tensors is another part's. Returns whether any is a part's at all."""
        reader, storages = self.parts[self.place].name, [x.untyped_storage() for x in tensors_in(values)]
        for storage in storages:
            if storage in self.names and storage not in self.own:
                self.faults.append(
                    f"{reader} uses the parameter {self.names[storage]}, which is not in its modules"
                )
            elif self.makers.get(storage, self.place) != self.place and storage not in self.own:
                self.faults.append(
                    f"{reader} reads a tensor that {self.parts[self.makers[storage]].name} has left"
                )
        return any(storage in self.makers or storage in self.names for storage in storages)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = {x.untyped_storage() for x in tensors_in((args, kwargs))}
        if depends := self._read((args, kwargs)):
            self.traces[self.place].append(f"{op} {with_tensors(_shape_of, (args, kwargs))}")
        result = _on_meta(op, args, kwargs)
        made = {x.untyped_storage() for x in tensors_in(result)} - inputs
        written = (
            {x.untyped_storage() for x in written_arguments(op, args, kwargs)}
            if hasattr(op, "is_view")
            else set()
        )
        self.new |= made
        self.written |= written
        # A table that the first user builds from constants is the same on whichever rank that happens.
        for storage in made | written if depends else written - self.new:
            self.makers[storage] = self.place
        return result


def _shape_of(x: Tensor) -> Any:
    return x.shape


def _on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operation that needs values, as routing does, gets ones."""
    try:
        return op(*args, **kwargs)
    except (NotImplementedError, RuntimeError):
        if op.namespace != "aten" or any(x.numel() > LARGEST_STAND_IN for x in tensors_in((args, kwargs))):
            raise
    args, kwargs = with_tensors(
        lambda x: torch.ones_like(x, device="cpu") if x.is_meta else x, (args, kwargs)
    )
    result = op(*args, **kwargs)
    return result if "device" in kwargs else with_tensors(lambda x: x.to("meta"), result)


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(state)
