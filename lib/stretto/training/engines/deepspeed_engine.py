"""ZeRO stages 2 and 3 and optimizer offload, through DeepSpeed's public API.

DeepSpeed partitions, reduces and gathers. The norm, the clipping and AdamW stay ours, so that all stages
do the same arithmetic. What the public API does not give comes from `deepspeed_internals`.
"""

import contextlib
import io
import logging
import math
import os
import warnings
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stretto.comm.mesh import Mesh, gather
from stretto.config import OptimConfig
from stretto.data import Batch
from stretto.errors import StrettoError
from stretto.nn import DecoderBlockBase, Fill, Shard
from stretto.nn.builtin import is_builtin
from stretto.runtime.seeds import seed_dropout
from stretto.training.engines import deepspeed_internals as internals
from stretto.training.engines.base import Engine, adopt
from stretto.training.engines.lockstep import Lockstep
from stretto.training.engines.regather import regathering
from stretto.training.engines.state import Partition, Segment, StateView, segments_within

BUCKET = 1 << 24  # most elements in one reduction; DeepSpeed keeps two buffers of this size


class DeepSpeedEngine(Engine):
    """What the stages share."""

    def __init__(
        self,
        model: nn.Module,
        fill: Fill,
        mesh: Mesh,
        optim: OptimConfig,
        dtype: torch.dtype,
        stage: int,
        offload: bool,
        overlap_reduction: bool,
    ) -> None:
        # Only the built-in model is known to use all its parameters, in one order, whatever the batch.
        # This has to be asked before any hook is added.
        self.same_path_always = all(gather(is_builtin(model), mesh.control))
        super().__init__(model, mesh, optim, dtype)
        self.stage, self.offload, self.overlap_reduction = stage, offload, overlap_reduction
        for group in self.groups:  # DeepSpeed leaves empty parameters out of its layouts
            group.shards[:] = [shard for shard in group.shards if all(shard.local_shape)]
        if not all(gather(all(group.shards for group in self.groups), mesh.control)):
            raise StrettoError(
                f"At parallel.tp={mesh.tp} some rank has no share of the weights or the biases, which "
                "DeepSpeed cannot handle. Lower parallel.tp, or set parallel.zero=0 or 1, without offload."
            )
        self.mpu = _connect(mesh)
        self.lockstep: Lockstep | None = None
        if mesh.dp_group is not None and not self.same_path_always:
            replicas = dist.get_process_group_ranks(mesh.dp_group)
            self.lockstep = Lockstep(_shared_group(replicas, mesh, "gloo"))
        self.watched: dict[str, nn.Module] = {}  # the modules whose calls start collectives

        fill = self._source(fill)
        for shard in self.shards:
            adopt(shard.parameter, self._filled(shard, fill).to(dtype))
            self._place(shard)
            if shard.parameter.requires_grad:  # hooks run in the order of adding, so before DeepSpeed's
                hook = partial(_gradient_arrived, shard.name, self.lockstep)
                shard.parameter.register_post_accumulate_grad_hook(hook)
        self.client = _ClientOptimizer([[s.parameter for s in group.shards] for group in self.groups])
        with contextlib.redirect_stdout(io.StringIO()):  # stage 3 prints its statistics at any log level
            self.deepspeed = self.module = self._start()
        # DeepSpeed's globals keep the model alive until this runs. Nothing that DeepSpeed holds refers to
        # this engine, so it also runs when an engine is dropped without `release`.
        self.teardown = weakref.finalize(self, self.deepspeed.destroy)
        self.teardown.atexit = False

        self.masters = internals.flat_masters(self.deepspeed.optimizer, self.client, stage)
        self.partitions = list(self._partitions())
        for partition in self.partitions:
            # DeepSpeed took its masters from the rounded weights.
            for segment in partition.segments:
                values = self._filled(segment.shard, fill).flatten()[segment.start :]
                partition.master[segment.place] = values[: segment.place.stop - segment.place.start]
        self.publish()

    def accumulate(
        self, batches: Sequence[Batch], scale: float, seeds: Sequence[int] | None = None
    ) -> Tensor:
        losses = []
        for index, batch in enumerate(batches):
            if seeds:
                seed_dropout(self.mesh.device, seeds[index])
            losses.append(self._accumulate(batch, scale, last=index == len(batches) - 1))
        return torch.stack(losses).sum()

    def _accumulate(self, batch: Batch, scale: float, last: bool) -> Tensor:
        self.deepspeed.set_gradient_accumulation_boundary(last)
        with self._one_pass():
            end = self.lockstep.end_of_backward(self.mesh.device) if self.lockstep else None
            loss = self._loss(batch) * scale
            # Stage 3 cannot be told to sum instead of averaging.
            root = loss * self.mesh.replicas if self.stage == 3 else loss
            self.deepspeed.backward(root if end is None else root + end, scale_wrt_gas=False)
        return loss.detach()

    def evaluate(self, batch: Batch) -> Tensor:
        with self._one_pass():
            return super().evaluate(batch)

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        if self.offload and self.mesh.device.type == "cuda":
            torch.cuda.synchronize(self.mesh.device)  # gradients are still on their way to the host
        grads = internals.flat_gradients(self.deepspeed.optimizer, self.masters, self.offload)
        norm = self._norm(grads, partitioned=True)
        del grads  # DeepSpeed frees them one group at a time
        scale = self._begin_update(norm)

        def update(group: int, grad: Tensor) -> None:
            self._update(self.partitions[group], grad, None, lr, scale.to(grad.device))

        self.client.update = update
        try:
            self.deepspeed.step()
        finally:
            self.client.update = None
        return norm

    def release(self) -> None:
        """Shut DeepSpeed down. The engine can still save and generate, but it runs no more passes."""
        self.teardown()

    def _one_pass(self) -> contextlib.AbstractContextManager[None]:
        if not self.teardown.alive:
            raise RuntimeError("This engine was released, and DeepSpeed no longer serves its passes.")
        return self.lockstep.watch(self.watched) if self.lockstep else contextlib.nullcontext()

    def _initialize(self, module: nn.Module, **zero_options: Any) -> Any:
        size = sum(math.prod(shard.local_shape) for group in self.groups for shard in group.shards)
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": 1,  # unused: `accumulate` says where a step ends
            "gradient_clipping": 0.0,
            "gradient_allreduce_op": "mean" if self.stage == 3 else "sum",
            # Our norm finds a gradient that is not finite, without waiting for the GPU.
            "bf16": {"enabled": self.dtype == torch.bfloat16, "check_grad_overflow": False},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU twice a step
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,  # which would be compiled on first use
            "zero_optimization": {
                "stage": self.stage,
                "reduce_bucket_size": min(BUCKET, size // 8 + 1),
                **zero_options,
            },
        }
        if self.offload:
            offload = {"device": "cpu", "pin_memory": self.mesh.device.type == "cuda"}
            config["zero_optimization"]["offload_optimizer"] = offload
        return deepspeed.initialize(model=module, optimizer=self.client, mpu=self.mpu, config=config)[0]

    def _place(self, shard: Shard) -> None:
        """Called as soon as a parameter has its values, before the next one gets any."""

    @abstractmethod
    def _start(self) -> Any:
        """Hand the model to DeepSpeed, and return its engine."""

    @abstractmethod
    def _partitions(self) -> Iterator[Partition]: ...


