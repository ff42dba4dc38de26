"""Reading a Hugging Face model, one rank's share at a time."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stretto.data import DataConfig
from stretto.data.store import cache
from stretto.errors import StrettoError
from stretto.hf import files, tensor_files
from stretto.hf.adapter import Adapter
from stretto.hf.layout import Stored, layout
from stretto.hf.names import Names, is_table
from stretto.hf.quantization import Dequantized
from stretto.hf.weights import Weights
from stretto.hf.wrappers import ModelClass
from stretto.nn import Shard
from stretto.nn.linear import Factors
from stretto.nn.lora import Lora
from stretto.nn.sharding import Placement

_CONFIGS = (files.CONFIG, files.GENERATION_CONFIG, files.WEIGHTS_INDEX, files.ADAPTER_CONFIG)
_SMALL = (*_CONFIGS, *files.TOKENIZER, *files.PROCESSOR)
_ROWS_AT_A_TIME = 4096


class Pretrained:
    """A model in a folder or on the hub: a whole one, or a peft adapter together with its base.

    The base's weights are fetched and checked when `fill` first needs them. `folder` holds the base's
    config, and `base` is its name. With `adapter=False`, an adapter beside a base's weights is ignored.
    """

    def __init__(self, path: str | os.PathLike[str], adapter: bool = True) -> None:
        self.path, self.folder = _locate(path)
        self.base, self.adapter = self.path, None
        if adapter and (self.folder / files.ADAPTER_CONFIG).exists():
            self.adapter = Adapter(self.path, self.folder)
            if not _holds_base(self.path):
                self.base, self.folder = _locate_base(self.adapter)
        if not (self.folder / files.CONFIG).exists():
            raise StrettoError(
                f"{self.base} has no {files.CONFIG}, so it is not a whole Hugging Face model. If it is a "
                f"training run, name the folder that `python -m stretto.export run_dir={self.base} "
                "out=FOLDER` writes."
            )
        json = files.read_json(self.folder / files.CONFIG)
        try:
            self.model_class = ModelClass.read(json, lambda: tensor_files.stored_keys(self.folder))
        except StrettoError as error:
            raise StrettoError(f"{files.CONFIG} of {self.base}: {error}") from error
        self.family, self.config = self.model_class.family, self.model_class.config
        self.weights = Weights(self.base, self.folder, self.model_class)
        if self.adapter:
            self._add(self.adapter)

    @property
    def metadata(self) -> list[Path]:
        """The folders with its configs and tokenizer: the base's, and then the adapter's."""
        return [self.folder, *([self.adapter.folder] if self.adapter else [])]

    @property
    def tokenizer_source(self) -> str:
        """The folder or hub id of its tokenizer. An adapter that has none uses its base's."""
        return self.path if files.has_tokenizer(self.metadata[-1]) else self.base

    @property
    def stop_ids(self) -> list[int]:
        """Where generation stops in transformers and peft. Both go by the base, whatever the adapter."""
        stops = self.model_class.setting("eos_token_id")
        if (self.folder / files.GENERATION_CONFIG).exists():
            stops = files.read_json(self.folder / files.GENERATION_CONFIG).get("eos_token_id")
        return [] if stops is None else stops if isinstance(stops, list) else [stops]

    def save_metadata(self, folder: str | os.PathLike[str]) -> None:
        """Copy what a later `export` needs beside the trained weights: configs and carried weights."""
        files.copy_files(self.folder, [files.CONFIG], Path(folder))
        for source in self.metadata:
            files.copy_files(source, [files.GENERATION_CONFIG, *files.PROCESSOR], Path(folder))
        self.weights.carried().keep(Path(folder))

    def fingerprint(self, data: DataConfig) -> str:
        """Changes with any weight. The hashes of large files are remembered in the cache of `data`."""
        paths = self.weights.checked_files()
        if self.adapter:
            paths += [self.adapter.folder / files.ADAPTER_WEIGHTS]
        return cache.key([cache.file_digest(path, data) for path in paths])

    @torch.no_grad()
    def fill(self, shard: Placement, out: Tensor, apart: Collection[str] = ()) -> None:
        """Write the shard's values into `out`, straight from the mapped files, touching no other values.

        An adapter's updates are merged, except into the modules `apart`. Where the shard is of a larger
        vocabulary than the files', each further row is the mean of theirs.
        """
        merges = shard.name.rpartition(".")[0] not in apart
        for span, piece in shard.pieces(out):
            rows = span if shard.dim == 0 else range(shard.shape[0])
            columns = () if shard.dim == 0 else (slice(span.start, span.stop),)
            for stored in self._layout[shard.name]:
                whole = self._whole(stored)
                if self.has_token_rows(shard.name):
                    self._fill_vocabulary(stored, whole, rows, columns, piece)
                    continue
                is_weight = stored.name.endswith(".weight")
                update = self.adapter.updates.get(stored.module) if self.adapter and is_weight else None
                for here, there in stored.overlaps(rows):
                    values = whole[there, *columns]
                    if update and merges:
                        wide = torch.promote_types(out.dtype, torch.float32)
                        b = stored.within(update.b) if stored.cut else update.b
                        b, a = b[there].to(wide), update.a[:, *columns].to(wide)
                        values = torch.addmm(values.to(wide), b, a, alpha=update.alpha / update.rank)
                    piece[here].copy_(values)

    def has_token_rows(self, name: str) -> bool:
        """Whether the logical tensor `name` has a row for each token, and so grows with the vocabulary."""
        return any(each.module in self._ends or is_table(each) for each in self._layout.get(name, ()))

    def rows(self, name: str, spans: Sequence[range]) -> Tensor:
        """These rows of the logical tensor `name`, end to end, in fp32."""
        place = Placement(name, (self.config.vocab_size, *self._layout[name][0].columns), 0, tuple(spans))
        values = torch.empty(place.local_shape, dtype=torch.float32, device="cpu")
        self.fill(place, values)
        return values

    def read(self, name: str) -> Tensor:
        """The whole logical tensor `name`, in fp32."""
        count = sum(len(rows) for stored in self._layout[name] for rows in stored.rows)
        return self.rows(name, [range(count)])

    def lora(self) -> Lora:
        """The adapter as Stretto trains it: each of transformers' modules has factors of its own."""
        adapter, names = self.adapter, self.names
        assert adapter is not None
        replaced = dict.fromkeys(name.rpartition(".")[0] for name in adapter.replaced)
        updates = {module: u for module, u in sorted(adapter.updates.items()) if module in names.adaptable}
        # The update of a matrix that all layers share is merged, and that matrix is then saved whole.
        saved = [*filterfalse(adapter.trains_whole, replaced), *(adapter.updates.keys() - updates.keys())]
        return Lora(
            adapter.rank,
            float(adapter.alpha),
            adapter.dropout,
            {names.adaptable[module].target: (u.rank, u.alpha) for module, u in updates.items()},
            tuple(names.whole(filter(adapter.trains_whole, replaced))),
            tuple(sorted({token for ids, _ in adapter.rows.values() for token in ids})),
            tuple(sorted({path for module in saved for path in names.paths[module]})),
        )

    @torch.no_grad()
    def fill_unmerged(self, shard: Shard, out: Tensor, adapted: Collection[str]) -> None:
        """As `fill`, for a model with the factors of `lora()` in the modules `adapted`."""
        if shard.name in self._layout:
            self.fill(shard, out, apart=adapted)
        elif shard.name in self._factors:
            for span, piece in shard.pieces(out):
                piece.copy_(self._factors[shard.name].narrow(shard.dim, span.start, len(span)))
        else:  # an update of some tokens' rows, which `fill` has given the adapter's values
            out.zero_()

    @cached_property
    def names(self) -> Names:
        return Names(self.family, self.config)

    @cached_property
    def _layout(self) -> dict[str, list[Stored]]:
        return layout(self.family, self.config)

    @cached_property
    def _factors(self) -> dict[str, Tensor]:
        """The adapter's factors, by their logical names."""
        factors: dict[str, Tensor] = {}
        for module, update in self.adapter.updates.items() if self.adapter else ():
            if module not in self.names.adaptable:
                continue
            path, part = self.names.adaptable[module]
            stored, b = self._layout[f"{path}.weight"][part or 0], torch.empty_like(update.b)
            first = stored.rows[0].start
            for here, there in stored.overlaps(range(first, first + len(b))):
                b[here] = update.b[there]
            own = Factors(update.rank, update.alpha, part)
            factors |= {f"{path}.{own.a}": update.a, f"{path}.{own.b}": b}
        return factors

    @property
    def _ends(self) -> tuple[str, str]:
        return self.family.embedding, self.family.head

    def _whole(self, stored: Stored) -> Tensor | Dequantized:
        """The stored tensor as [rows, ...]."""
        replaced = self.adapter.replaced.get(stored.name) if self.adapter else None
        whole: Any = self.weights.view(stored.name) if replaced is None else replaced
        return stored.within(whole)

    def _fill_vocabulary(
        self,
        stored: Stored,
        whole: Tensor | Dequantized,
        span: range,
        columns: tuple[slice, ...],
        piece: Tensor,
    ) -> None:
        known = whole[span.start : span.stop, *columns]
        piece[: len(known)].copy_(known)
        if len(known) < len(span):
            starts = range(0, len(whole), _ROWS_AT_A_TIME)
            sums = [whole[start : start + _ROWS_AT_A_TIME, *columns].double().sum(0) for start in starts]
            piece[len(known) :].copy_(torch.stack(sums).sum(0) / len(whole))
        if self.adapter and stored.module in self.adapter.rows and stored.name.endswith(".weight"):
            tokens, rows = self.adapter.rows[stored.module]
            for token, row in zip(tokens, stored.within(rows)[:, *columns], strict=True):
                if token in span:
                    piece[token - span.start].copy_(row)

    def _add(self, adapter: Adapter) -> None:
        """Make the config that of the adapted model, and check that the adapter fits it."""
        adapter.load(self.model_class)
        if self.folder != adapter.folder and (self.folder / files.ADAPTER_CONFIG).exists():
            # peft loads that one too, and this one then replaces it only in the modules that both have.
            beside = Adapter(self.base, self.folder)
            beside.load(self.model_class)
            replaced = {name.rpartition(".")[0] for name in adapter.replaced}
            if not beside.updates.keys() <= adapter.updates.keys() | replaced:
                raise adapter.unsupported(f"a base, {self.base}, with an adapter for other modules")
        embedding, head = self._ends
        tied = self.config.tied and not adapter.unties(embedding, head)
        if self.config.tied and adapter.rows and (head in adapter.rows or not tied):
            raise adapter.unsupported("trainable_token_indices that untie the head")
        if tied and (weight := adapter.replaced.pop(f"{head}.weight", None)) is not None:
            adapter.replaced.setdefault(f"{embedding}.weight", weight)
        size = adapter.vocab_size(self._ends, self.config.vocab_size)
        self.config = replace(self.config, vocab_size=size, tied=tied)
        stored = {each.name: each for parts in self._layout.values() for each in parts}
        for module, update in adapter.updates.items():
            if module not in self.names.paths:
                raise adapter.misfit(f"{self.base} has no module {module}")
            weight_of = stored.get(f"{module}.weight")
            if not weight_of or not (module in self.names.adaptable or (weight_of.cut and weight_of.columns)):
                raise adapter.unsupported(f"LoRA factors for {module}")
            rows, columns = weight_of.shape[:: -1 if weight_of.transposed else 1]
            if (update.b.shape, update.a.shape) != ((rows, update.rank), (update.rank, columns)):
                raise adapter.misfit(f"the factors of {module} do not make a {rows} x {columns} matrix")
        for name, tensor in adapter.replaced.items():
            if name not in stored or tuple(tensor.shape) != stored[name].shape:
                raise adapter.misfit(f"{self.base} has no {name} of shape {tuple(tensor.shape)}")
        widths = {each.module: each.shape[1:] for each in stored.values() if is_table(each)}
        widths |= dict.fromkeys(self._ends, (self.config.hidden_size,))
        for module, (_, values) in adapter.rows.items():
            if values.shape[1:] != widths.get(module):
                raise adapter.misfit(f"the token rows of {module} have no place")


