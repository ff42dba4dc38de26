"""A model's tensors as transformers stores them: with LoRA merged, or as a peft adapter."""

from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from stretto.errors import StrettoError
from stretto.hf.adapter import PREFIX, TOKEN_ROWS
from stretto.hf.families import Family
from stretto.hf.layout import Stored, layout
from stretto.hf.names import is_table
from stretto.hf.settings import Json
from stretto.models.config import GPTConfig
from stretto.models.language_model import LanguageModel
from stretto.nn import token_rows
from stretto.nn.linear import Factors
from stretto.nn.lora import Lora, adapted_layers, named

type Read = Callable[[str], Tensor]

_HEAD = "lm_head"  # the module's name in every family, which adapters use. GPT-NeoX's files have another.


class ExportedTensors:
    """`read` returns a whole logical tensor by its name, also those that `lora` adds."""

    def __init__(
        self, family: Family, config: GPTConfig, read: Read, lora: Lora | None, dtype: torch.dtype
    ) -> None:
        self.family, self.config, self.read, self.lora, self.dtype = family, config, read, lora, dtype
        self.wide = torch.promote_types(dtype, torch.float32)
        self.layout = layout(family, config)
        self.model = LanguageModel(config, device="meta")  # it knows which modules have what
        if lora:
            lora.apply(self.model)
        self.layers = adapted_layers(self.model)

    def merged(self) -> Iterator[tuple[str, Tensor]]:
        for name in self.layout:
            yield from self._stored(name)

    def adapter(self, is_wrapped: bool) -> tuple[Json, dict[str, Tensor]]:
        """The settings and the tensors of peft's two files. A tower has modules with the same names."""
        lora = self.lora
        assert lora is not None
        whole = self._whole(lora)
        tensors = {key: tensor for name in whole for key, tensor in self._stored(name)}
        if self.config.tied and "embedding.weight" in whole:  # peft gives each of the two a copy
            tensors[f"{self.family.head}.weight"] = tensors[f"{self.family.embedding}.weight"].clone()
        tensors = {key.replace(self.family.head, _HEAD): tensor for key, tensor in tensors.items()}
        saved = self._outermost({key.rpartition(".")[0] for key in tensors}, whole)
        sizes: dict[str, Factors] = {}
        for path, layer in self.layers.items():
            for factors in layer.lora:
                a, b = (
                    self._converted(key, self.read(key))
                    for key in (f"{path}.{factors.a}", f"{path}.{factors.b}")
                )
                parts = self.layout[f"{path}.weight"]
                # Each part of a layer that is adapted as one gets a copy of A and its own rows of B.
                for stored in parts if factors.part is None else [parts[factors.part]]:
                    sizes[stored.module] = factors
                    tensors[f"{stored.module}.lora_A.weight"] = a.clone()
                    tensors[f"{stored.module}.lora_B.weight"] = (
                        stored.take_rows(b) if factors.part is None else b
                    )
        indices = {}
        for end, module in (("embedding", self.family.embedding), ("head", _HEAD)):
            name = f"{end}.weight"
            if name in self.layout and name not in whole and (ids := self._tokens(end)):
                rows = self.read(name)[ids].to(self.wide) + self._row_updates(end)
                tensors[f"{module}.{TOKEN_ROWS}"], indices[module] = self._converted(name, rows), ids
        for module, pieces in self._tables().items():
            # They are frozen, but as it resizes them peft would draw new tokens' rows at random.
            if (ids := list(lora.tokens)) and pieces[0] not in whole:
                rows = torch.cat([self.read(piece)[ids] for piece in pieces], 1)
                tensors[f"{module}.{TOKEN_ROWS}"], indices[module] = self._converted(module, rows), ids
        rank, alpha, _ = Counter(f._replace(part=None) for f in sizes.values()).most_common(1)[0][0]
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": rank,
            "lora_alpha": alpha,
            "lora_dropout": lora.dropout,
            "target_modules": sorted(sizes) if is_wrapped else self._short_names(list(sizes)),
            "fan_in_fan_out": self.family.transposed,
            "inference_mode": True,
        }
        optional = {
            "rank_pattern": {module: f.rank for module, f in sizes.items() if f.rank != rank},
            "alpha_pattern": {module: f.alpha for module, f in sizes.items() if f.alpha != alpha},
            "modules_to_save": saved,
            "trainable_token_indices": indices,
        }
        settings |= {key: value for key, value in optional.items() if value}
        return settings, {PREFIX + key: tensor for key, tensor in tensors.items()}

    def _whole(self, lora: Lora) -> list[str]:
        """The logical tensors that an adapter holds whole."""
        paths = [*dict(self.model.named_modules()), *self.layout]
        saved = {path for name in lora.also_save for path in named(name, paths, "also_save")}
        if self.config.tied and "head" in saved:
            saved.add("embedding")
        chosen = {name for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        chosen |= {name for name in self.layout if saved & {name, name.rpartition(".")[0]}}
        if self.config.tied and chosen & {"embedding.weight", "head.bias"}:
            chosen |= {"embedding.weight", "head.bias"}
        modules = {stored.module for name in chosen for stored in self.layout.get(name, ())}
        return [name for name, parts in self.layout.items() if parts[0].module in modules]

    def _outermost(self, modules: set[str], whole: list[str]) -> list[str]:
        """peft copies a module with all that is in it, so that must be held whole too."""
        for name, parts in self.layout.items():
            outer = next((module for module in modules if parts[0].name.startswith(f"{module}.")), None)
            if outer and name not in whole:
                raise StrettoError(
                    f"An adapter holds all of {outer} or none, and {parts[0].name} is not trained whole. "
                    "Export the merged model instead."
                )
        return sorted(name for name in modules if name.rpartition(".")[0] not in modules)

    def _tables(self) -> dict[str, tuple[str, ...]]:
        """The logical tensors in each module that embeds the tokens for every layer."""
        firsts = (parts[0] for parts in self.layout.values())
        return {stored.module: stored.cut.pieces for stored in firsts if stored.cut and is_table(stored)}

    def _short_names(self, modules: list[str]) -> list[str]:
        """Such as q_proj, where all modules of that name are meant. Others keep their paths."""
        every = {stored.module for parts in self.layout.values() for stored in parts}
        partly = {module.rpartition(".")[2] for module in every - set(modules)}
        return sorted(
            {module if (last := module.rpartition(".")[2]) in partly else last for module in modules}
        )

    def _stored(self, name: str) -> Iterator[tuple[str, Tensor]]:
        first = self.layout[name][0]
        if first.cut:
            if first.cut.index == 0:
                yield first.name, self._joined(first, first.cut.pieces)
            return
        logical = self._converted(name, self._with_updates(name))
        for stored in self.layout[name]:
            rows = stored.take_rows(logical)
            yield stored.name, rows.T.contiguous() if stored.transposed else rows

    def _joined(self, stored: Stored, pieces: tuple[str, ...]) -> Tensor:
        whole = torch.empty(stored.shape, dtype=self.dtype, device="cpu")
        for name in pieces:
            self.layout[name][0].within(whole).copy_(self._converted(name, self._with_updates(name)))
        return whole

    def _with_updates(self, name: str) -> Tensor:
        """The sum is made in fp32, so that it is rounded once."""
        (path, _, kind), logical = name.rpartition("."), self.read(name)
        if kind == "weight" and (layer := self.layers.get(path)):
            logical = logical.to(self.wide, copy=True)
            for factors in layer.lora:
                rows = range(len(logical)) if factors.part is None else layer.part_rows[factors.part]
                a, b = (self.read(f"{path}.{key}").to(self.wide) for key in (factors.a, factors.b))
                logical[rows.start : rows.stop].addmm_(b, a, alpha=factors.scale)
        elif kind == "weight" and (ids := self._tokens(path)):
            logical = logical.to(self.wide, copy=True)
            logical[ids] += self._row_updates(path)
        return logical

    def _tokens(self, path: str) -> list[int]:
        rows = getattr(self.model.get_submodule(path), "token_rows", None)
        return list(rows.tokens) if rows else []

    def _row_updates(self, path: str) -> Tensor:
        return self.read(f"{path}.{token_rows.ROWS}").to(self.wide) * token_rows.SCALE

    def _converted(self, name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.to("cpu", self.dtype)
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise StrettoError(
                f"{name} is not finite in {self.dtype}. Use a wider dtype, or earlier weights."
            )
        return tensor
