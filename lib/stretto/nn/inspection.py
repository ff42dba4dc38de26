"""What a block needs to know of the sublayers that it is given, and the form that they must have."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from stretto.comm import Group, Partial
from stretto.errors import StrettoError
from stretto.nn.linear import parallel_linears
from stretto.nn.sharding import ShardedModule
from stretto.nn.vocabulary import VocabParallelEmbedding
from stretto.overlap import Context
from stretto.overlap.carried import Carried
from stretto.runtime.signatures import signature_of


class Traits(NamedTuple):
    takes_context: bool
    parallel: bool  # if not, every rank computes all of it
    reads: tuple[Carried, ...]
    writes: tuple[Carried, ...]

    @classmethod
    def of(cls, sublayer: nn.Module) -> "Traits":
        required = [
            p
            for p in signature_of(sublayer.forward).parameters.values()
            if p.name == "context" or (p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD)
        ]
        reads, writes = _declared(sublayer, "reads"), _declared(sublayer, "writes")
        return cls(len(required) > 1, bool(parallel_linears([sublayer])), reads, writes)


def _declared(sublayer: nn.Module, name: str) -> tuple[Carried, ...]:
    """By any module within it, as a wrapper passes its context on. A user's may have that name for others."""
    found = (values for module in sublayer.modules() if type(values := vars(module).get(name)) is tuple)
    return tuple(value for values in found for value in values if isinstance(value, Carried))


def term_of(sublayer: nn.Module, traits: Traits, group: Group, x: Tensor, context: Context) -> Tensor:
    """This rank's term of the sublayer's result. It and `x` are `[tokens, hidden]`."""
    y: Any = sublayer(x, context) if traits.takes_context else sublayer(x)
    if isinstance(y, Tensor) and not traits.parallel:
        y = Partial(y * 0 if group.rank else y)
    if not isinstance(y, Partial):
        raise StrettoError(
            f"A sublayer returned a {type(y).__name__}. It must return one result, "
            "and if it has a ColumnParallelLinear it must end with a RowParallelLinear."
        )
    if y.term.shape != x.shape:
        raise StrettoError(
            f"A sublayer must keep its input's shape {list(x.shape)}, not {list(y.term.shape)}."
        )
    return y.term


def require_fit(layer: ShardedModule, group: Group) -> None:
    """Raise unless the exchanges of `group` can do this layer's collectives."""
    name = type(layer).__name__
    if isinstance(layer, VocabParallelEmbedding) or getattr(layer, "gather_output", False):
        raise StrettoError(f"A sublayer cannot hold this {name}: it needs a collective of its own.")
    if layer.group.size != group.size or (
        group.size > 1 and layer.group.process_group is not group.process_group
    ):
        raise StrettoError(
            f"A {name} has another group than the layers around it: pass the same group= to all."
        )


def agree_on_ordinary_parameters(block: nn.Module, group: Group) -> None:
    """Give those that were drawn without regard to the group its first rank's values."""
    for module in block.modules() if group.size > 1 else ():
        if not isinstance(module, ShardedModule | nn.LayerNorm | nn.RMSNorm):
            for parameter in module.parameters(recurse=False):
                if not parameter.is_meta:
                    parameter.data.copy_(group.agree(parameter.data.cpu()))
