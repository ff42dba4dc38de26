"""Low-rank updates for the linear layers of any model that is made of Stretto's blocks."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from stretto.errors import StrettoError
from stretto.nn.blocks import DecoderBlockBase
from stretto.nn.layer_embedding import LayerEmbedding
from stretto.nn.linear import ParallelLinear, parallel_linears
from stretto.nn.output_scale import OutputScale
from stretto.nn.vocabulary import VocabParallelEmbedding, VocabParallelHead


def add_lora(
    model: nn.Module,
    rank: int,
    alpha: float,
    *,
    targets: str | Iterable[str] | None = None,
    dropout: float = 0.0,
    also_train: str | Iterable[str] = (),
    tokens: Iterable[int] = (),
) -> None:
    """Freeze `model`, and give the parallel linear layers in its blocks a trainable low-rank update.

    A module is named by its path, or by the end of its path.

    Args:
        targets: the layers to adapt; by default all. "qkv.2" is the third matrix fused in the layers "qkv".
        dropout: on the input of each update.
        also_train: modules that are trained whole. They get no update, even as targets.
        tokens: the ids whose rows of `model.embedding` and `model.head` are trained.
    """
    sizes = None if targets is None else dict.fromkeys(_as_tuple(targets), (rank, alpha))
    Lora(rank, alpha, dropout, sizes, _as_tuple(also_train), tuple(tokens)).apply(model)


@dataclass(frozen=True)
class Lora:
    """The arguments of `add_lora`, but each target has a rank and an alpha of its own."""

    rank: int
    alpha: float
    dropout: float = 0.0
    targets: dict[str, tuple[int, float]] | None = None
    also_train: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()
    # Frozen modules that an adapter holds too, as they differ from its base's.
    also_save: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, saved: dict[str, Any] | Sequence[Any]) -> "Lora":
        """From the fields by name or, as format 1 has it, from the rank and the alpha."""
        if not isinstance(saved, dict):
            return cls(*saved)
        targets = saved["targets"] and {name: tuple(size) for name, size in saved["targets"].items()}
        lists = {name: tuple(saved[name]) for name in ("also_train", "tokens", "also_save")}
        return cls(**{**saved, **lists, "targets": targets})

    @classmethod
    def of(cls, model: nn.Module) -> "Lora | None":
        """What `model` has and trains now, if it has LoRA."""
        modules, layers = dict(model.named_modules()), adapted_layers(model)
        if not layers:
            return None
        targets = {
            target_name(path, f.part): (f.rank, f.alpha) for path, layer in layers.items() for f in layer.lora
        }
        loose = _loose_parameters(model)
        whole = dict.fromkeys(
            name if name in loose else name.rpartition(".")[0]
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if parameter.requires_grad and not is_lora(name)
        )
        tokens = {
            t for m in modules.values() if (rows := getattr(m, "token_rows", None)) for t in rows.tokens
        }
        first = next(iter(layers.values()))
        dropout = first.lora_dropout.p if first.lora_dropout else 0.0
        return cls(
            first.lora[0].rank, first.lora[0].alpha, dropout, targets, tuple(whole), tuple(sorted(tokens))
        )

    def apply(self, model: nn.Module) -> None:
        """Nothing is changed unless the model fits."""
        blocks = [module for module in model.modules() if isinstance(module, DecoderBlockBase)]
        # Each of these is a part of one matrix for all layers, which no adapter could update in parts.
        parts = {module.projection for module in model.modules() if isinstance(module, LayerEmbedding)}
        layers = set(parallel_linears(blocks)) - parts
        if not layers or self.rank < 1 or not self.alpha > 0 or any(layer.lora for layer in layers):
            raise StrettoError(
                "LoRA needs a positive rank and alpha, and a model with Stretto's blocks and no LoRA yet."
            )
        if not 0 <= self.dropout < 1:
            raise StrettoError(f"LoRA's dropout must be at least 0 and below 1, not {self.dropout}.")
        modules = {path: m for path, m in model.named_modules() if list(m.parameters())}
        trainable: dict[str, nn.Module | nn.Parameter] = {**modules, **_loose_parameters(model)}
        paths = (path for name in self.also_train for path in named(name, trainable, "lora.also_train"))
        whole = [trainable[path] for path in paths]
        updates = self._updates({path: m for path, m in modules.items() if m in layers})
        trained_whole = set(parallel_linears(each for each in whole if isinstance(each, nn.Module)))
        updates = {(m, part): size for (m, part), size in updates.items() if m not in trained_whole}
        if not updates:
            raise StrettoError(
                "LoRA is left no layer to adapt. Name fewer in lora.also_train, or some in lora.targets."
            )
        ends = _ends(model) if self.tokens else []
        model.requires_grad_(False)
        for module in whole:
            module.requires_grad_(True)
        for constant in (module for module in model.modules() if isinstance(module, OutputScale)):
            constant.requires_grad_(False)
        for (layer, part), (rank, alpha) in updates.items():
            layer.add_lora(rank, alpha, part, self.dropout)
        for end in ends:
            if not end.weight.requires_grad:
                end.train_tokens(self.tokens)
        if ends and ends[0].token_rows and ends[0].weight is ends[1].weight:
            ends[1].lora_rows = ends[0].lora_rows

    def _updates(self, layers: dict[str, Any]) -> dict[tuple[ParallelLinear, int | None], tuple[int, float]]:
        """The rank and alpha for each layer, or part of one."""
        places: dict[str, Any] = {path: (layer, None) for path, layer in layers.items()}
        if self.targets is None:
            return dict.fromkeys(places.values(), (self.rank, self.alpha))
        fused = {path: layer for path, layer in layers.items() if len(layer.part_rows) > 1}
        places |= {target_name(path, i): (m, i) for path, m in fused.items() for i in range(len(m.part_rows))}
        found = {
            places[path]: size
            for name, size in self.targets.items()
            for path in named(name, places, "lora.targets")
        }
        # An update of a whole layer covers its parts.
        return {
            (m, part): size for (m, part), size in found.items() if part is None or (m, None) not in found
        }


def adapted_layers(model: nn.Module) -> dict[str, ParallelLinear]:
    return {path: m for path, m in model.named_modules() if isinstance(m, ParallelLinear) and m.lora}


def is_lora(name: str) -> bool:
    """Whether the parameter of this name or path is one that LoRA adds."""
    return name.rpartition(".")[2].startswith(("lora_", "shared_lora_"))


def named(name: str, paths: Collection[str], key: str) -> list[str]:
    """The paths that are `name` or end with it. `key` is what the user gave it as."""
    if name in paths:
        return [name]
    if found := [path for path in paths if path.endswith(f".{name}")]:
        return found
    last_names = (path.rpartition(".")[2] for path in paths)
    choices = dict.fromkeys(last for last in last_names if last and not last.isdigit())
    raise StrettoError(
        f"{key} names {name}, and this model has no such module for it. Use {', '.join(choices)}."
    )


def target_name(path: str, part: int | None) -> str:
    """What `targets` calls a layer, or one of the matrices fused in it."""
    return path if part is None else f"{path}.{part}"


def _loose_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Those of modules that also hold modules with parameters. Only their own paths name them alone."""
    return {
        name: parameter
        for path, module in model.named_modules()
        if any(list(child.parameters()) for child in module.children())
        for name, parameter in module.named_parameters(path, recurse=False)
    }


def _as_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _ends(model: nn.Module) -> list[Any]:
    ends = [getattr(model, name, None) for name in ("embedding", "head")]
    if not (isinstance(ends[0], VocabParallelEmbedding) and isinstance(ends[1], VocabParallelHead)):
        raise StrettoError(
            "To train single tokens, a model needs a VocabParallelEmbedding named `embedding` and a "
            "VocabParallelHead named `head`. Name its own in lora.also_train instead."
        )
    return ends
