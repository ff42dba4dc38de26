"""What each matmul and attention kernel costs, and the wrapping that charges it.

A call is charged at the outermost kernel of this table that it reaches, and so only once. Functions and
ops that are not listed, such as `stretto::matmul` and the fused head, end in kernels that are.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stretto.nn.costs import ATTENTION_BACKWARD
from stretto.ops.attention import attention_op, backward_op
from stretto.ops.cpu import attention as cpu_attention

type Arguments = dict[str, Any]  # by the names in the op's schema; those left at their defaults are missing
type Hold = Callable[[float, Callable[[], Any]], Any]  # runs a kernel that costs so many FLOPs


def causal_pairs(queries: int, keys: int, window: int = 0) -> int:
    """The query-key pairs that attend, where the queries are the last of the keys' tokens."""

    def among_first(tokens: int) -> int:
        growing = min(tokens, window or tokens)
        return growing * (growing + 1) // 2 + (tokens - growing) * window

    return among_first(keys) - among_first(keys - queries)


def _matmul(left: str, right: str) -> Callable[[Arguments], float]:
    return lambda given: 2 * given[left].numel() * given[right].size(-1)


def _onednn_linear(given: Arguments) -> float:
    return 2 * given["X"].numel() * given["W"].size(0)


def _convolution_backward(given: Arguments) -> float:
    """Stretto's CPU kernel for a weight's gradient."""
    return 2 * given["grad_output"].numel() * given["weight"][0].numel() * sum(given["output_mask"][:2])


def _packed_attention(given: Arguments) -> float:
    queries, keys = ([b - a for a, b in itertools.pairwise(starts)] for starts in given["offsets"].tolist())
    pairs = sum(causal_pairs(n, m, given["window"]) for n, m in zip(queries, keys, strict=True))
    return 4 * pairs * given["q"].shape[1:].numel()


def _flash_attention(given: Arguments) -> float:
    (batch, heads, queries, size), keys = given["query"].shape, given["key"].size(2)
    mask: Tensor | None = given.get("attn_mask")
    if given.get("is_causal"):  # aligned with the first key
        pairs = causal_pairs(min(queries, keys), min(queries, keys)) + max(queries - keys, 0) * keys
    else:
        pairs = queries * keys * (1 if mask is None else int(mask.isfinite().sum()) / mask.numel())
    return 4 * pairs * batch * heads * size


def _backward_of(forward: Callable[[Arguments], float]) -> Callable[[Arguments], float]:
    return lambda given: ATTENTION_BACKWARD * forward(given)


FLOPS: dict[str, Callable[[Arguments], float]] = {
    **dict.fromkeys(["aten::mm", "aten::mm.out", "aten::bmm", "aten::bmm.out"], _matmul("self", "mat2")),
    **dict.fromkeys(["aten::addmm", "aten::addmm.out", "aten::addmm_"], _matmul("mat1", "mat2")),
    **dict.fromkeys(["aten::baddbmm", "aten::baddbmm.out", "aten::baddbmm_"], _matmul("batch1", "batch2")),
    "mkldnn::_linear_pointwise": _onednn_linear,
    "aten::convolution_backward": _convolution_backward,
    "stretto::attention": _packed_attention,
    "stretto::attention_backward": _backward_of(_packed_attention),
    "aten::_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": _backward_of(_flash_attention),
}
# Under a dispatch mode, torch runs whichever Python function was last registered for an op, even one that has
# since been removed. So ops whose kernels are in Python have them swapped, and not overridden.
_IN_PYTHON = {
    "stretto::attention": (attention_op, cpu_attention.forward),
    "stretto::attention_backward": (backward_op, cpu_attention.backward),
}


@contextlib.contextmanager
def charging(hold: Hold) -> Iterator[None]:
    """Inside, every kernel of the table runs through `hold`, on the CPU."""
    inside = False

    def wrapped(
        kernel: Callable[..., Any], names: list[str], flops: Callable[[Arguments], float]
    ) -> Callable[..., Any]:
        def charged(*arguments: Any, **options: Any) -> Any:
            nonlocal inside
            if inside:
                return kernel(*arguments, **options)
            inside = True
            try:
                cost = flops(dict(zip(names, arguments, strict=False), **options))
                return hold(cost, lambda: kernel(*arguments, **options))
            finally:
                inside = False

        return charged

    with contextlib.ExitStack() as cleanup:
        for name, flops in FLOPS.items():
            space, _, qualified = name.partition("::")
            packet, _, overload = qualified.partition(".")
            op = getattr(getattr(getattr(torch.ops, space), packet), overload or "default")
            names = [argument.name for argument in op._schema.arguments]
            if name in _IN_PYTHON:
                definition, kernel = _IN_PYTHON[name]
                definition.register_kernel("cpu", wrapped(kernel, names, flops))
                cleanup.callback(definition.register_kernel, "cpu", kernel)
                continue
            charged = wrapped(torch.library.get_kernel(op, "CPU").call_boxed, ["keyset", *names], flops)
            library = cleanup.enter_context(torch.library._scoped_library(space, "IMPL"))
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                library.impl(op, charged, "CPU", with_keyset=True, allow_override=True)
        yield
