"""Where each rank's parameters lie in the tensors of the whole model."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from stretto.comm import Group, GroupLike
from stretto.comm.holders import Holders
from stretto.errors import StrettoError
from stretto.runtime.private import own_parameters

# Random values are drawn for this many indices at a time, each lot from its own seed, so that a
# rank can draw its share alone and any layout starts from the same weights.
_LOT = 64
# On a GPU, longer draws depend on its number of multiprocessors, so replicas on unlike cards would differ.
_GPU_DRAW = 2**15


@dataclass(frozen=True)
class Placement:
    """A local tensor: the `spans` along `dim`, end to end, of the logical tensor `name`."""

    name: str
    shape: tuple[int, ...]
    dim: int
    spans: tuple[range, ...]
    owner: bool = True  # false where a lower rank holds the same values
    holders: Holders | None = None  # if other ranks may hold the same values, whose gradients are summed
    std: float = 0.0
    initial: Callable[[Tensor], Tensor] | None = None  # from each normal draw to its starting value

    @property
    def is_replicated(self) -> bool:
        """Whether every rank of the group holds these values."""
        return self.holders is not None and self.holders.sets == 1

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, self.spans)) if d == self.dim else n for d, n in enumerate(self.shape))

    def pieces(self, local: Tensor) -> Iterator[tuple[range, Tensor]]:
        """Each span, with the view of `local` that holds it."""
        if not self.shape:
            return iter([(range(1), local.view(1))])
        return zip(self.spans, local.split([len(span) for span in self.spans], self.dim), strict=True)

    @torch.no_grad()
    def draw(self, local: Tensor, seed: int) -> None:
        """Write this rank's part of a random tensor that depends on the seed and the name alone."""
        initial = self.initial or (lambda drawn: drawn)
        if not self.std:
            local.copy_(initial(local.zero_()))
            return
        generator = torch.Generator(local.device)
        for span, piece in self.pieces(local):
            rows = piece.movedim(self.dim, 0)
            for first in range(span.start // _LOT * _LOT, span.stop, _LOT):
                generator.manual_seed(zlib.crc32(f"{seed} {self.name} {first}".encode()))
                lot = torch.empty(_LOT, *rows.shape[1:], device=local.device, dtype=torch.float32)
                for part in lot.view(-1).split(_GPU_DRAW) if lot.is_cuda else [lot]:
                    part.normal_(generator=generator)
                a, b = max(first, span.start), min(first + _LOT, span.stop)
                rows[a - span.start : b - span.start] = initial(lot * self.std)[a - first : b - first]


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard(Placement):
    """A parameter with its placement, named as in the model of one process."""

    parameter: nn.Parameter


type Fill = Callable[[Shard, Tensor], None]


class ShardedModule(nn.Module):
    """A module that knows its parameters' placements.

    They are kept on the module because wrappers and copies replace the parameter objects.
    """

    def __init__(self, group: GroupLike) -> None:
        super().__init__()
        self.group = Group(group)
        self.placements: dict[str, Placement] = {}
        self.register_state_dict_post_hook(_record_share)

    def place(self, key: str, placement: Placement, **factory: Any) -> None:
        """Add the parameter `key`, with its starting values."""
        self.placements[key] = placement
        self.register_parameter(key, nn.Parameter(torch.empty(placement.local_shape, **factory)))
        self._reset(key)
        self.mark_sharded()

    def replicated(self, name: str, shape: tuple[int, ...], std: float = 0.0) -> Placement:
        return _replicated(name, shape, self.group, std)

    def sharded_parameters(self) -> list[nn.Parameter]:
        """Those of which no other rank holds the same values."""
        parameters = own_parameters(self)
        return [parameters[key] for key, placement in self.placements.items() if not placement.holders]

    def reset_parameters(self) -> None:
        for key in self.placements:
            self._reset(key)

    def _reset(self, key: str) -> None:
        placement, parameter = self.placements[key], getattr(self, key)
        if parameter.is_meta:
            return
        # Parts of one logical tensor use one seed, so that layouts draw equally often.
        if key == placement.name:
            self._seed = int(torch.randint(2**62, (), device="cpu"))
        placement.draw(
            parameter, self.group.agree(self._seed) if placement.holders and placement.std else self._seed
        )

    def mark_sharded(self) -> None:
        """Set the flag by which DeepSpeed counts a parameter on this rank in its gradient norm."""
        for key, placement in self.placements.items():
            if (parameter := own_parameters(self).get(key)) is not None:
                parameter.tensor_model_parallel = placement.owner and not placement.is_replicated

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self.mark_sharded()
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        mine = self.group.rank, self.group.size
        # Equal shares have equal shapes, so torch itself would accept another rank's.
        if (saved := metadata.get("share", mine)) != mine:
            raise StrettoError(
                f"This state dict is that of rank {saved[0]} of {saved[1]}, not {mine[0]} of {mine[1]}: "
                "use full_state_dict and load_full_state_dict, or save one file for each rank."
            )
        super()._load_from_state_dict(state, prefix, metadata, *args)
        self.mark_sharded()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.mark_sharded()


def _replicated(name: str, shape: tuple[int, ...], group: Group, std: float = 0.0) -> Placement:
    rows = range(shape[0] if shape else 1)
    return Placement(name, shape, 0, (rows,), group.rank == 0, Holders(range(group.size)), std)


def _record_share(module: ShardedModule, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata["share"] = module.group.rank, module.group.size


def placements_of(module: nn.Module) -> dict[str, Placement]:
    """The placements of a module's own parameters. One that has none is replicated."""
    if not isinstance(module, ShardedModule):
        return {}
    if module.group.size > 1 and not module.placements.keys() <= own_parameters(module).keys():
        raise StrettoError(
            f"The weights of a {type(module).__name__} cannot be parametrized or pruned on several ranks, "
            "because each holds only a share: remove the parametrization."
        )
    return module.placements


def group_of(model: nn.Module) -> Group:
    """The tensor-parallel group of the Stretto layers in `model`."""
    groups = (
        group for module in model.modules() if isinstance(group := getattr(module, "group", None), Group)
    )
    return max(groups, key=lambda group: group.size, default=Group())


def shards(model: nn.Module) -> list[Shard]:
    """One shard for each distinct parameter. Those of ordinary modules count as replicated."""
    found: dict[int, Shard] = {}
    group = group_of(model)
    for path, module in model.named_modules():
        placements = placements_of(module)
        for key, parameter in module.named_parameters(recurse=False):
            shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
            fields = vars(placements.get(key) or _replicated(key, shape, group))
            name = f"{path}.{fields['name']}" if path else fields["name"]
            found.setdefault(id(parameter), Shard(**{**fields, "name": name}, parameter=parameter))
    return list(found.values())
