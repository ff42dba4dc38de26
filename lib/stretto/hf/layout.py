"""Where each of Stretto's logical tensors lies in transformers' files. One map serves both directions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from stretto.hf.families import Family
from stretto.models.config import GPTConfig
from stretto.models.language_model import LanguageModel
from stretto.nn import shards


@dataclass(frozen=True)
class Stored:
    """One tensor in the files: these rows of a logical tensor, end to end, and then perhaps transposed."""

    name: str
    rows: tuple[range, ...]
    columns: tuple[int, ...]  # the logical shape after the rows: one number, or none for a vector
    transposed: bool

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(map(len, self.rows)), *self.columns)
        return shape[::-1] if self.transposed else shape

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
    return {shard.name: _stored(family, config, shard.name, shard.shape) for shard in shards(model)}


def _stored(family: Family, config: GPTConfig, name: str, shape: tuple[int, ...]) -> list[Stored]:
    module, kind = name.rsplit(".", 1)
    prefix = family.body
    if block := re.fullmatch(r"decoder\.blocks\.(\d+)\.(.+)", module):
        prefix, module = f"{family.body}.{family.blocks}.{block[1]}", block[2]
    paths = [family.head] if module == "head" else [f"{prefix}.{m}" for m in family.modules[module].split()]
    transposed = family.transposed and block is not None and len(shape) == 2
    parts = _split_rows(family, config, module, shape[0], len(paths))
    return [
        Stored(f"{path}.{kind}", rows, tuple(shape[1:]), transposed)
        for path, rows in zip(paths, parts, strict=True)
    ]


def _split_rows(
    family: Family, config: GPTConfig, module: str, rows: int, parts: int
) -> list[tuple[range, ...]]:
    sizes = [rows // parts] * parts
    if module == "attention.qkv":
        assert config.head_size is not None
        queries = config.heads * config.head_size
        if family.qkv_by_head:
            starts = (
                head + part
                for head in range(0, queries, config.head_size)
                for part in range(0, rows, queries)
            )
            return [tuple(range(start, start + config.head_size) for start in starts)]
        if parts == 3:
            sizes = [queries, (rows - queries) // 2, (rows - queries) // 2]
    return [(range(start, stop),) for start, stop in pairwise(accumulate(sizes, initial=0))]
