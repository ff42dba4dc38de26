"""All that Stretto assumes of DeepSpeed beyond its public API. A test pins each function.

DeepSpeed's `safe_*` accessors return copies, most of them gathered from all replicas. Checkpoints and the
global norm need views of what this replica holds, and have to know where that lies in the model.
"""

from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn


def flat_masters(zero: Any, client: torch.optim.Optimizer, stage: int) -> list[Tensor]:
    """This replica's fp32 master weights, as one flat tensor for each parameter group.

    `zero` is the optimizer that `deepspeed.initialize` returned, and `client` the one that it was given.
    """
    if stage == 3:
        return list(zero.fp32_partitioned_groups_flat)
    return [group["params"][0] for group in client.param_groups]


def flat_gradients(zero: Any, masters: list[Tensor], offload: bool) -> list[list[Tensor]]:
    """Between a step's last backward and its update: views of each master's summed gradient, in order."""
    if not offload:
        return [[grad.view(-1) for grad in zero.averaged_gradients[i]] for i in range(len(masters))]
    grads = []
    for master in masters:
        assert master.grad is not None
        grads.append([master.grad])
    return grads


def offset_in_group(parameter: nn.Parameter) -> int:
    """At stages 1 and 2: where the parameter starts in the replicas' flat masters, laid end to end."""
    return int(parameter.storage_offset())


def local_weights(parameter: Any) -> Tensor:
    """At stage 3: a view of this replica's equal share of the flattened parameter, with any padding.

    A flat master holds these shares of its group's parameters, in their order.
    """
    return parameter.ds_tensor


def keep_gathered(parameters: list[Any]) -> None:
    """At stage 3: gather these, and have no module free them before the next update.

    The config can choose persistent parameters only by size, and that holds only once a pass is traced.
    """
    for parameter in parameters:
        parameter.ds_persist = parameter.is_external_param = True
    if parameters:
        parameters[0].all_gather(param_list=parameters)  # it skips those that are there already


def before_gather_on_access(parameter: Any, callback: Callable[[], None]) -> None:
    """At stage 3: call back before DeepSpeed gathers a parameter that was read outside its module's call."""
    all_gather = parameter.all_gather

    def announced(*args: Any, **kwargs: Any) -> Any:
        callback()
        return all_gather(*args, **kwargs)

    parameter.all_gather = announced


def is_untraced_read(error: RuntimeError) -> bool:
    """At stage 3: whether DeepSpeed failed because such a read was not in the pass that it traced."""
    return str(error).startswith("tracing error")


def skip_shared_memory_kernels() -> None:
    """On a CPU, DeepSpeed would spend a minute compiling an all-reduce, and fail without a compiler."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
