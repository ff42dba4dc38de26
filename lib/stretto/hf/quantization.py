"""Weights stored in fp8 with their scales, read as the values that they stand for."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from stretto.errors import StrettoError
from stretto.hf.settings import Json

KEY = "quantization_config"

type Block = tuple[int, int]  # the rows and columns that share a scale

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
# Whatever its name says, each of these multiplies the stored values.
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight")
# These serve a server that quantises activations or its cache.
_ACTIVATION_SCALE = re.compile(
    r"\.((input|output|activation|[qkv]|kv)_(scale|zero_point)|input_scale_ub|qscale_act)$"
)


@dataclass(frozen=True)
class Dequantized:
    """A matrix in fp8 and its scales. Indexing it by slices reads just that part, and returns it in fp32."""

    values: Tensor
    scales: Tensor  # one for each block
    block: Block
    origin: Block = (0, 0)  # where `values` start in the matrix that the scales cover

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def T(self) -> Self:
        return type(self)(self.values.T, self.scales.T, self.block[::-1], self.origin[::-1])

    def chunk(self, chunks: int, dim: int) -> list[Self]:
        """As a tensor's."""
        pieces = self.values.chunk(chunks, dim)
        (row, column), step = self.origin, pieces[0].shape[dim]
        return [
            replace(self, values=piece, origin=(row, column + i * step) if dim else (row + i * step, column))
            for i, piece in enumerate(pieces)
        ]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        spans = index if isinstance(index, tuple) else (index,)
        rows, columns = (
            (torch.arange(*span.indices(self.shape[dim]), device="cpu") + self.origin[dim]) // self.block[dim]
            for dim, span in enumerate((*spans, slice(None))[:2])
        )
        scales = self.scales.index_select(0, rows)
        # A scale in a byte is a power of two, with fp32's exponent.
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        return self.values[spans].float().mul_(scales if scales.shape[1] == 1 else scales[:, columns])


def declared_blocks(settings: Any) -> list[Block]:
    """The blocks that a `quantization_config` names. Any kind but fp8 is refused."""
    if not settings:
        return []
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method not in _METHODS:
        raise _unsupported("quant_method", method)
    if method == "modelopt" and not str(settings.get("quant_algo")).startswith("FP8"):
        raise _unsupported("quant_algo", settings.get("quant_algo"))
    sizes = _compressed_blocks(settings) if method == "compressed-tensors" else []
    sizes = [size for size in (*sizes, settings.get("weight_block_size")) if size is not None]
    for size in sizes:
        if not (isinstance(size, list) and len(size) == 2 and all(type(n) is int and n > 0 for n in size)):
            raise StrettoError(f"{KEY} has blocks of {size!r}. That must be two positive whole numbers.")
    return [(rows, columns) for rows, columns in sizes]


def dequantized(
    tensors: Mapping[str, Tensor], blocks: Collection[Block], needs_scales: bool
) -> dict[str, Tensor | Dequantized]:
    """The same tensors without any scales: those of a weight are now part of it. No weight is read.

    An fp8 tensor without a scale is taken as it is, unless the model's config says that it `needs_scales`.
    """
    if not needs_scales and not any(map(is_fp8, tensors.values())):
        return dict(tensors)
    result: dict[str, Tensor | Dequantized] = {
        name: tensor for name, tensor in tensors.items() if not _ACTIVATION_SCALE.search(name)
    }
    for name in filter(lambda name: is_fp8(tensors[name]) and name.endswith(".weight"), tensors):
        module = name.removesuffix("weight")
        if key := next((module + scale for scale in _WEIGHT_SCALES if module + scale in tensors), None):
            result[name] = _with_scales(key, tensors[name], tensors[key], blocks)
            del result[key]
        elif needs_scales:
            raise StrettoError(f"{name} is in fp8, and has no {module}{_WEIGHT_SCALES[0]} or weight_scale.")
        if (zero := tensors.get(f"{module}weight_zero_point")) is not None:
            if zero.float().any():
                raise StrettoError(f"{module}weight_zero_point is not zero. Use symmetric fp8 weights.")
            del result[f"{module}weight_zero_point"]
    return result


def is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype in _FP8


def _with_scales(name: str, values: Tensor, scales: Tensor, blocks: Collection[Block]) -> Dequantized:
    """The shape of the scales tells the block, but the last one may be short only if the config names it."""
    shape = tuple(scales.shape)
    grid = (*shape, 1, 1)[:2]  # a single scale, or one for each row
    if values.ndim == 2 and len(shape) <= 2 and all(grid):
        if scales.element_size() == 1 and scales.is_floating_point():
            scales = scales.float()
        (rows, columns), scales = values.shape, scales.reshape(grid)
        even = [] if rows % grid[0] or columns % grid[1] else [(rows // grid[0], columns // grid[1])]
        for block in (*blocks, *even):
            if (math.ceil(rows / block[0]), math.ceil(columns / block[1])) == grid:
                return Dequantized(values, scales, block)
    raise StrettoError(
        f"{name} has shape {shape}, which is not one scale for each block of a weight of shape "
        f"{tuple(values.shape)}. Check the block size in {KEY}."
    )


def _compressed_blocks(settings: Json) -> list[Any]:
    """compressed-tensors has many formats, of which these hold plain fp8 values."""
    if settings.get("transform_config"):
        raise _unsupported("transform_config", "rotated weights")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported("sparsity_config.format", sparsity)
    sizes = []
    for name, group in (settings.get("config_groups") or {}).items():
        weights = (group.get("weights") if isinstance(group, dict) else None) or {}
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if weights and kind != "float8":
            raise _unsupported(f"config_groups.{name}.weights", kind)
        width = weights.get("group_size") if weights.get("strategy") == "group" else None
        sizes.append([1, width] if width else weights.get("block_structure"))
    return sizes


def _unsupported(key: str, value: object) -> StrettoError:
    return StrettoError(
        f"{KEY}.{key}={value!r} is not supported; of quantised weights Stretto reads only fp8. "
        "Name the model that this one was quantised from."
    )
