"""Which modules are Stretto's own, so that a pass knows all that they do."""

from torch import nn

from stretto.overlap.steps import Step
from stretto.runtime.private import count_hooks

_KINDS: set[type[nn.Module]] = {nn.ModuleList, nn.Dropout, nn.LayerNorm, nn.RMSNorm}


def builtin[Kind: type[nn.Module]](kind: Kind) -> Kind:
    """Mark a class, and none of its subclasses, as Stretto's own."""
    _KINDS.add(kind)
    return kind


def is_builtin(module: nn.Module) -> bool:
    """Whether a call of `module` runs no code of a user's: no other class, no hook, no replaced method.

    Only then are shortcuts safe that go past autograd or count on what the module reads.
    """
    return all(type(part) in _KINDS and _is_untouched(part) for part in module.modules())


def has_builtin_equation(step: Step) -> bool:
    """Whether what a step does around its modules is a built-in block's. Those modules may be anything."""
    block, name = getattr(step.update, "__self__", None), getattr(step.update, "__name__", "")
    return (
        isinstance(block, nn.Module)
        and all(has_builtin_method(block, method) for method in (name, "attend", "feed"))
        and all(f is None or f in step.modules for f in (step.norm, step.post_norm, step.stream_scale))
    )


def has_builtin_forward(module: nn.Module) -> bool:
    """Whether its own `forward` is Stretto's, and nobody watches its calls. Its children may be anything."""
    return has_builtin_method(module, "forward") and _is_untouched(module)


def has_builtin_method(module: nn.Module, name: str) -> bool:
    definer = next((kind for kind in type(module).__mro__ if name in vars(kind)), None)
    return definer in _KINDS and name not in vars(module)


def _is_untouched(module: nn.Module) -> bool:
    return not count_hooks(module) and "forward" not in vars(module)