class ShardedOptimizerEngine(DeepSpeedEngine):
    """Stages 1 and 2: each group is one flat tensor, of which a replica keeps one stretch's masters."""

    def publish(self) -> None:
        for group in self.groups:
            for shard in group.shards:
                shard.parameter.data.copy_(deepspeed.utils.safe_get_full_fp32_param(shard.parameter))

    def _start(self) -> Any:
        return self._initialize(
            self.model,
            # With overlap, stage 1 forgets a parameter that the step's last micro-batch does not use.
            overlap_comm=self.overlap_reduction and (self.stage == 2 or self.same_path_always),
            parameter_alignment=True,
            use_multi_rank_bucket_allreduce=False,  # sending a stretch to its owner alone halves the bytes
            compute_grad_norm=self.offload,  # ours is the one that counts, but offload insists
        )

    def _partitions(self) -> Iterator[Partition]:
        for group, master in zip(self.groups, self.masters, strict=True):
            own = slice(self.mesh.replica * len(master), (self.mesh.replica + 1) * len(master))
            starts = {shard: internals.offset_in_group(shard.parameter) for shard in group.shards}
            places = [(shard, slice(at, at + shard.parameter.numel())) for shard, at in starts.items()]
            segments = segments_within(own, places)
            yield Partition(group, master.detach(), segments)


