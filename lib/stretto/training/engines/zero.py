"""ZeRO stages 1 to 3 on DeepSpeed's engine. No other file imports DeepSpeed.

DeepSpeed partitions, reduces and gathers. The norm, the clipping and AdamW stay ours, so that all stages
do the plain engine's arithmetic. This reaches into DeepSpeed's optimizers, so its version is pinned.
"""

import contextlib
import io
import logging
import math
import os
import warnings
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.config import ZERO_OPTIMIZATION
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn

from stretto.comm.mesh import Mesh, gather
from stretto.config import OptimConfig
from stretto.data import Batch
from stretto.errors import StrettoError
from stretto.models.language_model import LanguageModel
from stretto.nn import DecoderBlockBase, Fill, Shard
from stretto.training.engines.base import Engine, adopt
from stretto.training.engines.regather import regathering
from stretto.training.engines.state import Part, Partition, Segment

BUCKET = 1 << 24  # most elements in one reduction; DeepSpeed keeps two buffers of this size


class ZeroEngine(Engine):
    """What the three stages share."""

    def __init__(
        self,
        model: nn.Module,
        fill: Fill,
        mesh: Mesh,
        optim: OptimConfig,
        dtype: torch.dtype,
        stage: int,
        offload: bool,
    ) -> None:
        super().__init__(model, mesh, optim, dtype)
        self.stage, self.offload = stage, offload
        for group in self.groups:  # DeepSpeed leaves empty parameters out of its layouts
            group.shards[:] = [shard for shard in group.shards if all(shard.local_shape)]
        if not all(gather(all(group.shards for group in self.groups), mesh.control)):
            raise StrettoError(
                f"At parallel.tp={mesh.tp} some rank has no share of the weights or the biases, "
                "which DeepSpeed cannot handle. Lower parallel.tp, or set parallel.zero=0."
            )
        self.mpu = _connect(mesh)
        fill = self._source(fill)
        for shard in self.shards:
            adopt(shard.parameter, self._filled(shard, fill).to(dtype))
            self._place(shard)
        self._watch_gradients()
        self.adam = _Adam(
            [[s.parameter for s in group.shards] for group in self.groups],
            self._apply,
        )
        with contextlib.redirect_stdout(io.StringIO()):  # stage 3 prints its statistics at any log level
            self.deepspeed = self.module = self._start()
        self.zero = self.deepspeed.optimizer
        self.partitions = list(self._partitions())
        for partition in self.partitions:
            # DeepSpeed took its masters from the rounded weights.
            for segment in partition.segments:
                values = self._filled(segment.shard, fill).flatten()[segment.start :]
                partition.master[segment.place] = values[: segment.place.stop - segment.place.start]
        self.publish()

    def _accumulate(self, batch: Batch, scale: float, last: bool) -> Tensor:
        self.deepspeed.set_gradient_accumulation_boundary(last)
        loss = self._loss(batch) * scale
        # Stage 3 cannot be told to sum instead of averaging.
        self.deepspeed.backward(loss * self.mesh.replicas if self.stage == 3 else loss, scale_wrt_gas=False)
        return loss.detach()

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        self._check_same_gradients()
        if self.offload:
            if self.mesh.device.type == "cuda":
                torch.cuda.synchronize(self.mesh.device)  # gradients are still on their way to the host
            grads = [[master.grad] for master in self._masters()]
        else:
            grads = [[g.view(-1) for g in self.zero.averaged_gradients[i]] for i in range(len(self.groups))]
        norm = self._norm(grads, partitioned=True)
        del grads  # DeepSpeed frees them one group at a time
        self.lr, self.scale = lr, self._begin_update(norm)
        self.deepspeed.step()
        return norm

    def _apply(self, group: int, grad: Tensor) -> None:
        self._update(self.partitions[group], grad, None, self.lr, self.scale.to(grad.device))

    def _start(self) -> Any:
        size = sum(math.prod(shard.local_shape) for group in self.groups for shard in group.shards)
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": 1,  # unused: `accumulate` says where a step ends
            "gradient_clipping": 0.0,
            "gradient_allreduce_op": "mean" if self.stage == 3 else "sum",
            "bf16": {"enabled": self.dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU twice a step
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,  # which would be compiled on first use
            "zero_optimization": {
                "stage": self.stage,
                "reduce_bucket_size": min(BUCKET, size // 8 + 1),
                **self._options(),
            },
        }
        if self.offload:
            offload = {"device": "cpu", "pin_memory": self.mesh.device.type == "cuda"}
            config["zero_optimization"]["offload_optimizer"] = offload
        parsed = DeepSpeedConfig(config, self.mpu)
        return _DeepSpeed(None, self.model, self.adam, mpu=self.mpu, config=config, config_class=parsed)

    def _watch_gradients(self) -> None:
        """DeepSpeed takes dense gradients only, and assumes that they arrive alike on all replicas."""
        self.arrivals = 0  # a checksum of their order in this step

        def arrived(name: bytes, parameter: Tensor) -> None:
            self.arrivals = zlib.crc32(name, self.arrivals)
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()

        for shard in self.shards:
            if shard.parameter.requires_grad:  # hooks run in the order of adding, so before DeepSpeed's
                shard.parameter.register_post_accumulate_grad_hook(partial(arrived, shard.name.encode()))

    def _check_same_gradients(self) -> None:
        mine, self.arrivals = self.arrivals, 0
        if isinstance(self.model, LanguageModel):  # it uses all its parameters in every pass
            return
        ranks = gather(mine, self.mesh.control)
        if ranks != ranks[: self.mesh.tp] * self.mesh.replicas:
            raise StrettoError(
                "The replicas used different parameters in one step, and DeepSpeed would mix up their "
                "gradients. Set parallel.zero=0, or make the model use the same modules for all data."
            )

    def _place(self, shard: Shard) -> None:
        """Called as soon as a parameter has its values, before the next one gets any."""

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """The stage's own keys of `zero_optimization`."""

    @abstractmethod
    def _masters(self) -> list[Any]:
        """DeepSpeed's flat fp32 partition of each group."""

    @abstractmethod
    def _partitions(self) -> Iterator[Partition]: ...


class ShardedOptimizerEngine(ZeroEngine):
    """Stages 1 and 2: each group is one flat tensor, of which a replica keeps one stretch's masters."""

    def publish(self) -> None:
        self.zero.update_lp_params()

    def _options(self) -> dict[str, Any]:
        return {
            # With overlap, stage 1 forgets a parameter that the step's last micro-batch does not use.
            "overlap_comm": self.stage == 2 or isinstance(self.model, LanguageModel),
            "parameter_alignment": True,
            # Sending a stretch to its owner alone halves the bytes. But replicas of a user's class that
            # used different parameters would then wait for each other, and never reach the refusal.
            "use_multi_rank_bucket_allreduce": not isinstance(self.model, LanguageModel),
            "compute_grad_norm": self.offload,  # ours is the one that counts, but offload insists
        }

    def _masters(self) -> list[Any]:
        return self.zero.single_partition_of_fp32_groups

    def _partitions(self) -> Iterator[Partition]:
        layouts = zip(self.groups, self._masters(), self.zero.round_robin_bit16_offsets, strict=True)
        for group, master, offsets in layouts:
            segments, mine = [], self.mesh.replica * len(master)
            for shard, offset in zip(group.shards, offsets, strict=True):
                first, stop = max(offset, mine), min(offset + shard.parameter.numel(), mine + len(master))
                if first < stop:
                    segments.append(
                        Segment(shard, first - offset, slice(first - mine, stop - mine), writes=True)
                    )
            yield Partition(group, master.detach(), segments)


class ShardedWeightsEngine(ZeroEngine):
    """Stage 3: a replica keeps one stretch of every parameter, and gathers a block while it runs."""

    def _accumulate(self, batch: Batch, scale: float, last: bool) -> Tensor:
        with regathering(self.units):
            return super()._accumulate(batch, scale, last)

    def step(self, lr: float) -> Tensor:
        norm = super().step(lr)
        self._gather(self.resident)
        return norm

    def publish(self) -> None:
        self.zero.empty_partition_cache()
        for weights, master in zip(self.zero.fp16_partitioned_groups_flat, self._masters(), strict=True):
            weights.detach().copy_(master.detach())
        self._gather(self.resident)

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        # Without its hooks the model is an ordinary one, so replicas need not generate in step.
        hooks = self.zero.parameter_offload
        hooks.partition_all_parameters()
        hooks.destroy()
        for shard in self.shards:
            self._gather([shard.parameter])
        try:
            with super().whole():
                yield
        finally:
            hooks.setup_zero_stage3_hooks()
            self.publish()

    def _place(self, shard: Shard) -> None:
        deepspeed.zero.Init(
            module=nn.ParameterList([shard.parameter]),
            data_parallel_group=self.mpu.get_data_parallel_group(),
            dtype=self.dtype,
            mem_efficient_linear=False,  # it would replace F.linear for the whole process; see regather.py
        )

    def _options(self) -> dict[str, Any]:
        return {
            "stage3_param_persistence_threshold": 0,
            "stage3_model_persistence_threshold": 0,
            "sub_group_size": 1 << 62,
        }

    def _start(self) -> Any:
        blocks = [module for module in self.model.modules() if isinstance(module, DecoderBlockBase)]
        for block in blocks:  # gathered as one, with no hooks inside to break a compiled sublayer
            deepspeed.utils.set_z3_leaf_module(block, True)
        engine = super()._start()
        _reduce_on_arrival(engine.optimizer)
        # The decoder sums replicated parameters' gradients outside their blocks, so they must stay whole.
        inside = {parameter for block in blocks for parameter in block.parameters()}
        self.resident: list[Any] = [
            s.parameter
            for s in self.shards
            if len(s.shape) < 2 or 0 in s.local_shape or (s.holders and s.parameter in inside)
        ]
        for parameter in self.resident:
            # `ds_persist` alone is ignored until DeepSpeed has traced a step.
            parameter.ds_persist = parameter.is_external_param = True
        owned = {m: [p for p in m.parameters(recurse=False) if p not in inside] for m in self.model.modules()}
        self.units = {m: own for m, own in owned.items() if own} | {b: list(b.parameters()) for b in blocks}
        return engine

    def _gather(self, parameters: list[Any]) -> None:
        for empty in (p for p in parameters if not p.ds_numel):  # DeepSpeed fails to gather nothing
            empty.data, empty.ds_status = empty.new_empty(empty.ds_shape), ZeroParamStatus.AVAILABLE
        if missing := [p for p in parameters if p.ds_status == ZeroParamStatus.NOT_AVAILABLE]:
            with torch.no_grad():
                missing[0].all_gather_coalesced(missing).wait()

    def _masters(self) -> list[Any]:
        return self.zero.fp32_partitioned_groups_flat

    def _partitions(self) -> Iterator[Partition]:
        for group, master in zip(self.groups, self._masters(), strict=True):
            segments, end = [], 0
            for shard in group.shards:
                start, values = self._stretch(shard)
                segments.append(Segment(shard, start, slice(end, end + len(values)), writes=True))
                end += len(shard.parameter.ds_tensor)  # type: ignore[attr-defined]
            yield Partition(group, master.detach(), segments)

    def _frozen_parts(self) -> list[Part]:
        return [Part("weights", shard, *self._stretch(shard), shard.owner) for shard in self.frozen]

    def _stretch(self, shard: Shard) -> tuple[int, Tensor]:
        """Where this replica's stretch of a parameter starts, and its values without the padding."""
        padded = shard.parameter.ds_tensor  # type: ignore[attr-defined]
        start = self.mesh.replica * len(padded)
        return start, padded[: max(math.prod(shard.local_shape) - start, 0)]


class _DeepSpeed(deepspeed.DeepSpeedEngine):
    def _do_optimizer_sanity_check(self, optimizer: torch.optim.Optimizer) -> str:
        """Stage 1 with bf16 weights and fp32 gradients would get another optimizer, which has no overlap."""
        return ZERO_OPTIMIZATION


class _Adam(torch.optim.Optimizer):
    """DeepSpeed swaps each group's parameters for its flat master, and steps one group at a time."""

    def __init__(self, groups: list[list[nn.Parameter]], apply: Callable[[int, Tensor], None]) -> None:
        super().__init__([{"params": members, "group": i} for i, members in enumerate(groups)], {})
        self.apply = apply

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for master in group["params"]:
                self.apply(group["group"], master.grad)


def _reduce_on_arrival(zero: Any) -> None:
    """Have stage 3 reduce each gradient when autograd delivers it.

    For a leaf module it would reduce all of them when the module's input gets its gradient, and put zeros
    for any that come later. Replicated parameters' do, and all of a block whose input is frozen.
    """
    for hooks in (zero._leaf_module_hooks, zero._grad_acc_hooks):
        while hooks:
            hooks.pop().remove()
    for parameter in zero.module.parameters():
        vars(parameter).pop("ds_z3_leaf_module", None)
    zero.create_reduce_and_remove_grad_hooks()


def _connect(mesh: Mesh) -> SimpleNamespace:
    """Point DeepSpeed at our groups. The result is its `mpu`, which it wants even for groups of one."""
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a CPU compiles it for a minute
    if mesh.device.type == "cuda":  # DeepSpeed picks its card by this
        os.environ["LOCAL_RANK"] = str(torch.empty(0, device=mesh.device).device.index)
    os.environ.setdefault("LOCAL_RANK", "0")
    if not dist.is_initialized():
        backend = "nccl" if mesh.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed()
    alone: Any = dist.new_subgroups(1)[0] if 1 in (mesh.tp, mesh.replicas) else None
    answers: dict[str, Any] = {}
    for axis, group in (("model", mesh.tp_group or alone), ("data", mesh.dp_group or alone)):
        answers[f"get_{axis}_parallel_group"] = lambda group=group: group
        answers[f"get_{axis}_parallel_rank"] = group.rank
        answers[f"get_{axis}_parallel_world_size"] = group.size
    return SimpleNamespace(**answers)
