"""What each of torch's private names is assumed to do. A new release of torch shows its changes here."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from stretto.runtime import private


class Asking(torch.autograd.Function):
    """`a + b`, whose backward calls `ask` with its node."""

    @staticmethod
    def forward(ctx, a, b, ask):
        ctx.ask = ask
        return a + b

    @staticmethod
    def backward(ctx, grad):
        ctx.ask(ctx)
        return grad, grad, None


def leaf():
    return torch.ones((), requires_grad=True)


def compile_counting(function):
    graphs = []
    return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph), graphs


def test_never_compiled():
    asks = private.never_compiled(lambda: torch.compiler.is_compiling())
    compiled, _ = compile_counting(lambda x: (x + 1, torch.compiler.is_compiling(), asks()))
    assert compiled(torch.ones(1))[1:] == (True, False)


def test_copy_each_and_norm_of_each():
    targets = [torch.zeros(2), torch.zeros(1, dtype=torch.bfloat16)]
    private.copy_each_(targets, [torch.tensor([3.0, 4.0]), torch.tensor([-2.0])])
    assert [float(norm) for norm in private.norm_of_each(targets)] == [5, 2]


def test_labelled():
    assert not isinstance(private.labelled("idle"), torch.profiler.record_function)
    with torch.profiler.profile() as profile, private.labelled("busy"):
        pass
    assert "busy" in [event.name for event in profile.events()]


def test_is_tracing():
    seen = []
    make_fx(lambda x: seen.append(private.is_tracing()) or x + 1)(torch.ones(1))
    assert seen == [True] and not private.is_tracing()


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap])
def test_is_transforming(transform):
    seen = []
    transform(lambda x: seen.append(private.is_transforming()) or x.sum())(torch.ones(1))
    with forward_ad.dual_level():
        assert private.is_transforming()
    assert seen == [True] and not private.is_transforming()


def test_is_counting_flops():
    with FlopCounterMode(display=False):
        assert private.is_counting_flops()
    assert not private.is_counting_flops()


def test_nodes_are_numbered_in_order_and_run_from_the_highest():
    first, ran = private.next_node_number(), []
    sums = [Asking.apply(leaf(), leaf(), lambda _: ran.append(private.running_node())) for _ in range(3)]
    assert [private.node_number(y.grad_fn) for y in sums] == [first, first + 1, first + 2]
    torch.autograd.backward([sums[1], sums[2], sums[0]])
    assert ran == [y.grad_fn for y in reversed(sums)] and private.running_node() is None


@pytest.mark.parametrize("direct", [True, False])
def test_is_gradient_wanted(direct):
    a, b, seen = leaf(), leaf(), []

    def ask(ctx):
        seen.append([private.is_gradient_wanted(ctx, index) for index in (0, 1)])

    y = Asking.apply(*((a, b) if direct else (2 * a, 2 * b)), ask)
    torch.autograd.grad(y, a, retain_graph=True)
    y.backward(inputs=[b], retain_graph=True)
    y.backward()
    Asking.apply(a.detach(), b, ask).backward()
    assert seen == [[True, False], [False, True], [True, True], [False, True]]


def test_is_graph_retained():
    seen = []
    y = Asking.apply(leaf(), leaf(), lambda _: seen.append(private.is_graph_retained()))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False]


def finds_itself(group):
    return private.process_group_named(group.group_name) is group


def test_process_group_named(ranks):
    assert all(ranks.run(2, finds_itself))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_count_hooks(kind):
    module = torch.nn.Identity()
    with getattr(module, f"register_{kind}_hook")(lambda *_: None):
        assert private.count_hooks(module)
    assert not private.count_hooks(module)


def test_own_parameters_is_the_live_table():
    module, other = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    assert private.own_parameters(module) == {"weight": module.weight, "bias": None}
    private.own_parameters(module)["weight"] = other
    assert module.weight is other


def test_is_persistent():
    module = torch.nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("derived", torch.ones(1), persistent=False)
    assert private.is_persistent(module, "kept") and not private.is_persistent(module, "derived")


def test_expect_other_sizes():
    (compiled, graphs), x = compile_counting(lambda x: x + 1), torch.ones(5)
    private.expect_other_sizes(x, 0)
    compiled(x), compiled(torch.ones(7))
    assert len(graphs) == 1


def test_compiler_settings_allow_many_variants():
    compiled, graphs = compile_counting(lambda x, name: x + len(name))
    with private.compiler_settings():
        assert torch._functorch.config.autograd_cache_allow_custom_autograd_functions
        for length in range(12):
            compiled(torch.ones(1), "x" * length)
    assert len(graphs) == 12


def test_as_outside_an_op():
    def state():
        return str(torch._C._dispatch_tls_local_exclude_set()), torch.is_grad_enabled()

    ordinary = state()
    with torch.autocast("cpu"), torch.inference_mode(), private.as_outside_an_op():
        assert state() == ordinary
