"""From transformers' names of modules, which users give to LoRA, to Stretto's."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from stretto.errors import StrettoError
from stretto.hf.families import Family
from stretto.hf.layout import Stored, layout
from stretto.models.config import GPTConfig
from stretto.nn.lora import named, target_name

_ADAPTABLE = (
    *("attention.qkv", "attention.inputs", "attention.out"),
    *("feed_forward.up", "feed_forward.down", "layer_embedding.gate", "layer_embedding.out"),
)


def is_table(stored: Stored) -> bool:
    """Whether it holds each layer's own embedding of the tokens."""
    return stored.cut is not None and stored.cut.axis == 1


class Place(NamedTuple):
    """Where one of transformers' modules lies in Stretto's model."""

    module: str
    part: int | None  # which of the matrices fused in that module it is; None for all of it

    @property
    def target(self) -> str:
        return target_name(self.module, self.part)


class Names:
    """`paths` has Stretto's modules for each of transformers': several, if each layer has a part of it."""

    def __init__(self, family: Family, config: GPTConfig) -> None:
        self.family = family
        self.paths: dict[str, list[str]] = {}
        self.adaptable: dict[str, Place] = {}
        for name, parts in layout(family, config).items():
            module, _, kind = name.rpartition(".")
            if module.endswith("output_scale"):  # it is never trained
                continue
            for part, stored in enumerate(parts):
                # A parameter that lies beside other modules goes by its own path.
                self.paths.setdefault(stored.module, []).append(name if kind == "norm_weight" else module)
                if module.endswith(_ADAPTABLE):
                    self.adaptable[stored.module] = Place(module, part if len(parts) > 1 else None)
        self.paths[family.head] = ["head"]

    def targets(self, names: Iterable[str]) -> list[str]:
        """The layers and parts of layers for `lora.targets`. A layer named in full is adapted as one."""
        chosen: set[str] = set()
        for name in names:
            if name == "all-linear":  # peft's word
                chosen |= self.adaptable.keys()
            elif not re.fullmatch(r"[\w.]+", name):
                chosen.update(self._matching(name))
            elif self._is_whole_only(name):
                raise StrettoError(f"LoRA cannot adapt {name}. Move it from lora.targets to lora.also_train.")
            else:
                chosen.update(named(name, self.adaptable, "lora.targets"))
        partly = {at.module for name, at in self.adaptable.items() if name not in chosen}
        places = (at for name, at in self.adaptable.items() if name in chosen)
        return list(dict.fromkeys(at.target if at.module in partly else at.module for at in places))

    def whole(self, names: Iterable[str]) -> list[str]:
        """The modules for `lora.also_train`. A name may be that of a parent, such as "mlp" or "layers.3"."""
        within: dict[str, list[str]] = {}
        for name in self.paths:
            words = name.split(".")
            for length in range(1, len(words) + 1):
                within.setdefault(".".join(words[:length]), []).append(name)
        usual = (self.family.head if name == "lm_head" else name for name in names)
        chosen = {
            each for name in usual for path in named(name, within, "lora.also_train") for each in within[path]
        }
        modules = dict.fromkeys(
            path for name, paths in self.paths.items() if name in chosen for path in paths
        )
        left = (name for name, paths in self.paths.items() if paths[0] in modules and name not in chosen)
        if missing := dict.fromkeys(name.rpartition(".")[2] for name in left):
            raise StrettoError(
                "lora.also_train names part of a fused matrix, which is trained whole or not at all. "
                f"Add {', '.join(missing)} to it."
            )
        return list(modules)

    def _matching(self, pattern: str) -> list[str]:
        """As in peft, a regular expression must match a layer's whole path."""
        try:
            found = [name for name in self.adaptable if re.fullmatch(pattern, name)]
        except re.error:
            found = []
        if not found:
            raise StrettoError(
                f"lora.targets={pattern} is neither a layer's name nor a regular expression that matches a "
                f"whole path, such as {next(iter(self.adaptable))}."
            )
        return found

    def _is_whole_only(self, name: str) -> bool:
        matches = [path for path in self.paths if f".{path}".endswith(f".{name}")]
        return name == "lm_head" or bool(matches and not self.adaptable.keys() & matches)
