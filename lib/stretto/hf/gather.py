"""Bringing whole tensors to one rank of a tensor-parallel group, one at a time."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.errors import StrettoError
from stretto.hf.tensors import Read
from stretto.models.language_model import LanguageModel
from stretto.nn.state import own_term, shards_by_name


@torch.no_grad()
def gather_on_first_rank(model: LanguageModel, use: Callable[[Read], None]) -> None:
    """Call `use(read)` on the group's first rank, while the others serve its reads and share its fate.

    That rank announces each step: a name to gather, then None or an error. So whatever stops it,
    a full disk say, no other rank is left waiting in a collective.
    """
    group, device = model.group, model.device
    by_name = shards_by_name(model)

    def announce(message: str | Exception | None = None) -> str | Exception | None:
        box = [message]
        if group.size > 1:
            dist.broadcast_object_list(box, group_src=0, group=group.process_group, device=device)
        return box[0]

    def gather(name: str) -> Tensor:
        whole = own_term(by_name[name])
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
