"""Watches over a user's code in and around the blocks, so that a mistake raises and never trains wrongly."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stretto.comm import Group
from stretto.errors import StrettoError
from stretto.nn.audit import Audit
from stretto.nn.builtin import is_builtin
from stretto.nn.norm import fused
from stretto.nn.output_scale import constant_factor
from stretto.nn.replicated import is_alias
from stretto.nn.sharding import ShardedModule, shards
from stretto.ops.moves import JOIN
from stretto.overlap import Slice
from stretto.overlap.scope import STEP
from stretto.overlap.slices import Past
from stretto.overlap.steps import Given, Runner, Step, StepResult
from stretto.runtime.capture import is_capturing
from stretto.runtime.modes import tensors_in
from stretto.runtime.private import count_hooks, is_counting_flops, next_node_number, node_number

CHECK_EVERY = 4  # passes between two comparisons of the ranks, each of which makes the host wait
SAMPLE = 256  # values of each replicated parameter that are compared
# A weight that starts at zero hides what lies behind it, so a sublayer is audited again after some updates.
AUDITED_PASSES = (1, 4, 16, 64)
type Audits = dict[Hashable, bool]  # whether each step is audited in one pass over a micro-batch

_DRIFTED = (
    "The ranks of a tensor-parallel group do not agree on the weights that all of them hold. "
    "torch.nn.utils.clip_grad_norm_ causes that, because it sees one rank's shards: "
    "use stretto.nn.clip_grad_norm_(model, max_norm). Otherwise, check that all ranks load and update alike."
)
_UNEQUAL_NORMS = (
    "A block's norm has a hook on some ranks only. A hook moves the norm out of the exchange, and the ranks "
    "must agree on that: register it on all of them. So it is with a block's output scale, and with all of a "
    "sublayer that has a norm across all heads or a layer embedding."
)
_UNSEEN = (
    "A sublayer used a tensor that needs a gradient and is no attribute of its modules: it came through a "
    "closure, a list, a hook or parameters(). Each rank would get only a part of that gradient. "
    "Read it as an attribute of a module in the sublayer."
)
_WAY_OUT = " If you are sure that the sublayer is right, give it the attribute stretto_audit = False."


class Guards:
    """What a decoder remembers of its checks, from one pass to the next."""

    def __init__(self) -> None:
        self.passes = 0
        self.passes_of: Counter[Hashable] = Counter()  # of each step with a user's code, in each mode

    def compare_ranks(self, modules: Sequence[nn.Module], group: Group, device: torch.device) -> None:
        """Now and then, raise unless the ranks agree on what they must."""
        if group.size == 1 or not torch.is_grad_enabled() or device.type == "meta" or is_capturing(device):
            return
        self.passes += 1
        if self.passes % CHECK_EVERY != 1:
            return
        whole = nn.ModuleList(modules)
        # ZeRO-3 has a parameter's values here only now and then, and does its own clipping.
        copies = [s.parameter for s in shards(whole) if s.is_replicated and not hasattr(s.parameter, "ds_id")]
        values = [_local(p).detach().flatten()[:SAMPLE] for p in copies if p.requires_grad]
        shortcuts = torch.tensor([sum(map(_has_shortcut, whole.modules()))], dtype=torch.float32)
        by_rank = group.move(torch.cat([shortcuts.to(device), *values])[None], JOIN)
        apart = (by_rank - by_rank[0]).abs().amax(0)
        if apart[0]:
            raise StrettoError(_UNEQUAL_NORMS)
        # Three or more replicas may sum a gradient in another order on each rank, which is no mistake.
        coarsest = max((torch.finfo(x.dtype).eps for x in values), default=0)
        rounding = max(1e-4, 16 * coarsest) if dist.get_world_size() > 2 * group.size else 0.0
        if len(apart) > 1 and apart.max() > rounding * by_rank[:, 1:].abs().max():
            raise StrettoError(_DRIFTED)


class StepGuard:
    """Runs the steps of one pass that have a user's code, and audits them in their first passes.

    It makes no collective, because a hook may be there on one rank alone.
    """

    def __init__(
        self,
        guards: Guards,
        runner: Runner,
        steps: Sequence[Step],
        group: Group,
        slices: Sequence[Slice],
        audits: Audits,
    ) -> None:
        self.passes_of, self.runner, self.steps, self.group = guards.passes_of, runner, steps, group
        self.sliced = len(slices) > 1 or slices[0].reads_past or slices[0].leaves_past
        self.first_node = next_node_number()
        device = slices[0].positions.device
        watched = is_capturing(device) or is_counting_flops() or device.type == "meta"
        self.can_audit = (self.sliced or group.size > 1) and max(map(len, slices)) > 1 and not watched
        self.audits = audits

    def run(
        self, step: Step, x: Tensor, h: Tensor | None, slice: Slice, past: Past, given: Given
    ) -> StepResult:
        first_node = next_node_number()
        case = step.modules, torch.is_grad_enabled(), self.sliced
        if self.can_audit and case not in self.audits:
            self.audits[case] = self._is_due(step)
        if self.can_audit and self.audits[case]:
            result = self._run_audited(step, x, h, slice, past, given)
        else:
            result = self.runner(step, x, h, slice, past, (), given)
        self._label_nodes(step, result, x, first_node)
        return result

    def _is_due(self, step: Step) -> bool:
        parts = [part for module in step.modules for part in module.modules()]
        case = tuple((p, p.training, count_hooks(p)) for p in parts), torch.is_grad_enabled(), self.sliced
        self.passes_of[case] += 1
        return self.passes_of[case] in AUDITED_PASSES and all(
            getattr(p, "stretto_audit", True) for p in parts
        )

    def _run_audited(
        self, step: Step, x: Tensor, h: Tensor | None, slice: Slice, past: Past, given: Given
    ) -> StepResult:
        is_on_shard = self.group.size > 1 and step.post_norm is not None
        audit = Audit(step, self.group, self.sliced or is_on_shard)
        # The audit watches single operations. The compiler would hide them, and "cheap" count them.
        plain = Runner("none" if self.runner.recompute == "none" else "full")
        result = plain(audit.step, x, h, slice, past, (), given)
        if self.group.size > 1 and self._reads_unseen_tensor(
            result, tensors_in((x, past, given)), audit.weights
        ):
            audit.faults.append(_UNSEEN)
        if audit.faults:
            self.passes_of.clear()  # so that another try is refused too
            raise StrettoError(audit.faults[0] + _WAY_OUT)
        return result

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

    def _reads_unseen_tensor(self, result: StepResult, given: list[Tensor], weights: set[Tensor]) -> bool:
        """Whether a gradient leaves the step other than by an exchange, an alias or a sharded weight."""
        inputs = {tensor.grad_fn for tensor in given}

        def is_known(node: Any) -> bool:
            of_this_pass = not _is_leaf(node) and node_number(node) >= self.first_node
            return node in inputs or (of_this_pass and (is_alias(node) or STEP in node.metadata))

        modules = nn.ModuleList(module for step in self.steps for module in step.modules)
        layers = (module for module in modules.modules() if isinstance(module, ShardedModule))
        sharded = weights.union(*(layer.sharded_parameters() for layer in layers))
        return any(_is_leaf(n) and n.variable not in sharded for n in _nodes_behind(result, is_known))


def _has_shortcut(module: nn.Module) -> bool:
    """Whether the schedule makes other collectives for it than it would with a hook there."""
    if getattr(module, "sums_over_ranks", False):
        return is_builtin(module)
    return fused(module) is not None or constant_factor(module) is not None


def _nodes_behind(result: StepResult, stops: Any) -> Iterator[Any]:
    """The autograd nodes that a step's results were made by, as far as those where `stops`."""
    pending = [x.grad_fn for x in tensors_in(result._replace(h=None))]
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
