"""What it takes to watch torch's operations: private names, each pinned by a test."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode
as_plain_tensors = torch._C.DisableTorchFunctionSubclass


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(nested) if isinstance(leaf, Tensor)]


def with_tensors(replace: Callable[[Tensor], Tensor], nested: Any) -> Any:
    return _pytree.tree_map_only(Tensor, replace, nested)


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an operator changes in place."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    written = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    undeclared = ["running_mean", "running_var"]  # by batch norm
    return tensors_in([given.get(name) for name in (*written, *undeclared)])
