"""Times one rank's kernels and its host, on tensors of the job's shapes or as large as is quick and safe."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.config import TrainConfig
from stretto.errors import StrettoError
from stretto.models.building import build_block
from stretto.models.config import GPTConfig
from stretto.models.layer_spec import AttentionSpec, DeltaNetSpec
from stretto.nn import Packing, ParallelContextDecoder
from stretto.nn.costs import (
    ATTENTION_BACKWARD,
    ATTENTION_RATE,
    RECURRENCE_BACKWARD,
    RECURRENCE_RATE,
    Arithmetic,
)
from stretto.nn.delta_net import GatedDeltaNet
from stretto.ops.adamw import adamw_step_
from stretto.ops.attention import attention
from stretto.ops.matmul import add_weight_gradient_, matmul
from stretto.planning.hardware import Hardware
from stretto.planning.kernels import kernels_for_inference
from stretto.planning.precision import precision_on, weight_dtype
from stretto.planning.rates import UPDATE_BYTES, Rates
from stretto.planning.unit_sizes import pairs_in_row
from stretto.runtime.meter import Moment
from stretto.runtime.private import keep_gpu_busy
from stretto.runtime.sizes import round_up

WIDEST = {"cpu": 2048, "cuda": 8192}  # a wider matrix is no more efficient
LONGEST_ROW = 8192  # on a longer one attention is no more efficient
SHORTEST_SLICE = 128  # of queries, for attention's kernels to work in whole blocks
WIDEST_FLASH_HEAD = 256
LONG = 0.06  # seconds; a matmul that takes so long is as efficient as any larger one
SECONDS, ROUNDS = 1.5, (3, 7)  # the trials take turns for this long, within these counts
GPU_REPEATS = 8  # its kernels are too short to time one by one
HEAD_START = 10**7  # cycles for which a GPU is held up, so that its host has queued the repeats by then


class _Trial(NamedTuple):
    run: Callable[[], object]
    work: float


def measure_device(config: TrainConfig, shape: GPTConfig, hardware: Hardware, device: torch.device) -> Rates:
    """This rank's own rates, with assumed links. It leaves torch's random numbers and peak memory alone."""
    with kernels_for_inference(device, config.train), torch.no_grad():  # as in backward
        rates = _Bench(config, shape, hardware, device).rates()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()  # the peak is reported, and decides whether graphs have room
    return rates


def rising(values: Sequence[float]) -> list[float]:
    """The nearest curve that never falls. A larger matmul can run as smaller ones, so a dip is noise."""
    runs: list[list[float]] = []
    for value in values:
        runs.append([value])
        while len(runs) > 1 and statistics.mean(runs[-2]) > statistics.mean(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    return [statistics.mean(run) for run in runs for _ in run]


class _Bench:
    def __init__(
        self, config: TrainConfig, shape: GPTConfig, hardware: Hardware, device: torch.device
    ) -> None:
        assert config.data.seq_len
        self.shape, self.seq_len, self.ranks, self.device = shape, config.data.seq_len, hardware.ranks, device
        self.dtype, self.assumed = (
            weight_dtype(precision_on(hardware, config.train)),
            Rates.assumed(device.type),
        )
        self.sum_dtype = (
            torch.float32 if config.train.matmul_accumulation or device.type == "cpu" else self.dtype
        )
        self.generator, self.trials = torch.Generator(device), dict[Hashable, _Trial]()
        self.room = hardware.memory / 64  # bytes for any one tensor
        widest = min(WIDEST[device.type], math.isqrt(int(self.room) // 4))
        self.ffn_size = statistics.median_low(layer.feed_forward.size for layer in shape.all_layers())
        self.hidden, self.inner = min(shape.hidden_size, widest), min(self.ffn_size, widest)
        rows = min(config.train.micro_batch, config.train.global_batch)
        most = min(rows * self.seq_len, self.room / (max(self.hidden, self.inner) * self.dtype.itemsize))
        self.tokens = tuple(n for n in self.assumed.tokens if n <= most) or self.assumed.tokens[:1]

    def rates(self) -> Rates:
        x, weight = self._random(self.tokens[-1], self.hidden), self._random(self.inner, self.hidden)
        total = torch.zeros_like(weight, dtype=self.sum_dtype)
        for tokens in self.tokens:
            seconds = self._add(tokens, self._matmuls(x[:tokens], weight, total))
            if seconds is None:
                return self.assumed
            rate = self.trials[tokens].work / seconds
            if seconds > LONG:
                break
        typical = min(tokens, self.assumed.efficient_tokens)
        shards = sorted({1, min(2, self.ranks), min(8, self.ranks)})
        for tp in shards[1:]:
            inner = math.ceil(self.ffn_size / tp)
            self._add(("tp", tp), self._matmuls(x[:typical], weight[:inner], total[:inner]))
        heads = self._kinds_of_heads()
        for spec in heads:
            self._add(spec, self._attention(spec, ATTENTION_RATE * rate * 2 * LONG / len(heads)))
        self._add("stream", self._stream(typical))
        self._add("host", _host())
        if self.device.type == "cpu":  # a GPU's kernels for these would take long to compile
            self._add("update", self._update())
            mixers = (layer.mixer for layer in self.shape.all_layers())
            if recurrent := next((mixer for mixer in mixers if isinstance(mixer, DeltaNetSpec)), None):
                self._add("recurrence", self._recurrence(recurrent, RECURRENCE_RATE * rate * LONG))
        found = self._in_turns()
        curve = rising([found[min(n, tokens)] for n in self.tokens])
        narrowed = rising([found.get(("tp", tp), found[typical]) for tp in reversed(shards)])[::-1]
        return replace(
            self.assumed,
            tokens=self.tokens,
            matmul=tuple(curve),
            shards=tuple(shards),
            narrowed=tuple(rate / narrowed[0] for rate in narrowed),
            attention=statistics.harmonic_mean(
                [found.get(spec, ATTENTION_RATE * curve[-1]) for spec in heads]
                or [ATTENTION_RATE * curve[-1]],
                list(heads.values()) or None,
            ),
            recurrence=found.get("recurrence"),
            stream=found["stream"],
            update=found.get("update", found["stream"] / UPDATE_BYTES),
            host=1 / found["host"],
        )

    def _add(self, name: Hashable, trial: _Trial) -> float | None:
        """Warm the trial up, and return its seconds.

        On a GPU the kernels have yet to be proved, since the proof needs the layout. One that fails is left
        out, so that the proof can name it.
        """
        try:
            trial.run()
            torch.get_device_module(self.device).synchronize()
        except RuntimeError as error:
            if self.device.type != "cuda" or name in ("stream", "host"):
                raise
            _require_working_gpu(error, isinstance(name, AttentionSpec))
            return None
        self.trials[name] = trial
        return self._seconds(name)

    def _in_turns(self) -> dict[Hashable, float]:
        """Each trial's median rate. They take turns, so that a drift in the clock hits all alike."""
        rounds: list[dict[Hashable, float]] = []
        end = time.perf_counter() + SECONDS
        while len(rounds) < ROUNDS[0] or (len(rounds) < ROUNDS[1] and time.perf_counter() < end):
            rounds.append({name: self._seconds(name) for name in self.trials})
        return {
            name: trial.work / statistics.median(seconds[name] for seconds in rounds)
            for name, trial in self.trials.items()
        }

    def _seconds(self, name: Hashable) -> float:
        device, repeats = _HOST if name == "host" else self.device, 1
        torch.get_device_module(self.device).synchronize()
        if device.type == "cuda":
            keep_gpu_busy(HEAD_START)
            repeats = GPU_REPEATS
        start = Moment(device)
        for _ in range(repeats):
            self.trials[name].run()
        return Moment(device).seconds_since(start) / repeats

    def _matmuls(self, x: Tensor, weight: Tensor, total: Tensor) -> _Trial:
        """The feed-forward network's first layer: forward, and both of its gradients."""

        def run() -> None:
            y = matmul(x, weight)
            matmul(y, weight.T)
            add_weight_gradient_(total, y, x)

        return _Trial(run, 3 * len(x) * weight.numel())

    def _kinds_of_heads(self) -> dict[AttentionSpec, float]:
        """The sizes that decide attention's rate, with the work that the model does in each.

        A GPU times only what flash attention serves, because any other kernel has to be compiled.
        """
        work: dict[AttentionSpec, float] = defaultdict(float)
        for spec in filter(None, (layer.attention for layer in self.shape.all_layers())):
            if self.device.type == "cuda":
                kind = AttentionSpec(spec.heads, spec.kv_heads, min(spec.head_size, WIDEST_FLASH_HEAD))
            else:
                kind = AttentionSpec(spec.heads, spec.kv_heads, spec.head_size, soft_cap=spec.soft_cap)
            work[kind] += (
                spec.heads * spec.head_size * float(pairs_in_row(self.seq_len, spec.window or math.inf))
            )
        return work

    def _attention(self, spec: AttentionSpec, most: float) -> _Trial:
        """With about `most` work: on whole rows, or else on a slice from the middle of one.

        A GPU needs many heads to be full. A CPU needs one a thread, and its rate depends on the length. So
        the length comes next, and then more heads and rows, beside which the call's own cost is small.
        """
        size, group, cuda = spec.head_size, spec.heads // spec.kv_heads, self.device.type == "cuda"
        wanted = max(self.hidden // size if cuda else torch.get_num_threads(), 1)
        kv_heads = min(math.ceil(wanted / group), spec.kv_heads)
        room = self.room / (4 * group * size)  # for so many tokens times KV heads
        length = max(int(min(self.seq_len, LONGEST_ROW, room / kv_heads)), 1)
        # One query's work for one KV head. It sees half of the row, and each key twice.
        per_query = (1 + ATTENTION_BACKWARD) * group * size * length
        queries = max(int(most / per_query), 1)  # for all heads
        if queries < kv_heads * length:
            count = min(round_up(queries // kv_heads + 1, SHORTEST_SLICE), length)
            rows, start = 1, (length - count) // 2
        else:
            copies = int(min(queries, room) // length)
            kv_heads = max(kv_heads, min(copies, spec.kv_heads))
            rows, start = max(min(copies // kv_heads, self.tokens[-1] // length), 1), 0
            count = rows * length
        q = self._random(count, kv_heads * group, size).requires_grad_()
        k, v = (self._random(start + count, kv_heads, size).requires_grad_() for _ in range(2))
        (part,) = Packing.of(rows, length).cut([start, start + count], self.device)

        @torch.enable_grad()
        def run() -> None:
            y = attention(q, k, v, part.offsets, part.bounds, soft_cap=spec.soft_cap)
            torch.autograd.grad(y, (q, k, v), q)

        return _Trial(run, per_query * kv_heads * count)

    def _recurrence(self, spec: DeltaNetSpec, most: float) -> _Trial:
        """With about `most` work: the sublayer on a stream so narrow that its matmuls take no time."""
        group, tokens = spec.value_heads // spec.key_heads, min(self.seq_len, self.tokens[-1])

        def with_heads(count: int, device: torch.device | str) -> GatedDeltaNet:
            sizes = count, count * group, spec.key_size, spec.value_size, spec.conv_size
            with torch.random.fork_rng(devices=[]):
                return GatedDeltaNet(1, *sizes, device=device, dtype=self.dtype)

        for_head = (1 + RECURRENCE_BACKWARD) * tokens * Arithmetic.of([with_heads(1, "meta")]).recurrence
        room = self.room / (16 * tokens * group * max(spec.key_size, spec.value_size))
        count = max(int(min(most / for_head, room, spec.key_heads)), 1)
        sublayer, x = with_heads(count, self.device), self._random(tokens, 1).requires_grad_()
        (part,) = Packing.of(1, tokens).cut([0, tokens], self.device)

        @torch.enable_grad()
        def run() -> None:
            torch.autograd.grad(sublayer(x, part.context(())), x, x)

        return _Trial(run, for_head * count)

    def _stream(self, tokens: int) -> _Trial:
        if self.device.type == "cuda":  # or it would all stay in the cache
            tokens = self.tokens[-1]
        gate, up = self._random(2, tokens, self.inner)
        return _Trial(lambda: F.silu(gate) * up, 5 * up.nbytes)

    def _update(self) -> _Trial:
        size = int(min(4 * self.shape.layers * self.hidden * self.inner, self.room / 4, 2**22))
        master, grad, *moments = torch.zeros(4, size, dtype=torch.float32, device=self.device)
        weight = None if self.dtype == torch.float32 else master.to(self.dtype)
        settings = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1, "step": 1}

        def run() -> None:
            scale = 1 + torch.linalg.vector_norm(grad)
            adamw_step_(master, grad, *moments, weight, **settings, grad_scale=scale)  # type: ignore[arg-type, call-arg]
            grad.zero_()

        return _Trial(run, size)

    def _random(self, *shape: int) -> Tensor:
        """Not constants, which a GPU multiplies with less power and so at a higher clock."""
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=self.dtype)


def _require_working_gpu(error: RuntimeError, in_attention: bool) -> None:
    """After some errors, such as an illegal address, a process cannot use its GPU again."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        kernel, key = (
            ("Attention", "fused_attention") if in_attention else ("A matmul", "matmul_accumulation")
        )
        raise StrettoError(
            f"{kernel} failed on this GPU while it was timed ({str(error).partition(chr(10))[0]}). Set "
            f"train.{key}=false to go without that kernel. For a bug report, run the same command with "
            "stretto.check in the place of stretto.train."
        ) from None


_HOST = torch.device("cpu")


def _host() -> _Trial:
    """Blocks so small that the host's own work is all of their time. A GPU's host runs the same Python."""
    shape = GPTConfig(2, 16, layers=4, heads=2, norm="rms", activation="silu", gated=True, positions="rope")
    with torch.random.fork_rng(devices=[]):
        blocks = [build_block(shape, device=_HOST) for _ in range(shape.layers)]
    decoder, x = ParallelContextDecoder(blocks, slices=1), torch.ones(1, 8, shape.hidden_size, device=_HOST)
    slices = decoder.cut(Packing.of(*x.shape[:2]), _HOST)
    steps = sum(len(block.steps()) for block in blocks)
    return _Trial(torch.enable_grad()(lambda: decoder(x, slices=slices)), steps)