class ShardedWeightsEngine(DeepSpeedEngine):
    """Stage 3: a replica keeps one stretch of every parameter, and gathers a block while it runs."""

    def _accumulate(self, batch: Batch, scale: float, last: bool) -> Tensor:
        with regathering(self.units):
            return super()._accumulate(batch, scale, last)

    @contextlib.contextmanager
    def _one_pass(self) -> Iterator[None]:
        internals.keep_gathered(self.resident)
        try:
            with super()._one_pass():
                yield
        except RuntimeError as error:
            if not internals.is_untraced_read(error):
                raise
            raise StrettoError(
                "The model read a parameter outside its module's call, and earlier passes had not, which "
                "DeepSpeed's stage 3 cannot follow. Call the module instead, or set parallel.zero=0 or 1, "
                "without offload."
            ) from error

    def publish(self) -> None:
        self.deepspeed.empty_partition_cache()  # whatever is gathered has the old values
        for partition in self.partitions:
            for segment in partition.segments:
                _, weights = self._stretch(segment.shard)
                weights.copy_(partition.master[segment.place])

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        self.deepspeed.empty_partition_cache()  # this also waits for prefetches
        # Without DeepSpeed's hooks the model is an ordinary one, so replicas need not generate in step.
        unhooked = contextlib.ExitStack()
        if self.teardown.alive:
            unhooked.enter_context(deepspeed.zero.unwrap_model_for_generation(self.deepspeed))
        else:
            unhooked.enter_context(deepspeed.zero.GatheredParameters(self.model.parameters()))
        try:
            with super().whole():
                yield
        finally:
            # DeepSpeed adds its hooks again here. It would skip that if it saw an exception.
            with _without_children(self.blocks):
                unhooked.close()

    def _place(self, shard: Shard) -> None:
        deepspeed.zero.Init(
            module=nn.ParameterList([shard.parameter]),
            data_parallel_group=self.mpu.get_data_parallel_group(),
            dtype=self.dtype,
            mem_efficient_linear=False,  # it would replace F.linear for the whole process; see regather.py
        )
        if self.lockstep:
            callback = partial(self.lockstep.agree, f"a read of {shard.name}")
            internals.before_gather_on_access(shard.parameter, callback)

    def _start(self) -> Any:
        self.blocks = [module for module in self.model.modules() if isinstance(module, DecoderBlockBase)]
        with _without_children(self.blocks):
            self.watched = {name or "the model": module for name, module in self.model.named_modules()}
        self.units: dict[nn.Module, list[nn.Parameter]] = {}  # the weights that each call gathers
        for module in self.watched.values():
            if weights := list(module.parameters(recurse=module in self.blocks)):
                self.units[module] = weights
        sizes = {shard.parameter: math.prod(shard.local_shape) for shard in self.shards}
        largest = max(sum(sizes[weight] for weight in weights) for weights in self.units.values())
        root = _Root(self.model)
        # A block is gathered as one, with no hooks inside to break a compiled sublayer. DeepSpeed's leaf
        # modules would do that too, but they reduce all of a block's gradients when its input gets one, and
        # take zeros for those that come later: all replicated parameters', and all after a frozen input.
        with _without_children(self.blocks):
            engine = self._initialize(
                root,
                overlap_comm=self.overlap_reduction,
                stage3_param_persistence_threshold=0,
                stage3_model_persistence_threshold=0,
                # Hold the running unit and the next. By default up to a billion weights would stay gathered.
                stage3_max_reuse_distance=0,
                stage3_prefetch_bucket_size=largest,
                stage3_max_live_parameters=2 * largest,
                sub_group_size=1 << 62,  # one flat master for each parameter group
                leaf_module={"classes": []},
            )
        for block in self.blocks:
            for parameter in block.parameters():
                deepspeed.zero.register_external_parameter(block, parameter)
        # The decoder applies norms and sums replicated parameters' gradients outside their blocks, so these
        # must stay whole. So must empty parameters, which DeepSpeed's hooks fail to gather on their own.
        in_blocks = {parameter for block in self.blocks for parameter in block.parameters()}
        self.resident = [
            shard.parameter
            for shard in self.shards
            if len(shard.shape) < 2
            or 0 in shard.local_shape
            or (shard.holders and shard.parameter in in_blocks)
        ]
        return engine

    def _partitions(self) -> Iterator[Partition]:
        for group, master in zip(self.groups, self.masters, strict=True):
            segments, end = [], 0
            for shard in group.shards:
                start, values = self._stretch(shard)
                segments.append(Segment(shard, start, slice(end, end + len(values)), writes=True))
                end += len(internals.local_weights(shard.parameter))
            yield Partition(group, master.detach(), segments)

    def _frozen_views(self) -> list[StateView]:
        return [StateView("weights", shard, *self._stretch(shard), shard.owner) for shard in self.frozen]

    def _stretch(self, shard: Shard) -> tuple[int, Tensor]:
        """Where this replica's stretch of a parameter starts, and its values without the padding."""
        padded = internals.local_weights(shard.parameter).detach()
        start = self.mesh.replica * len(padded)
        return start, padded[: max(math.prod(shard.local_shape) - start, 0)]


