"""Watches over a user's code in and around the blocks, so that a mistake raises and never trains wrongly."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stretto.comm import Group
from stretto.errors import StrettoError
from stretto.nn.audit import Audit
from stretto.nn.replicated import is_alias
from stretto.nn.sharding import ShardedModule, shards
from stretto.ops.moves import JOIN
from stretto.overlap import Slice
from stretto.overlap.scope import STEP
from stretto.overlap.slices import Past
from stretto.overlap.steps import Runner, Step, StepResult
from stretto.runtime.capture import is_capturing
from stretto.runtime.private import next_node_number, node_number

DRIFT_CHECK_EVERY = 4  # passes; a check makes the host wait for the device
DRIFT_SAMPLE = 256  # values of each replicated parameter

_DRIFTED = (
    "The ranks of a tensor-parallel group no longer agree on the weights that all of them hold. "
    "torch.nn.utils.clip_grad_norm_ causes that, because it sees one rank's shards: "
    "use stretto.nn.clip_grad_norm_(model, max_norm). Otherwise, check that all ranks load and update alike."
)
_UNSEEN = (
    "A sublayer used a tensor that needs a gradient and is no attribute of its modules: it came through a "
    "closure, a list, a hook or parameters(). Each rank would get only a part of that gradient. "
    "Read it as an attribute of a module in the sublayer."
)


class Guards:
    """What a decoder remembers of its checks, from one pass to the next."""

    def __init__(self) -> None:
        self.audited: set[Hashable] = set()
        self.passes = 0

    def check_for_drift(self, modules: Sequence[nn.Module], group: Group, device: torch.device) -> None:
        if group.size == 1 or not torch.is_grad_enabled() or device.type == "meta" or is_capturing(device):
            return
        self.passes += 1
        if self.passes % DRIFT_CHECK_EVERY:
            return
        copies = [s.parameter for s in shards(nn.ModuleList(modules)) if s.is_replicated]
        # ZeRO-3 has a parameter's values here only now and then, and does its own clipping.
        trained = [p for p in copies if p.requires_grad and not hasattr(p, "ds_id")]
        values = [_local(p).detach().flatten()[:DRIFT_SAMPLE] for p in trained]
        if not sum(map(len, values)):
            return
        by_rank = group.move(torch.cat(values)[None], JOIN)
        # Three or more replicas may sum a gradient in another order on each rank, which is no mistake.
        coarsest = max(torch.finfo(x.dtype).eps for x in values)
        rounding = max(1e-4, 16 * coarsest) if dist.get_world_size() > 2 * group.size else 0.0
        if (by_rank - by_rank[0]).abs().max() > rounding * by_rank.abs().max():
            raise StrettoError(_DRIFTED)


class StepGuard:
    """Runs the steps of one pass that have a user's code, and audits each on the first slice it meets."""

    def __init__(
        self, guards: Guards, runner: Runner, steps: Sequence[Step], group: Group, slices: Sequence[Slice]
    ) -> None:
        self.audited, self.runner, self.steps, self.group = guards.audited, runner, steps, group
        self.sliced, self.first_node = len(slices) > 1, next_node_number()

    def run(self, step: Step, x: Tensor, h: Tensor | None, slice: Slice, past: Past) -> StepResult:
        first_node, case = next_node_number(), self._case(step)
        if case in self.audited or not self._can_audit(x):
            result = self.runner(step, x, h, slice, past)
        else:
            audit = Audit(step, self.group, self.sliced)
            # The audit watches single operations. The compiler would hide them, and "cheap" count them.
            plain = Runner("none" if self.runner.recompute == "none" else "full")
            result = plain(audit.step, x, h, slice, past)
            if self.group.size > 1 and self._reads_unseen_tensor(result, x, past, audit.weights):
                audit.faults.append(_UNSEEN)
            # One rank may see what another cannot, and all must stop.
            if faults := [fault for found in self.group.gather(audit.faults) for fault in found]:
                raise StrettoError(faults[0])
            self.audited.add(case)
        self._label_nodes(step, result, x, first_node)
        return result

    def _case(self, step: Step) -> Hashable:
        modules = tuple((part, part.training) for module in step.modules for part in module.modules())
        return modules, torch.is_grad_enabled(), self.sliced

    def _can_audit(self, x: Tensor) -> bool:
        divided = self.sliced or self.group.size > 1
        return divided and len(x) > 1 and not x.is_meta and not is_capturing(x.device)

    def _label_nodes(self, step: Step, result: StepResult, x: Tensor, first_node: int) -> None:
        """Let a checkpoint within the sublayer find its way back into the step."""
        for node in _nodes_behind(result, lambda node: _is_leaf(node) or node_number(node) < first_node):
            if self.group.size > 1 and node.name() == "CheckpointFunctionBackward":
                # It builds its graph after the pass has ended, when nothing sums replicated gradients.
                raise StrettoError("A checkpoint within a sublayer needs use_reentrant=False.")
            node.metadata[STEP] = step.modules
        entrance: Any = x.grad_fn
        if entrance is not None:  # a later step may read what this one has made of it
            entrance.metadata.setdefault(STEP, ())

    def _reads_unseen_tensor(self, result: StepResult, x: Tensor, past: Past, weights: set[Tensor]) -> bool:
        """Whether a gradient leaves the step other than by an exchange, an alias or a sharded weight."""
        inputs = {tensor.grad_fn for tensor in (x, *past)}

        def is_known(node: Any) -> bool:
            of_this_pass = not _is_leaf(node) and node_number(node) >= self.first_node
            return node in inputs or (of_this_pass and (is_alias(node) or STEP in node.metadata))

        modules = nn.ModuleList(module for step in self.steps for module in step.modules)
        layers = (module for module in modules.modules() if isinstance(module, ShardedModule))
        sharded = weights.union(*(layer.sharded_parameters() for layer in layers))
        return any(_is_leaf(n) and n.variable not in sharded for n in _nodes_behind(result, is_known))


def _nodes_behind(result: StepResult, stops: Any) -> Iterator[Any]:
    """The autograd nodes that a step's results were made by, as far as those where `stops`."""
    pending = [x.grad_fn for x in (result.y, *result.present, *result.losses, *result.loss_terms)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and not stops(node):
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


def _is_leaf(node: Any) -> bool:
    return hasattr(node, "variable")


def _local(parameter: Any) -> Tensor:
    """This rank's part of what FSDP2 may have sharded over the replicas."""
    return parameter.to_local() if hasattr(parameter, "to_local") else parameter
