"""Calling a model's `slice_loss`, which may be a user's."""

from typing import Any

from torch import Tensor, nn

from stretto.models.inputs import Targets
from stretto.nn.builtin import has_builtin_method
from stretto.ops.moves import SHARE, TRUST
from stretto.overlap.gradients import WeightGradients


def slice_loss_of(model: Any, x: Tensor, targets: Targets, gradients: WeightGradients | None) -> Tensor:
    """The summed loss of one slice, from its normed and replicated `x [tokens, hidden]`.

    The decoder sums the ranks' gradients of x, so a term that every rank adds would count once for
    each. A user's method therefore gets an ordinary tensor, and the head sums its own input's gradient.
    """
    if has_builtin_method(model, "slice_loss"):
        return model.slice_loss(x, targets, gradients)
    group = model.decoder.group

    def share(head: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not options.get("replicated"):
            return None
        if arguments:
            return (group.move(arguments[0], SHARE), *arguments[1:]), options
        return arguments, options | {"x": group.move(options["x"], SHARE)}

    # It gets no queue either, which counts on the head's loss being added as it is.
    with model.head.register_forward_pre_hook(share, with_kwargs=True):
        return model.slice_loss(group.move(x, TRUST), targets, None)
