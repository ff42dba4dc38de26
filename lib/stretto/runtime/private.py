"""The private names of torch that Stretto relies on. Tests pin what each is assumed to do."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributed import ProcessGroup, distributed_c10d
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Like `torch.compiler.disable`, but the compiler, which is slow to import, is loaded on the first call.
never_compiled = torch._disable_dynamo
copy_each_ = torch._foreach_copy_
norm_of_each = torch._foreach_norm
keep_gpu_busy = torch.cuda._sleep  # queues a kernel that spins for this many clock cycles


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def labelled(name: str) -> AbstractContextManager[Any]:
    """A named range in a profiler's trace; free when nothing is recording."""
    return torch.profiler.record_function(name) if is_profiling() else nullcontext()


def is_tracing() -> bool:
    """Whether `make_fx` is capturing a graph."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_transforming() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_counting_flops() -> bool:
    """Whether a `FlopCounterMode` is open."""
    counter = sys.modules.get("torch.utils.flop_counter")  # importing it would import Triton
    if counter is None:
        return False
    return any(isinstance(mode, counter._FlopCounterMode) for mode in _get_current_dispatch_mode_stack())


def next_node_number() -> int:
    """The number that this thread's next autograd node will get. Backward runs higher numbers first."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def running_node() -> Any:
    """The autograd node whose backward this thread is in, or None."""
    return torch._C._current_autograd_node()


def is_gradient_wanted(ctx: Any, index: int) -> bool:
    """Whether this backward pass goes on to a node's input. `needs_input_grad` speaks of all passes.

    All inputs up to `index` must be tensors.
    """
    if torch.compiler.is_compiling() or not ctx.needs_input_grad[index]:
        return ctx.needs_input_grad[index]
    try:
        return torch._C._will_engine_execute_node(ctx.next_functions[index][0])
    except RuntimeError:  # torch refuses to answer for a leaf whose gradient `autograd.grad` is to return
        return True


def is_graph_retained() -> bool:
    """Whether the running backward pass leaves its saved tensors for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def process_group_named(name: str) -> ProcessGroup:
    """The group with this `group_name`. An op's schema can hold the name, but not the group."""
    return distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def default_kernel(op: torch.library.CustomOpDef) -> Callable[..., Any]:
    """The function that defined a custom op, which serves devices without a kernel of their own."""
    return op._init_fn


def count_hooks(module: nn.Module) -> int:
    """How many watch this module's calls, forward or backward."""
    forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return forward + len(module._backward_hooks) + len(module._backward_pre_hooks)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters by name, with None for those that it leaves out."""
    return module._parameters


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether the module's own buffer of that name belongs in its state dict."""
    return buffer not in module._non_persistent_buffers_set


def expect_other_sizes(x: Tensor, dim: int) -> None:
    """Have compiled code take any size in this dimension, from its first compilation."""
    torch._dynamo.maybe_mark_dynamic(x, dim)


@contextmanager
def compiler_settings(replayed: bool = False) -> Iterator[None]:
    """For a pass with compiled steps. One that may be `replayed` must draw the same masks in other graphs."""
    with (
        # One variant for each kind of step, size of slice and mode soon passes the default of 8.
        torch._dynamo.config.patch(recompile_limit=128),
        # Or a later run would trace the linear layers' backward again, before it found their kernels.
        torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True),
        # Or on a GPU recomputed dropout would draw from generators of the compiler's own, seeded once from
        # the CPU's: alike on all tensor-parallel ranks, and deaf to each micro-batch's seed.
        torch._functorch.config.patch(graphsafe_rng_functionalization=False),
        # From torch 2.13 on, inductor's own random numbers on a GPU depend on the kernel they are fused into.
        torch._inductor.config.patch(fallback_random=True) if replayed else nullcontext(),
    ):
        yield


@contextmanager
def as_outside_an_op() -> Iterator[None]:
    """Within an op's kernel, let autograd and the compiler work. Gradients are on and autocast is off.

    An op hides autograd from its kernel, and a dispatch mode around it hides functorch and more. That would
    break compilation, or repeat it for each such state.
    """
    none_hidden = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    with (
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), none_hidden),
        torch._C._DisableAutocast(),
    ):
        yield
