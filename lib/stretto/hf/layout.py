"""Where each of Stretto's logical tensors lies in transformers' files. One map serves both directions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stretto.hf.families import Family
from stretto.models.config import GPTConfig
from stretto.models.language_model import LanguageModel
from stretto.nn import shards
from stretto.nn.linear import ParallelLinear, QKVParallelLinear

_IN_BLOCK = re.compile(r"decoder\.blocks\.(\d+)\.(.+)")


@dataclass(frozen=True)
class Cut:
    """The logical tensors `pieces` lie side by side along `axis` of one stored tensor."""

    axis: int
    pieces: tuple[str, ...]
    index: int  # which of them this is


@dataclass(frozen=True)
class Stored:
    """One tensor in the files: these rows of a logical tensor, end to end, and then perhaps transposed."""

    name: str
    rows: tuple[range, ...]
    columns: tuple[int, ...]  # the logical shape after the rows: one number, or none for a vector
    transposed: bool
    cut: Cut | None = None

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the whole tensor in the files."""
        shape = [sum(map(len, self.rows)), *self.columns]
        if self.cut:
            shape[self.cut.axis] *= len(self.cut.pieces)
        return tuple(shape[::-1] if self.transposed else shape)

    def within(self, whole: Tensor) -> Tensor:
        """A view `[rows, ...]` of what belongs to the logical tensor, in the tensor of the files."""
        if self.cut:
            return whole.chunk(len(self.cut.pieces), self.cut.axis)[self.cut.index]
        return whole.T if self.transposed else whole

    def take_rows(self, logical: Tensor) -> Tensor:
        """Return a copy of this tensor's rows of `logical`, not transposed."""
        return torch.cat([logical[rows.start : rows.stop] for rows in self.rows])

    def overlaps(self, wanted: range) -> Iterator[tuple[slice, slice]]:
        """For the logical rows `wanted`, yield (place among them, place among this tensor's rows)."""
        offset = 0
        for rows in self.rows:
            start, stop = max(rows.start, wanted.start), min(rows.stop, wanted.stop)
            if start < stop:
                shift = offset - rows.start
                yield slice(start - wanted.start, stop - wanted.start), slice(start + shift, stop + shift)
            offset += len(rows)


def layout(family: Family, config: GPTConfig) -> dict[str, list[Stored]]:
    """Map the name of each logical tensor to the stored tensors that make it up."""
    model = LanguageModel(config, device="meta")
    shapes = {shard.name: shard.shape for shard in shards(model)}
    return {
        name: _joined(family, name, shapes) or _stored(family, model, name, shape)
        for name, shape in shapes.items()
    }


def _joined(family: Family, name: str, shapes: dict[str, tuple[int, ...]]) -> list[Stored]:
    block = _IN_BLOCK.fullmatch(name)
    if not block or block[2] not in family.joined:
        return []
    (path, axis), (rows, *columns) = family.joined[block[2]], shapes[name]
    pieces = tuple(other for other in shapes if other.endswith(f".{block[2]}"))
    cut = Cut(axis, pieces, pieces.index(name))
    return [Stored(f"{family.body}.{path}", (range(rows),), tuple(columns), False, cut)]


def _stored(family: Family, model: LanguageModel, name: str, shape: tuple[int, ...]) -> list[Stored]:
    prefix, modules, local = family.body, family.modules, name
    if block := _IN_BLOCK.fullmatch(name):
        prefix, local = f"{family.body}.{family.blocks}.{block[1]}", block[2]
        if not model.config.layer(int(block[1])).attention:
            modules = modules | family.delta_net
    module, kind = local.rsplit(".", 1)
    if module == "head":
        paths = [f"{family.head}.{kind}"]
    elif local in family.tensors:
        paths = [f"{prefix}.{family.tensors[local]}"]
    else:
        paths = [f"{prefix}.{path}.{kind}" for path in modules[module].split()]
    parts: list[tuple[range, ...]] = [(range(shape[0]),)]
    layer = model.get_submodule(name.rpartition(".")[0])
    if isinstance(layer, QKVParallelLinear) and family.qkv_by_head:
        size, queries = layer.head_size, len(layer.part_rows[0])
        starts = (part.start + head for head in range(0, queries, size) for part in layer.part_rows)
        parts = [tuple(range(start, start + size) for start in starts)]
    elif isinstance(layer, ParallelLinear) and len(paths) > 1:
        parts = [(rows,) for rows in layer.part_rows]  # a layer may lack its values, or keys and values
    transposed = family.transposed and block is not None and len(shape) == 2
    return [
        Stored(path, rows, tuple(shape[1:]), transposed)
        for path, rows in zip(paths[: len(parts)], parts, strict=True)
    ]
