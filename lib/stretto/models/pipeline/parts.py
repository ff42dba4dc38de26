"""A model as the list of parts between which a pipeline can be cut, and which models are such lists."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from stretto.errors import StrettoError
from stretto.models.language_model import LanguageModel
from stretto.nn.blocks import DecoderBlockBase
from stretto.nn.builtin import has_builtin_forward, is_builtin
from stretto.nn.decoder import ParallelContextDecoder
from stretto.overlap.carried import TOKEN_IDS, Carried
from stretto.overlap.pipeline import Stage
from stretto.overlap.steps import Step

# A pipeline stands in for these. It prepares all micro-batches before the first runs, on every rank, and its
# schedule is made for the built-in cuts.
_FIXED_METHODS: dict[type, tuple[str, ...]] = {
    LanguageModel: ("prepare", "_summed_loss"),
    ParallelContextDecoder: ("_forward", "cut", "cuts"),
    DecoderBlockBase: ("_advance",),
}


class Part(NamedTuple):
    """The embedding, one step of a block, or the head with the final norm."""

    name: str
    modules: tuple[nn.Module, ...]
    step: Step | None = None
    feeds: bool = False  # whether the step has its block's feed-forward network
    carried: tuple[Carried, ...] = ()  # what crosses a cut just before it, beside the residual stream

    def all_modules(self) -> list[nn.Module]:
        return [module for root in self.modules for module in root.modules()]

    def parameters(self) -> list[Tensor]:
        return list(dict.fromkeys(p for module in self.modules for p in module.parameters()))


def parts_of(model: LanguageModel) -> list[Part]:
    """In forward order. The steps have the dropout of the model's present mode."""
    decoder = model.decoder
    parts = [Part("embedding", _present(model.embedding, model.positions, decoder.dropout))]
    for layer, block in enumerate(decoder.blocks):
        steps = block.steps()
        for step in steps:
            feeds = block.feed_forward in step.modules
            embeds = getattr(block, "layer_embedding", None) in step.modules
            sublayer = " feed-forward" if feeds else " embedding" if embeds else " attention"
            name = f"layer {layer}{sublayer if len(steps) > 1 else ''}"
            parts.append(Part(name, (*step.modules, block.dropout), step, feeds))
    return _with_carried([*parts, Part("head", _present(decoder.norm, model.head))])


def _with_carried(parts: list[Part]) -> list[Part]:
    """A value crosses every cut from the step that writes it to the last that reads it. All have the ids."""
    needed: dict[str, Carried] = {}
    for place in reversed(range(len(parts))):
        if step := parts[place].step:
            written = {value.name for value in step.writes}
            needed = {name: value for name, value in needed.items() if name not in written}
            needed |= {value.name: value for value in step.reads if value != TOKEN_IDS}
            parts[place] = parts[place]._replace(carried=tuple(needed.values()))
    return parts


def ranks_of_modules(model: LanguageModel, stages: Sequence[Stage]) -> dict[nn.Module, int]:
    """The first pipeline rank to run each module of a part."""
    parts = parts_of(model)
    ranks: dict[nn.Module, int] = {}
    for rank, places in reversed(stages):
        ranks |= {module: rank for place in places for module in parts[place].all_modules()}
    return ranks


def why_unstageable(model: nn.Module) -> str | None:
    """A pipeline calls the parts itself, so it would leave out whatever else a model does."""
    if not isinstance(model, LanguageModel):
        return "it is no subclass of stretto.GPT"
    for name, module, kind in _skipped_modules(model):
        if not isinstance(module, kind):
            return f"{name} is no {kind.__name__}"
        if not has_builtin_forward(module):
            return f"{name} has a hook or a forward method of its own, which a pipeline would not call"
        for method in ("__call__", *_FIXED_METHODS[kind]):
            if is_replaced(module, kind, method):
                return f"{name} has its own method {method}, which a pipeline would skip or call out of turn"
    for name in ("embedding", "head"):
        if not isinstance(getattr(model, name, None), nn.Module):
            return f"it has no module `{name}`"
    staged = {parameter for part in parts_of(model) for parameter in part.parameters()}
    for name, parameter in model.named_parameters():
        if parameter not in staged:
            return f"its parameter {name} is not within the embedding, a step's modules, the norm or the head"
    return None


def is_replaced(module: nn.Module, kind: type, method: str) -> bool:
    """Whether a subclass of `kind`, or the module itself, has another method of that name."""
    return method in vars(module) or getattr(type(module), method) is not getattr(kind, method)


def has_own_embedding(model: LanguageModel) -> bool:
    modules = _present(model.embedding, model.positions)
    return is_replaced(model, LanguageModel, "embed") or not all(map(is_builtin, modules))


def _skipped_modules(model: LanguageModel) -> Iterator[tuple[str, Any, type[nn.Module]]]:
    """Those that a pipeline never calls, each with the class that it must have before the next is read."""
    yield "the model", model, LanguageModel
    yield "its decoder", getattr(model, "decoder", None), ParallelContextDecoder
    for layer, block in enumerate(model.decoder.blocks):
        yield f"decoder.blocks.{layer}", block, DecoderBlockBase


def require_apart(names: Sequence[Iterable[str]], stages: Sequence[Stage]) -> None:
    """Raise if two ranks would use one parameter, or one none. `names` are those of each part's."""
    ranks: dict[str, int] = {}
    for rank, parts in stages:
        for name in (name for part in parts for name in names[part]):
            if ranks.setdefault(name, rank) != rank:
                raise StrettoError(
                    f"The parameter {name} is shared by layers that a pipeline puts on different ranks. "
                    "Give each layer its own, or set parallel.pp=1."
                )
    if idle := {rank for rank, _ in stages} - set(ranks.values()):
        raise StrettoError(
            f"Pipeline rank {min(idle)} would have only parts without parameters. Lower parallel.pp."
        )


def _present(*modules: nn.Module | None) -> tuple[nn.Module, ...]:
    return tuple(module for module in modules if module is not None)
