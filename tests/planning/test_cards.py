"""Every choice of a kernel, on each card from V100 to RTX 5090, against that kernel's documented limits.

The table is written by card from the sources, and shares no rule with the code:

capability  NVIDIA's list of CUDA GPUs.
bf16        Tensor cores multiply it from Ampere on (NVIDIA's Ampere tuning guide). `torch.addmm(out_dtype=)`
            refuses it below 8.0 (`bgemm` and `gemm` in aten/src/ATen/cuda/CUDABlas.cpp).
fp8         "compute capability >= 9.0 or 8.9": the check in `torch._scaled_mm`.
triton      "NVIDIA GPUs (Compute Capability 8.0+)": Triton's README. torch.compile writes Triton.
flash       aten/src/ATen/native/transformers/cuda/sdp_utils.cpp: `check_flash_attention_hardware_support`
            (sm80 to sm121), `check_dtypes_low_precision` (fp16, bf16), `check_head_dim_size_flash_nested`
            (packed documents: a multiple of 8, up to 256). Windows have no limit (flash_api.cpp).
wide        The same file's `check_requires_grad_and_head_dim_gt192_constraints_on_sm86_89_or_120`: without
            it, no training on heads in (192, 224], nor in (224, 256] with dropout.
cudnn       The same file's `check_prefer_cudnn_attention` (majors 9 and 10) and `check_cudnn_tensor_shapes`
            (heads up to 128). That kernel takes dense rows and a plain causal mask, and no window.
flex        torch/_inductor/kernel/flex/flex_attention.py: it writes Triton, for heads of at least 16, and has
            no dropout. Stretto has tiles for half precision and heads up to 512.
"""

import contextlib
import itertools
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from stretto.errors import StrettoError
from stretto.models.layer_spec import DeltaNetSpec
from stretto.ops import (
    adamw,
    attention_cuda,
    attention_flex,
    attention_tiles,
    convolution,
    delta_rule,
    delta_rule_cuda,
    dispatch,
    int8,
    matmul,
    softmax,
)
from stretto.ops.attention import attention_op
from stretto.overlap import Packing
from stretto.planning.hardware import GIB, Hardware
from stretto.planning.kernels import kernels_of
from stretto.planning.overrides import with_overrides
from stretto.planning.plan import make_plan
from stretto.runtime.private import default_kernel
from tests.planning.test_plan import job, planned


class Card(NamedTuple):
    capability: tuple[int, int]
    can: set[str]

    @property
    def hardware(self):
        return Hardware("cuda", 8, 80 * GIB, self.capability)


CARDS = {
    name: Card(capability, set(can.split()))
    for name, capability, can in [
        ("V100", (7, 0), ""),
        ("T4", (7, 5), ""),
        ("A100", (8, 0), "bf16 triton flash wide"),
        ("A10, RTX 3090", (8, 6), "bf16 triton flash"),
        ("L4, L40S, RTX 4090", (8, 9), "bf16 triton flash fp8"),
        ("H100", (9, 0), "bf16 triton flash fp8 wide cudnn"),
        ("B200", (10, 0), "bf16 triton flash fp8 wide cudnn"),
        ("RTX 5090", (12, 0), "bf16 triton flash fp8"),
    ]
}
each_card = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
# Head sizes: those that flash always trains, those that need "wide", those that need it only for dropout.
ALWAYS, WIDE, WIDE_DROPOUT, NEVER = (8, 128, 136, 192), (200, 224), (232, 256), (100, 264, 512, 520)
# For one thread block: the CUDA programming guide's table of compute capabilities. Other cards have 99.
SHARED_KIB = {(8, 0): 163, (9, 0): 227, (10, 0): 227}
CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


def flash_trains(card, dtype, size, dropout):
    sizes = ALWAYS + (WIDE + WIDE_DROPOUT if "wide" in card.can else () if dropout else WIDE_DROPOUT)
    return "flash" in card.can and dtype != torch.float32 and size in sizes


