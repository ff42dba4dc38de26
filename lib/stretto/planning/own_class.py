"""Imports and builds the class that `model._target_` names."""

import pkgutil
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from stretto.errors import StrettoError
from stretto.models.config import GPTConfig
from stretto.models.language_model import LanguageModel
from stretto.runtime.signatures import signature_of


def import_class(target: str) -> type[nn.Module]:
    try:
        kind = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise StrettoError(
            f"model._target_={target} cannot be imported ({error}). "
            "Write it as module.Class, with the module in this folder or on PYTHONPATH."
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise StrettoError(f"model._target_={target} is not a subclass of torch.nn.Module. Name one that is.")
    return kind


def build_own(
    target: str, shape: GPTConfig, group: ProcessGroup | None, options: dict[str, Any], args: dict[str, Any]
) -> nn.Module:
    kind = import_class(target)
    signature = signature_of(kind)
    # A class gets the options that it names. Any other is passed only if it differs from the layers'
    # default, so a class needs to name just those that its jobs use.
    named = signature.parameters.keys() - args.keys()
    defaults = {name: each.default for name, each in signature_of(LanguageModel).parameters.items()}
    defaults["slices"] = 1 if group is None else 2
    asked = {name: value for name, value in options.items() if name in named or value != defaults[name]}
    try:
        call = signature.bind(shape, group=group, **asked, **args)
    except TypeError as error:
        raise StrettoError(
            f"{target} cannot be built ({error}). It is called with a GPTConfig and with the keywords "
            f"{', '.join(['group', *asked, *args])}. Accept them, or unset what asks for them."
        ) from None
    return kind(*call.args, **call.kwargs)
