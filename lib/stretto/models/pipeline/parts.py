"""A model as the list of parts between which a pipeline can be cut, and which models are such lists."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from stretto.errors import StrettoError
from stretto.models.language_model import LanguageModel
from stretto.nn.builtin import has_builtin_forward
from stretto.overlap.pipeline import Stage
from stretto.overlap.steps import Step


class Part(NamedTuple):
    """The embedding, one step of a block, or the head with the final norm."""

    name: str
    modules: tuple[nn.Module, ...]
    step: Step | None = None
    feeds: bool = False  # whether the step has its block's feed-forward network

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
            sublayer = "" if len(steps) == 1 else " feed-forward" if feeds else " attention"
            parts.append(Part(f"layer {layer}{sublayer}", (*step.modules, block.dropout), step, feeds))
    return [*parts, Part("head", _present(decoder.norm, model.head))]


def ranks_of_modules(model: LanguageModel, stages: Sequence[Stage]) -> dict[nn.Module, int]:
    """The first pipeline rank to run each module of a part."""
    parts, ranks = parts_of(model), {}
    for rank, places in reversed(stages):
        ranks |= {module: rank for place in places for module in parts[place].all_modules()}
    return ranks


def why_unstageable(model: nn.Module) -> str | None:
    """A pipeline calls the parts itself, so it would leave out whatever else a model does."""
    if not isinstance(model, LanguageModel):
        return "it is no subclass of stretto.GPT"
    blocks = {f"decoder.blocks.{i}": block for i, block in enumerate(model.decoder.blocks)}
    for name, module in {"the model": model, "its decoder": model.decoder, **blocks}.items():
        if not has_builtin_forward(module):
            return f"{name} has a hook or a forward method of its own, which a pipeline would not call"
    staged = {parameter for part in parts_of(model) for parameter in part.parameters()}
    for name, parameter in model.named_parameters():
        if parameter not in staged:
            return f"its parameter {name} is in neither the embedding, a sublayer, a norm nor the head"
    return None


def require_apart(names: Sequence[Iterable[str]], stages: Sequence[Stage]) -> None:
    """Raise if two ranks would use one parameter. `names` are those of each part's parameters."""
    ranks: dict[str, int] = {}
    for rank, parts in stages:
        for name in (name for part in parts for name in names[part]):
            if ranks.setdefault(name, rank) != rank:
                raise StrettoError(
                    f"The parameter {name} is shared by layers that a pipeline puts on different ranks. "
                    "Give each layer its own, or set parallel.pp=1."
                )


def _present(*modules: nn.Module | None) -> tuple[nn.Module, ...]:
    return tuple(module for module in modules if module is not None)