def kernel_that_trains(card, dtype, size, dropout, soft_cap=None):
    if flash_trains(card, dtype, size, dropout) and not soft_cap:
        return "flash"
    is_flex = "triton" in card.can and dtype != torch.float32 and size not in (8, 520) and not dropout
    return "flex" if is_flex else "plain"


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op.name())
        if op is torch.ops.aten.addmm.dtype_out:  # torch 2.11 has it for CUDA alone
            assert args[0] is kwargs["out"] and kwargs.get("beta", 1) == 1
            return args[0]
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def pretending(card, flash=True, tool=None):
    """torch's selectors say yes to every shape, so that Stretto's own rules are what is tested."""
    preferred = SDPBackend.CUDNN_ATTENTION if "cudnn" in card.can else SDPBackend.FLASH_ATTENTION
    attention_cuda.flash_can_train.cache_clear()
    with (
        mock.patch.multiple(
            torch.cuda,
            get_device_capability=lambda _: card.capability,
            device=lambda _: contextlib.nullcontext(),
            device_of=lambda _: contextlib.nullcontext(),
        ),
        mock.patch.multiple(
            torch.backends.cuda,
            can_use_flash_attention=flash if callable(flash) else lambda _: flash,
            can_use_cudnn_attention=lambda _: torch.backends.cuda.cudnn_sdp_enabled(),
        ),
        mock.patch.object(torch, "_fused_sdp_choice", lambda *_, **__: preferred.value),
        mock.patch.object(dispatch, "missing_tool", lambda _: tool),
        mock.patch.object(attention_cuda, "missing_tool", lambda _: tool),
    ):
        yield
    attention_cuda.flash_can_train.cache_clear()


class OnGpu(torch.Tensor):
    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl


def attention_kernel(dtype, size, dropout=0.0, window=0, packed=False, soft_cap=None):
    """The kernel that both passes call. torch's shape functions stand in for it."""
    q = torch.empty(16, 2, size, dtype=dtype, device="meta").as_subclass(OnGpu)
    (slice,) = Packing.of(2, 8, [0, 3, 16] if packed else None).cut([0, 16], torch.device("meta"))
    layout, results = (
        (slice.offsets, slice.bounds, window, dropout, None, soft_cap),
        attention_tiles.new_results(q),
    )
    kernels = []

    def stand_in(name):
        return dict.fromkeys(["forward", "backward"], lambda *_: kernels.append(name))

    with (
        mock.patch.multiple(attention_tiles, **stand_in("plain")),
        mock.patch.multiple(attention_flex, **stand_in("flex")),
        Calls() as calls,
    ):
        attention_cuda.forward(q, q, q, *layout)
        attention_cuda.backward(q, q, q, q, *results, *layout)
    first, second = kernels + [name for op in calls.ops for name in ("flash", "cudnn") if name in op]
    assert first == second
    return first


@each_card
def test_attention_calls_only_a_kernel_that_can_serve_it(card):
    cases = itertools.product(
        (torch.float32, torch.bfloat16),
        ALWAYS + WIDE + WIDE_DROPOUT + NEVER,
        (0.0, 0.1),
        (0, 4),
        (False, True),
    )
    with pretending(card):
        for dtype, size, dropout, window, packed in cases:
            expected = kernel_that_trains(card, dtype, size, dropout)
            if expected == "flash" and "cudnn" in card.can and size <= 128 and not dropout + window + packed:
                expected = "cudnn"
            case = dtype, size, dropout, window, packed
            assert attention_kernel(*case) == expected, case
        for size, dropout in itertools.product((8, 128, 256), (0.0, 0.1)):
            case = torch.bfloat16, size, dropout
            assert attention_kernel(*case, soft_cap=50.0) == kernel_that_trains(card, *case, 50.0), case


@each_card
def test_the_plan_predicts_attentions_kernel(card):
    """The heads in question are those of the last layer alone."""
    config, facts = job("")
    for size, dropout, cap in itertools.product(
        ALWAYS + WIDE + WIDE_DROPOUT + NEVER, (0.0, 0.1), (None, 50.0)
    ):
        shape = replace(facts.blueprint.architecture, head_size=64, attention_dropout=dropout)
        last = shape.layer(0).with_attention(head_size=size, soft_cap=cap, rope=None)
        shape = shape.with_layers([shape.layer(0), last])
        model = replace(facts, blueprint=replace(facts.blueprint, architecture=shape))
        plan = make_plan(config, model, card.hardware)
        case = plan.dtype, size, dropout, cap
        assert bool(plan.fused_attention) == (kernel_that_trains(card, *case) != "plain"), case
        assert bool(plan.graphs) == (
            bool(plan.fused_attention) and not dropout
        )  # plain attention needs the host


