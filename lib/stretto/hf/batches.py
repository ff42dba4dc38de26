"""A batch as transformers' collators make it, in Stretto's terms: labels and document offsets."""

import torch
from torch import Tensor

from stretto.errors import StrettoError
from stretto.nn.vocabulary import IGNORED
from stretto.overlap import Packing


def labels_and_offsets(
    ids: Tensor, labels: Tensor | None, attention_mask: Tensor | None, position_ids: Tensor | None
) -> tuple[Tensor | None, list[int]]:
    """Padding is never a target and is never attended to. All tensors are `[batch, seq]`.

    Causal attention cannot see padding on the right. Padding on the left becomes a document of its own,
    and so does each run of `position_ids` that counts from 0.
    """
    for name, x in (("labels", labels), ("attention_mask", attention_mask), ("position_ids", position_ids)):
        if x is not None and (ids.dim() != 2 or x.shape != ids.shape):
            raise StrettoError(
                f"ids and {name} must both be [batch, seq], not {list(ids.shape)} and {list(x.shape)}."
            )
    mask = torch.ones_like(ids, device="cpu") if attention_mask is None else attention_mask.cpu()
    is_token = mask == 1
    starts = is_token.clone()
    starts[:, 1:] &= ~is_token[:, :-1]
    if (starts.sum(1) > 1).any() or (mask[~is_token] != 0).any():
        raise StrettoError(
            "Each row of attention_mask must be one run of ones, with zeros only before or after it. "
            "Remove the masked tokens, or mark packed documents with position_ids or offsets."
        )
    if position_ids is not None:
        starts |= is_token & (position_ids.cpu() == 0)
    offsets = [0, *starts.flatten().nonzero()[:, 0].tolist(), ids.numel()]
    if position_ids is not None:
        counted = Packing.of(ids.shape[0], ids.shape[1], offsets).positions().view(ids.shape)
        if (position_ids.cpu() != counted)[is_token].any():
            raise StrettoError("position_ids must count 0, 1, 2 and so on in each document. Leave them out.")
    if labels is not None:
        labels = labels.masked_fill(~is_token.to(labels.device), IGNORED)
    return labels, offsets
