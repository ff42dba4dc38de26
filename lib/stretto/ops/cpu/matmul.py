"""Matmuls by oneDNN, where that is the faster library.

torch multiplies fp32 on a CPU with MKL, which leaves the AVX-512 of AMD's processors unused. There
oneDNN, which torch also ships, is twice as fast, and `torch.backends.mkldnn.enabled` switches it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_CPU = torch.cpu.get_capabilities()
MKL_IS_SLOW = (
    torch.backends.mkldnn.is_available() and "AMD" in _CPU["cpu_name"] and bool(_CPU.get("avx512_f"))
)

# Below these, oneDNN costs more than it gains: rows, multiplications, and rows for a weight gradient.
FEWEST_ROWS, LEAST_WORK, FEWEST_TERMS = 4, 1 << 22, 64
MANY_TERMS = 512  # from so many rows on, to transpose a gradient costs more than a convolution does
_BLOCK = 1 << 18  # elements of a result that are made and passed on within the cache


def suits_onednn(x: Tensor, outputs: int) -> bool:
    """Whether oneDNN is the faster kernel for `x [..., in]` times a weight with that many outputs."""
    if not (MKL_IS_SLOW and x.is_cpu and x.dtype == torch.float32):
        return False
    large = x.numel() >= FEWEST_ROWS * x.shape[-1] and x.numel() * outputs >= LEAST_WORK
    # The compiler cannot read the switch, so compiled code asks again when it runs.
    return large and bool(torch.compiler.is_compiling() or torch.backends.mkldnn.enabled)


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    if not suits_onednn(x, weight.shape[0]):
        if out is None:
            return F.linear(x, weight, bias)
        return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
    if out is None:
        return _onednn_linear(x, weight, bias)
    # The kernel makes its own result, and a large one would be fresh memory, which is slow.
    size = 2 * _rows_in_cache(len(x)) if weight.is_contiguous() else len(weight)
    for part in (slice(start, start + size) for start in range(0, len(weight), size)):
        out[:, part] = _onednn_linear(x, weight[part], None if bias is None else bias[part])
    return out


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dense = None if bias is None else bias.contiguous()  # the kernel ignores its stride
    return torch.ops.mkldnn._linear_pointwise(x, weight, dense, "none", [], "")


def _rows_in_cache(width: int) -> int:
    return 64 * max(1, _BLOCK // (64 * width or 1))


def add_weight_gradient_(total: Tensor, grad: Tensor, x: Tensor, overwrite: bool = False) -> None:
    onednn = len(x) >= FEWEST_TERMS and suits_onednn(x, len(total)) and not torch.is_grad_enabled()
    if x.dtype == total.dtype and not onednn:
        total.addmm_(grad.T, x, beta=0 if overwrite else 1)
        return
    # Neither oneDNN nor a matmul in a narrower type can add to its result.
    rows = _rows_in_cache(x.shape[1])
    x = x.contiguous()
    for part, columns in zip(total.split(rows), grad.split(rows, 1), strict=True):
        if not onednn:
            found = columns.T @ x
        elif len(x) < MANY_TERMS:
            found = _onednn_linear(columns.T, x.T, None)
        else:
            found = _as_convolution(columns.contiguous(), x)
        (part.copy_ if overwrite else part.add_)(found)


def _as_convolution(grad: Tensor, x: Tensor) -> Tensor:
    """`grad.T @ x` as the gradient of a 1 x 1 filter, oneDNN's only matmul that transposes nothing."""
    shape = grad.shape[1], x.shape[1]
    images = (t[None, None].permute(0, 3, 1, 2) for t in (grad, x))
    return torch.ops.aten.convolution_backward(
        *images,
        weight=x.new_empty(*shape, 1, 1),
        bias_sizes=None,
        stride=[1, 1],
        padding=[0, 0],
        dilation=[2, 2],  # changes nothing in such a filter, but keeps one thread from going back to MKL
        transposed=False,
        output_padding=[0, 0],
        groups=1,
        output_mask=[False, True, False],
    )[1].view(shape)