@pytest.mark.parametrize("card", [card for card in CARDS.values() if "triton" in card.can])
@pytest.mark.parametrize("size", [16, 100, 128, 200, 256, 264, 512])
def test_flex_attentions_tiles_fit_the_cards_shared_memory(card, size):
    """That holds what a loop keeps, and what each stage loads. Rows are rounded up to a power of two."""
    options = attention_flex.kernel_options(size, card.capability)
    if "fwd_BLOCK_M" not in options:  # torch's own tables list these cards and sizes
        assert "cudnn" in card.can and size in (128, 256)
        return
    rows = [
        options["fwd_BLOCK_M"] + 2 * options["fwd_BLOCK_N"] * options["fwd_num_stages"],
        2 * options["bwd_BLOCK_N1"] + 2 * options["bwd_BLOCK_M1"] * options["bwd_num_stages"],
    ]
    assert max(rows) * 2 * 2 ** (size - 1).bit_length() < SHARED_KIB.get(card.capability, 99) * 1024
    assert not any(attention_flex.BLOCK % n for name, n in options.items() if "BLOCK" in name)


def test_torchs_selectors_have_the_last_word():
    card, asked = CARDS["H100"], []

    def refuse(params):
        training = params.query.requires_grad and torch.is_grad_enabled()
        asked.append((training, torch.backends.cuda.flash_sdp_enabled(), params.dropout > 0))
        return False

    with pretending(card, flash=refuse), torch.inference_mode(), sdpa_kernel(SDPBackend.MATH):
        assert attention_kernel(torch.bfloat16, 64, dropout=0.1) == "plain"
    assert asked == [(True, True, True)]
    with pretending(card, flash=False):
        assert attention_kernel(torch.bfloat16, 64) == "flex"
    assert planned("", replace(card.hardware, flash=False)).fused_attention
    plan = planned("model.attention_dropout=0.1", replace(card.hardware, flash=False))
    assert not plan.fused_attention and not plan.graphs
    with pretending(card), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert attention_kernel(torch.bfloat16, 64) == "flash"


def test_mixed_cards_get_what_each_of_them_can_do():
    mixed = Hardware.weakest([CARDS[name].hardware for name in ("A100", "RTX 5090")])
    assert planned("model.head_size=128", mixed).fused_attention
    wide = planned("model.head_size=200 model.attention_dropout=0.1", mixed)
    assert "capability 12.0" in wide.fused_attention.off_because


@each_card
def test_the_default_precision_works_and_another_works_or_is_refused_by_name(card):
    best = "bf16" if "bf16" in card.can else "fp32"
    assert planned("", card.hardware).precision == best
    for precision in ("fp32", "bf16", "fp8"):
        if precision in {"fp32", *card.can}:
            assert planned(f"train.precision={precision}", card.hardware).precision == precision
        else:
            with pytest.raises(
                StrettoError, match=f"train.precision={precision} .* Set train.precision={best}"
            ):
                planned(f"train.precision={precision}", card.hardware)


@pytest.mark.parametrize("hardware", [Hardware("cpu", 8, GIB), replace(CARDS["H100"].hardware, nvidia=False)])
def test_fp8_needs_an_nvidia_card(hardware):
    with pytest.raises(StrettoError, match="needs an NVIDIA card"):
        planned("train.precision=fp8", hardware)


def adds_in_the_matmul():
    total, grad, x = torch.ones(3, 2), torch.ones(5, 3).bfloat16(), torch.ones(5, 2).bfloat16()
    with Calls() as calls:
        matmul.add_wide_product_._opoverload.redispatch(CUDA, total, grad, x, False)
    fused = "aten::addmm.dtype_out" in calls.ops
    assert fused or total.unique().tolist() == [6]
    return fused


def launches_triton():
    """For AdamW, the loss and the int8 wire. Where they do not, they must give their CPU results."""
    x = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    columns, packet = torch.tensor([3, -1]), int8.encode(x)
    calls = [
        (softmax.statistics, x, columns),
        (softmax.gradient_, x, columns, x.logsumexp(1)),
        (convolution.convolution_op, x[None, :1], columns[None], x[None], x.T.contiguous()),
        (int8.encode, x),
        (int8.decode, packet, 64, torch.float32),
        (int8.decode_sum, packet, 64),
        (adamw.step_op, *x, *x.abs(), None, torch.tensor(0.5), 0.1, 0.9, 0.95, 1e-8, 0.1, 2),
    ]
    launched = set()
    for op, *arguments in calls:
        ours, theirs = ([a.clone() if torch.is_tensor(a) else a for a in arguments] for _ in range(2))
        expected = op(*theirs)
        with mock.patch.object(dispatch, "importlib") as importer:
            kernels = importer.import_module.return_value
            for name in ("statistics", "gradient_", "encode", "decode", "decode_sum", "step_", "forward"):
                getattr(kernels, name).return_value = expected
            result = op._opoverload.redispatch(CUDA, *ours)
        launched.add(bool(kernels.method_calls))
        if not kernels.method_calls:
            torch.testing.assert_close((result, ours[0]), (expected, theirs[0]))
    (verdict,) = launched
    return verdict


