"""Compiled steps in a pipeline: few graphs for many slices, little kept, and all ranks compile at once."""

from dataclasses import replace
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from stretto.comm.pipe import Pipe
from stretto.overlap import steps
from tests.nn.cases import CONFIGS, assert_shares, build, gradients
from tests.pipeline.engines import make_engine, rows_of, train
from tests.pipeline.test_exactness import ragged, summed_loss
from tests.pipeline.tools import mesh_of, staged, step
from tests.ranks import assert_near
from tests.training.engine_tools import LLAMA, reference, state_of
from tests.training.test_engines import assert_matches


class Recorder:
    """Stands in for inductor, with its way to choose what forward keeps for backward."""

    def __init__(self):
        self.forwards, self.own_random_numbers = [], []
        backend = aot_autograd(
            fw_compiler=self.record,
            bw_compiler=lambda graph, inputs: make_boxed_func(graph),
            partition_fn=min_cut_rematerialization_partition,
        )
        torch.compiler.reset()
        compiled = torch.compile(steps._run, backend=backend, dynamic=False, fullgraph=True)
        self.in_use = mock.patch.object(steps, "_compiled", lambda name: compiled)

    def record(self, graph, inputs):
        self.forwards.append(graph)
        self.own_random_numbers.append(not torch._inductor.config.fallback_random)
        return make_boxed_func(graph)


def test_32_slices_compile_to_eight_graphs_that_keep_no_joined_keys():
    """The feed-forward, and attention in a first, a middle and a last slice; with gradients and without."""
    mesh, config, recorder = mesh_of(1, 1), replace(CONFIGS["llama"], layers=3, window=None), Recorder()
    model, weights = build(mesh.tp_group, config, slices=32, compiled=True)
    batch = ragged(config, 1, 300, 0)
    assert len({len(slice) for slice in model.prepare(*batch).slices}) > 8
    with recorder.in_use:
        loss, held, found = step(staged(model, mesh), mesh, [batch], recompute=True)
    expected = summed_loss(*batch, weights, config)
    assert_near(loss, expected, 1e-10)
    assert_shares(held, found, gradients(expected, weights))
    continuing = [graph for graph in recorder.forwards if "attention_continued" in graph.code]
    for graph in continuing:
        (call,) = graph.graph.find_nodes(
            op="call_function", target=torch.ops.stretto.attention_continued.default
        )
        past = call.args[3].meta["val"].shape[0].node.expr
        # Of all that it makes, nothing grows with the past.
        made = [
            node.meta["val"]
            for node in graph.graph.nodes
            if node.op == "call_function" and "val" in node.meta
        ]
        assert not any(str(past) in str(x.shape) for x in made if isinstance(x, torch.Tensor))
    # Inductor's own masks depend on how it fuses, so a recomputation could draw others than the first pass.
    assert not any(recorder.own_random_numbers)
    assert (len(recorder.forwards), len(continuing)) == (8, 4)


def first_steps(_):
    """At each of its transfers a rank has all its graphs. Stages and tensor parallelism add none."""
    recorder, counts = Recorder(), set()

    def counting(post):
        return lambda *arguments: counts.add(len(recorder.forwards)) or post(*arguments)

    engine = make_engine(LLAMA, pp=2, tp=2, slices=4, compiled=True)
    with recorder.in_use, mock.patch.multiple(Pipe, send=counting(Pipe.send), receive=counting(Pipe.receive)):
        history = train(engine, range(2))
    assert counts == {len(recorder.forwards)} and 0 < len(recorder.forwards) <= 4, counts
    return history, state_of(engine)


def test_each_rank_has_compiled_before_its_first_transfer_and_that_leaves_no_trace(ranks):
    assert_matches(ranks.run(4, first_steps), reference(LLAMA, 2, False, rows_of))