def _locate(path: str | os.PathLike[str], revision: str | None = None) -> tuple[str, Path]:
    """A model's lasting name, and the folder with its small files."""
    local = Path(path).expanduser()
    name = str(local.resolve() if local.is_dir() else path)
    return name, files.fetch(name, _SMALL, revision, progress=False)


def _holds_base(path: str) -> bool:
    """Whether an adapter's folder holds a whole model too. transformers then uses that, and not the named."""
    weights = (files.WEIGHTS, files.WEIGHTS_INDEX)
    return Path(path, files.CONFIG).exists() and any(Path(path, name).exists() for name in weights)


def _locate_base(adapter: Adapter) -> tuple[str, Path]:
    name = adapter.settings.get("base_model_name_or_path")
    remedy = f"Set base_model_name_or_path in {adapter.folder / files.ADAPTER_CONFIG} to a whole model."
    if not name:
        raise StrettoError(f"The adapter {adapter.path} names no base model. {remedy}")
    try:
        base, folder = _locate(name, adapter.settings.get("revision"))
    except StrettoError as error:
        raise StrettoError(
            f"The base of the adapter {adapter.path} cannot be found. {remedy}\n{error}"
        ) from None
    if (folder / files.ADAPTER_CONFIG).exists() and not _holds_base(base):
        raise StrettoError(
            f"The base of the adapter {adapter.path} is another adapter. Merge that one with `python -m "
            f"stretto.export model.pretrained={base} out=FOLDER`. {remedy}"
        )
    return base, folder
