"""Whole-model operations that know about sharding: starting values, state dicts, clipping."""

import copy
import zlib
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from stretto.errors import StrettoError
from stretto.nn.sharding import Fill, Shard, ShardedModule, group_of, shards
from stretto.ops.moves import SUM


def initializer(model: nn.Module, seed: int) -> Fill:
    """Random starting values that do not depend on the layout.

    An ordinary module keeps the values it has; on the meta device it is asked to reset itself.
    """
    ordinary = {
        f"{path}.{key}".lstrip("."): (module, key, parameter.detach())
        for path, module in model.named_modules()
        for key, parameter in module.named_parameters(recurse=False)
        if not (isinstance(module, ShardedModule) and key in module.placements)
    }

    @torch.no_grad()
    def fill(shard: Shard, local: Tensor) -> None:
        if shard.name not in ordinary:
            shard.draw(local, seed)
            return
        module, key, value = ordinary[shard.name]
        local.copy_(_fresh(module, key, value, f"{seed} {shard.name}") if value.is_meta else value)

    return fill


def _fresh(module: nn.Module, key: str, like: Tensor, seed: str) -> Tensor:
    if not hasattr(module, "reset_parameters"):
        raise StrettoError(
            f"{type(module).__name__} is on the meta device and has no reset_parameters(): add one."
        )
    stand_in = copy.copy(module)
    stand_in._parameters = {
        name: None if p is None else nn.Parameter(torch.empty(like.shape if name == key else p.shape))
        for name, p in module._parameters.items()
    }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(seed.encode()))
        stand_in.reset_parameters()  # type: ignore[operator]
    return getattr(stand_in, key)


def materialize(
    model: nn.Module, fill: Fill, device: torch.device | str, only: Container[Tensor] | None = None
) -> None:
    """Give a model on the meta device real parameters, one at a time, keeping ties.

    If `only` some are wanted, as on one rank of a pipeline, the others stay as they are.
    """
    real = {}
    for shard in shards(model):
        old = shard.parameter
        if only is not None and old not in only:
            continue
        local = torch.empty(shard.local_shape, dtype=old.dtype, device=device)
        fill(shard, local)
        real[old] = nn.Parameter(local, old.requires_grad)
    for module in model.modules():
        for key, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, key, real.get(parameter, parameter))
        if isinstance(module, ShardedModule):
            module.mark_sharded()


def move_to_meta(parameter: Tensor) -> None:
    """Free a parameter's values. It stays the same object, so ties and shards still hold."""
    if not parameter.is_meta:
        empty = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        empty.__dict__.update(parameter.__dict__)
        torch.utils.swap_tensors(parameter, empty)


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Modules built inside hold no weights, but have their buffers, of which a checkpoint may lack some."""
    with register_module_parameter_registration_hook(lambda module, key, parameter: move_to_meta(parameter)):
        yield


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """Buffers keep their dtype: a table of angles would be ruined by bf16."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                raise StrettoError(
                    f"The buffer {f'{path}.{name}'.lstrip('.')} is on the meta device and has no values. "
                    "Create it on the CPU."
                )
            setattr(module, name, buffer.to(device))


def _whole(x: Tensor) -> Tensor:
    """Undo FSDP2's sharding, if any."""
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def _keep_own_part(parameter: Any, whole: Tensor) -> None:
    """Write into a parameter that FSDP2 has sharded."""
    from torch.distributed.tensor import distribute_tensor  # slow to import, and FSDP2 has done so

    parameter.copy_(distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None))


def shards_by_name(model: nn.Module) -> dict[str, list[Shard]]:
    by_name: dict[str, list[Shard]] = {}
    for shard in shards(model):
        by_name.setdefault(shard.name, []).append(shard)
    return by_name


def own_term(parts: list[Shard]) -> Tensor:
    """The logical tensor with zeros wherever another rank is the owner, so that a sum is exact."""
    term = torch.zeros(parts[0].shape, dtype=parts[0].parameter.dtype, device=parts[0].parameter.device)
    for shard in parts:
        for span, piece in shard.pieces(_whole(shard.parameter)):
            if shard.owner:
                torch.atleast_1d(term).narrow(shard.dim, span.start, len(span)).copy_(piece)
    return term


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of the same model in one process, on the host. Call it on every rank."""
    buffers, group = _buffers(model), group_of(model)
    state = {name: group.move(own_term(parts), SUM).cpu() for name, parts in shards_by_name(model).items()}
    return {key: state[name] for key, name in _aliases(model).items()} | buffers


@torch.no_grad()
def load_full_state_dict(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load this rank's share of a state dict from `full_state_dict`, made at any layout."""
    buffers, parts = _buffers(model), shards(model)
    shapes = {shard.name: shard.shape for shard in parts} | {
        name: tuple(x.shape) for name, x in buffers.items()
    }
    wrong = [name for name, shape in shapes.items() if name not in state or tuple(state[name].shape) != shape]
    if wrong := wrong + sorted(state.keys() - shapes.keys() - _aliases(model).keys()):
        raise StrettoError(
            f"The state dict does not fit the model. Missing, extra or misshapen: {', '.join(wrong)}."
        )
    for shard in parts:
        local = _whole(shard.parameter)
        for span, piece in shard.pieces(local):
            piece.copy_(torch.atleast_1d(state[shard.name]).narrow(shard.dim, span.start, len(span)))
        if local is not shard.parameter:
            _keep_own_part(shard.parameter, local)
    for name in buffers:
        model.get_buffer(name).copy_(state[name])


def _aliases(model: nn.Module) -> dict[str, str]:
    """Each logical key, tied ones too, with the name of the tensor that it stands for."""
    names = {shard.parameter: shard.name for shard in shards(model)}
    keys = {name: name for name in names.values()}
    tied = set(dict(model.named_parameters(remove_duplicate=False))) - set(dict(model.named_parameters()))
    return keys | {key: names[model.get_parameter(key)] for key in sorted(tied)}


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    """Call it before reading parameters: `state_dict` makes FSDP2 put away those it has gathered."""
    stored = model.state_dict().keys()
    return {
        name: x.to("cpu", copy=True)
        for name, x in model.named_buffers(remove_duplicate=False)
        if name in stored
    }


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that the whole model's norm is at most `max_norm`; returns it unclipped.

    torch's own function sees one rank's shards only, and would let the ranks drift apart.
    """
    parts = shards(model)
    graded = [(shard, grad) for shard in parts if (grad := shard.parameter.grad) is not None]
    wide = torch.promote_types(parts[0].parameter.dtype, torch.float32)
    square = torch.zeros((), dtype=wide, device=parts[0].parameter.device)
    for shard, grad in graded:
        if shard.owner:
            values = grad.coalesce().values() if grad.is_sparse else grad
            square += _whole(torch.linalg.vector_norm(values, dtype=wide)) ** 2
    norm = group_of(model).move(square, SUM).sqrt()
    scale = (max_norm / norm).clamp(max=1.0)
    for _, grad in graded:
        grad.mul_(scale)
    return norm
