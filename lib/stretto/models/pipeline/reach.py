"""The objects that a user's modules can reach, through attributes, containers, closures and global names."""

import dataclasses
import enum
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from stretto.nn.builtin import is_builtin

_CONTAINERS = (dict, list, set, deque)
_KNOWN_PACKAGES = {"builtins", "torch", "stretto"}  # none of their state carries anything between sublayers
_ABSENT = object()


class Reach:
    """It follows the code of the packages that define `model`'s own classes, and of no library beyond."""

    def __init__(self, model: nn.Module) -> None:
        kinds = {kind for module in model.modules() for kind in type(module).__mro__}
        self.packages = {_package(kind) for kind in kinds} - _KNOWN_PACKAGES

    def walk(self, roots: Iterable[tuple[str, Any]]) -> dict[int, tuple[str, Any]]:
        """Each object by its id, with the last name on a shortest way to it."""
        found, pending = {}, deque(roots)
        while pending:
            name, value = pending.popleft()
            if id(value) not in found:
                found[id(value)] = name, value
                pending += [(key or name, child) for key, child in self._children(value)]
        return found

    def restorer(self, root: Any) -> Callable[[], None]:
        """A function that puts back what `root` can reach as it is now, but for the values of tensors."""
        undo: list[Callable[[], None]] = []
        for _, value in self.walk([("", root)]).values():
            if isinstance(value, _CONTAINERS):
                undo.append(functools.partial(_refill, value, _contents(value)))
            elif isinstance(value, CellType) and (held := _held_by(value)):
                undo.append(functools.partial(setattr, value, "cell_contents", *held))
            elif isinstance(value, type) and self._is_own(value):
                undo.append(functools.partial(_reset_class, value, dict(vars(value))))
            elif isinstance(value, FunctionType) and self._is_own(value):
                undo.append(functools.partial(value.__globals__.update, _globals_of(value)))

        def restore() -> None:
            for action in undo:
                action()

        return restore

    def _is_own(self, definition: Any) -> bool:
        return _package(definition) in self.packages

    def _children(self, value: Any) -> Iterable[tuple[str | None, Any]]:
        """With a name, if they have one of their own."""
        match value:
            case Mapping() if isinstance(value, dict) or _package(type(value)) == "builtins":  # a frozendict
                return [(key if isinstance(key, str) else None, child) for key, child in value.items()]
            case list() | set() | deque() | tuple():
                return [(None, child) for child in value]
            case CellType():
                return [(None, child) for child in _held_by(value)]
            case MethodType():
                return [("self", value.__self__), (None, value.__func__)]
            case functools.partial():
                return [(None, child) for child in (value.func, *value.args, *value.keywords.values())]
            case staticmethod() | classmethod():
                return [(None, value.__func__)]
            case FunctionType():
                cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
                names = _globals_of(value) if self._is_own(value) else {}
                return [*cells, *names.items(), (None, value.__defaults__)]
            case type():
                own = filter(self._is_own, value.__mro__)
                return [item for kind in own for item in [(None, kind), *_class_attributes(kind)]]
        if isinstance(value, nn.Module | SimpleNamespace) or self._is_own(type(value)):
            return [(None, getattr(value, "__dict__", None)), (None, type(value))]
        return []


def can_change(value: Any) -> bool:
    """Whether one sublayer could leave something in it for another."""
    if isinstance(value, nn.Module):
        return not is_builtin(value)
    if isinstance(value, (Tensor, *_CONTAINERS)):
        return True
    if callable(value) or isinstance(value, ModuleType | enum.Enum | logging.Logger):
        return False
    is_frozen = dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
    return hasattr(value, "__dict__") and not is_frozen and _package(type(value)) not in _KNOWN_PACKAGES


def _package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _class_attributes(kind: type) -> list[tuple[str, Any]]:
    """Its methods and its data, without what Python keeps there, such as its annotations."""
    return [
        (name, value)
        for name, value in vars(kind).items()
        if name[:2] != "__" or (callable(value) and not name.startswith("__annotate"))
    ]


def _globals_of(function: FunctionType) -> dict[str, Any]:
    return {
        name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__
    }


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _held_by(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # it is empty
        return [cell.cell_contents]
    return []


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: Any) -> None:
    def identities(items: Any) -> list[int]:
        return [*map(id, items), *map(id, items.values() if isinstance(items, dict) else ())]

    if identities(container) != identities(contents):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _reset_class(kind: type, before: Mapping[str, Any]) -> None:
    for name in vars(kind).keys() - before.keys():
        delattr(kind, name)
    for name, value in before.items():
        if vars(kind).get(name, _ABSENT) is not value:
            setattr(kind, name, value)