class _Root(nn.Module):
    """What stage 3 takes for the model.

    The outermost module keeps a hook with a collective in it even for generation, so it cannot be the model.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.weights = nn.ParameterList(model.parameters())  # DeepSpeed finds these while blocks hide theirs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


@contextlib.contextmanager
def _without_children(modules: list[DecoderBlockBase]) -> Iterator[None]:
    """Hide what lies within these modules from DeepSpeed, which hooks every module that it finds."""
    with contextlib.ExitStack() as restore:
        for module in modules:
            # A child that has two names is listed under only one at a time.
            while children := list(module.named_children()):
                for name, child in children:
                    restore.callback(module.add_module, name, child)
                    module.add_module(name, None)
        yield


class _ClientOptimizer(torch.optim.Optimizer):
    """DeepSpeed swaps each group's parameters for its flat master, and steps one group at a time."""

    def __init__(self, groups: list[list[nn.Parameter]]) -> None:
        super().__init__([{"params": members, "group": i} for i, members in enumerate(groups)], {})
        self.update: Callable[[int, Tensor], None] | None = None  # set during the engine's step

    def step(self, closure: Any = None) -> Any:
        assert self.update is not None
        for group in self.param_groups:
            for master in group["params"]:
                self.update(group["group"], master.grad)


def _gradient_arrived(name: str, lockstep: Lockstep | None, parameter: Tensor) -> None:
    if lockstep:
        lockstep.agree(f"{'no' if parameter.grad is None else 'a'} gradient of {name}")
    if parameter.grad is not None and parameter.grad.is_sparse:  # DeepSpeed takes dense gradients only
        parameter.grad = parameter.grad.to_dense()


def _connect(mesh: Mesh) -> SimpleNamespace:
    """Point DeepSpeed at our groups. The result is its `mpu`, which it wants even for groups of one."""
    deepspeed.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    internals.skip_shared_memory_kernels()
    if mesh.device.type == "cuda":  # DeepSpeed picks its card by this
        os.environ["LOCAL_RANK"] = str(torch.empty(0, device=mesh.device).device.index)
    os.environ.setdefault("LOCAL_RANK", "0")
    if not dist.is_initialized():
        backend = "nccl" if mesh.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed()
    answers: dict[str, Any] = {}
    for axis, own in (("model", mesh.tp_group), ("data", mesh.dp_group)):
        group = own or _shared_group([mesh.rank], mesh)
        answers[f"get_{axis}_parallel_group"] = lambda group=group: group
        answers[f"get_{axis}_parallel_rank"] = group.rank
        answers[f"get_{axis}_parallel_world_size"] = group.size
    return SimpleNamespace(**answers)


_GROUPS: weakref.WeakKeyDictionary[Any, dict[Any, ProcessGroup]] = weakref.WeakKeyDictionary()


def _shared_group(ranks: list[int], mesh: Mesh, backend: str | None = None) -> ProcessGroup:
    """A group of `ranks` that the mesh lacks. All ranks call this together, each naming its own group.

    An engine needs its groups even after `release`, so it cannot destroy them. Instead all jobs in one world
    share them, and they are destroyed with that world.
    """
    layout = tuple(sorted(set(gather(tuple(ranks), mesh.control))))
    groups = _GROUPS.setdefault(dist.group.WORLD, {})
    if (layout, backend) not in groups:
        rows = [list(row) for row in layout]
        group, _ = dist.new_subgroups_by_enumeration(rows, backend=backend)
        assert isinstance(group, ProcessGroup)
        groups[layout, backend] = group
    return groups[layout, backend]
