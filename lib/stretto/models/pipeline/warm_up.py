"""Compiling on all ranks of a pipeline at once.

In a step a rank would begin to compile when the one before it had finished, forward and then backward. With
many ranks that takes longer than `parallel.timeout`, which NCCL counts from the posting of a receive.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from stretto.comm.pipe import Pipe
from stretto.models.inputs import Inputs
from stretto.models.pipeline.pipeline import Pipeline
from stretto.models.pipeline.stage import StageRunner
from stretto.models.pipeline.training_walk import TrainingWalk, Watcher
from stretto.models.pipeline.units import units_in
from stretto.overlap.gradients import WeightGradients
from stretto.overlap.pipeline import Action


class _NoPipe(Pipe):
    def send(self, x: Tensor, rank: int) -> None:
        pass

    def receive(self, inbox: Tensor, rank: int) -> Callable[[], Tensor]:
        return inbox.zero_


def warm_up(pipeline: Pipeline, batch: Inputs, actions: Sequence[Action], gradients: WeightGradients) -> None:
    """Run this rank's actions of a step's first micro-batch on zeros, and clear the sums of `gradients`.

    It is for the built-in model, on which that leaves no trace. A user's sublayers may keep state.
    """
    units = units_in([batch], [0], pipeline.model.decoder.group.size)
    runner, watcher = StageRunner(pipeline.model, gradients), Watcher(lambda _: None, lambda _: None)
    walk = TrainingWalk(pipeline.route(), runner, units, gradients, watcher)
    walk.pipe = _NoPipe(None)
    walk.run(actions)
    for total in gradients.sums.values():
        total.zero_()