@each_card
def test_triton_compilation_and_accumulation_are_planned_and_run_only_where_they_can(card):
    plan = planned("parallel.tp=2 parallel.wire=int8", card.hardware)
    with pretending(card):
        assert launches_triton() == bool(plan.triton) == bool(plan.compilation) == ("triton" in card.can)
        assert adds_in_the_matmul() == bool(plan.matmul_accumulation) == ("bf16" in card.can)
    if "triton" not in card.can:
        with pytest.raises(StrettoError, match=r"capability 8\.0.* set train\.compile=false"):
            planned("train.compile=true", card.hardware)


@each_card
def test_the_delta_rule_is_fused_where_triton_and_bf16_are(card):
    config, facts = job("")
    shape = facts.blueprint.architecture

    def path(size, *overrides):
        layers = [replace(shape.layer(0), mixer=DeltaNetSpec(2, 4, size, 128)), shape.layer(0)]
        model = replace(facts, blueprint=replace(facts.blueprint, architecture=shape.with_layers(layers)))
        with mock.patch.object(delta_rule_cuda, "_INSTALLED", True):
            plan = make_plan(with_overrides(config, overrides), model, card.hardware)
        assert plan.fused_delta_rule in plan.fast_paths
        return plan.fused_delta_rule

    assert bool(path(128)) == ({"triton", "bf16"} <= card.can)
    assert not path(24) and not path(128, "train.precision=fp32") and not path(128, path(128).override)
    assert "fused delta rule" not in [each.name for each in planned("", card.hardware).fast_paths]


def test_the_plain_kernels_never_make_the_host_wait_for_the_gpu():
    """Meta tensors have no values to read."""
    x, columns = torch.ones(4, 64, device="meta"), torch.ones(4, dtype=torch.int64, device="meta")
    default_kernel(adamw.step_op)(*x, x[0].bfloat16(), x[0, 0], 0.1, 0.9, 0.95, 1e-8, 0.1, 2)
    default_kernel(softmax.gradient_)(x, columns, default_kernel(softmax.statistics)(x, columns)[0])
    assert default_kernel(int8.decode_sum)(default_kernel(int8.encode)(x), 64).shape == (64,)


def test_without_a_compiler_a_job_goes_without_triton_and_says_so():
    hardware = replace(CARDS["H100"].hardware, missing_tool="a C compiler")
    plan = planned("", hardware)
    assert plan.triton.off_because == plan.compilation.off_because == "needs a C compiler" and plan.graphs
    with pretending(CARDS["H100"], tool="a C compiler"):
        assert not launches_triton()
        assert [attention_kernel(torch.bfloat16, size) for size in (256, 512)] == ["flash", "plain"]
    wide = planned("model.head_size=512", hardware)
    assert "needs a C compiler" in wide.fused_attention.off_because and not wide.graphs
    with pytest.raises(StrettoError, match=r"needs a C compiler.* set train\.compile=false"):
        planned("train.compile=true", hardware)


def test_the_overrides_reach_the_kernels_and_end_with_their_block():
    card = CARDS["H100"]
    q, (slice,) = torch.ones(4, 1, 8), Packing.of(1, 4).cut([0, 4], torch.device("cpu"))

    def in_use():
        with mock.patch.object(attention_cuda, "kernel_of", return_value=None) as asked:
            attention_op._opoverload.redispatch(CUDA, q, q, q, slice.offsets, slice.bounds, 0, 0.0)
        with mock.patch.object(delta_rule_cuda, "is_fused", return_value=False) as asked_fla:
            state, gates = torch.zeros(1, 1, 8, 8), [q[None, ..., 0] / 2] * 2
            delta_rule.rule_op._opoverload.redispatch(
                CUDA, state, slice.positions[None], *[q[None]] * 3, *gates
            )
        found = {
            "fused_attention": asked.called,
            "fused_delta_rule": asked_fla.called,
            "triton": launches_triton(),
        }
        return {key for key, on in (found | {"matmul_accumulation": adds_in_the_matmul()}).items() if on}

    keys = {"fused_attention", "fused_delta_rule", "triton", "matmul_accumulation"}
    with pretending(card):
        for key in keys:
            with kernels_of(planned(f"train.{key}=false", card.hardware)):
                assert in_use() == keys - {key}
        assert in_use() == keys
