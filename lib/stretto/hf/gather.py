"""Bringing whole tensors to one rank of a tensor-parallel group, one at a time."""

from collections import defaultdict
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.errors import StrettoError
from stretto.hf.writer import Read
from stretto.nn import LanguageModel, Shard, shards


@torch.no_grad()
def gather_on_first_rank(model: LanguageModel, use: Callable[[Read], None]) -> None:
    """Call `use(read)` on the group's first rank, while the others serve its reads and share its fate.

    That rank announces each step: a name to gather, then None or an error. So whatever stops it,
    a full disk say, no other rank is left waiting in a collective.
    """
    group, device = model.group, model.device
    by_name = defaultdict(list)
    for shard in shards(model):
        by_name[shard.name].append(shard)

    def announce(message: str | Exception | None = None) -> str | Exception | None:
        box = [message]
        if group.size > 1:
            dist.broadcast_object_list(box, group_src=0, group=group.process_group, device=device)
        return box[0]

    def gather(name: str) -> Tensor:
        whole = _own_part(by_name[name])
        if group.size > 1:
            dist.reduce(whole, group_dst=0, group=group.process_group)
        return whole

    def read(name: str) -> Tensor:
        announce(name)
        return gather(name)

    if group.rank > 0:
        while isinstance(message := announce(), str):
            gather(message)
        if message is not None:
            raise message
        return
    try:
        use(read)
    except Exception as error:
        announce(error if isinstance(error, StrettoError) else RuntimeError(f"On the first rank: {error!r}"))
        raise
    announce(None)


def _own_part(parts: list[Shard]) -> Tensor:
    """The logical tensor with zeros wherever another rank is the owner, so that a sum is exact."""
    whole = parts[0].parameter.new_zeros(parts[0].shape)
    for shard in parts:
        if shard.owner:
            for span, piece in shard.pieces(shard.parameter):
                whole.narrow(shard.dim, span.start, len(span)).copy_(piece)
    return whole
