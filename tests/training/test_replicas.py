"""What Stretto's own engine sends between ranks, and when."""

import contextlib
import dataclasses
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from stretto.comm import buckets
from stretto.nn.builtin import is_builtin
from stretto.training.engines import reducer
from tests.comm.test_links import travelling
from tests.nn.cases import batch, build, check_loss
from tests.overlap.events import Operations
from tests.training.engine_tools import (
    GPT2,
    LLAMA,
    batch_of,
    make_engine,
    reference,
    rows_of,
    state_of,
    train,
)
from tests.training.test_engines import assert_matches, trained

DEEP = dataclasses.replace(LLAMA, layers=6)


@contextlib.contextmanager
def logged(events):
    def logging(name):
        announce = getattr(reducer, f"announce_{name}")

        def started(start):
            events.append((f"start {name}", None))
            wait = start()
            return lambda: (events.append((f"wait {name}", None)), wait())

        return lambda *arguments: partial(started, announce(*arguments))

    announcers = {
        f"announce_{name}": logging(name) for name in ("all_reduce", "reduce_scatter", "all_gather")
    }
    with mock.patch.multiple(reducer, **announcers), Operations(events):
        yield


def one_step(group, zero, micro_batches, options):
    with mock.patch.object(buckets, "SMALLEST", 500):
        engine = make_engine(group, 2, zero, DEEP, **options)
    train(engine, range(1))
    with logged(events := []):
        engine.accumulate([batch_of(rows_of(1)[:2])] * micro_batches, 0.1)
    return [kind for kind, _ in events], len(engine.buckets)


def share_of_compute_after(kinds, kind):
    """For each event of that kind."""
    return [
        kinds[i:].count("compute") / kinds.count("compute") for i, each in enumerate(kinds) if each == kind
    ]


@pytest.mark.parametrize(("micro_batches", "options"), [(1, {}), (2, {"recompute": "full"})], ids=str)
@pytest.mark.parametrize(("zero", "collective"), [(0, "all_reduce"), (1, "reduce_scatter")])
def test_gradients_travel_once_a_step_behind_the_last_backward(
    ranks, zero, collective, micro_batches, options
):
    kinds, count = ranks.run(4, one_step, zero, micro_batches, options)[0]
    left = share_of_compute_after(kinds, f"start {collective}")
    assert len(left) == count > 10
    assert 0.5 / micro_batches < left[0] < 1 / micro_batches and left[count // 2] > 0.1 / micro_batches
    assert not any(share_of_compute_after(kinds, f"wait {collective}"))


def test_weights_travel_behind_the_first_forward(ranks):
    kinds, count = ranks.run(4, one_step, 1, 1, {})[0]
    assert share_of_compute_after(kinds, "start all_gather") == [1] * count
    left = share_of_compute_after(kinds, "wait all_gather")
    assert len(left) == count and left[count // 2] < 0.95 and left[-1] < 0.75


def with_late_weights(group, config):
    """Until it is waited for, an all-gather leaves NaN in the other replicas' parts."""

    def announce(flat, replicas):
        own = flat.view(replicas.size(), -1)[replicas.rank()].clone()
        flat.fill_(torch.nan)
        return lambda: lambda: dist.all_gather(list(flat.chunk(replicas.size())), own, replicas)

    with (
        mock.patch.object(reducer, "announce_all_gather", announce),
        mock.patch.object(buckets, "BUCKETS", 1000),
        mock.patch.object(buckets, "SMALLEST", 1),
    ):
        engine = make_engine(group, 2, 1, config)
        return train(engine, range(2)), state_of(engine)


@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_no_weight_is_read_before_it_has_arrived(ranks, config):
    assert_matches(ranks.run(4, with_late_weights, config), reference(config, 2))


def over_nccls_collectives(group):
    with travelling("stream"):
        return trained(group, 2, 1, LLAMA, 3)


def test_the_collectives_of_a_gpu_give_the_same(ranks):
    assert_matches(ranks.run(4, over_nccls_collectives), reference(LLAMA, 3))


def optimizer_state(group, zero):
    engine = make_engine(group, 1, zero, dataclasses.replace(LLAMA, hidden_size=256), dtype=torch.bfloat16)
    held = (x for part in engine.partitions for x in (part.master, part.exp_avg, part.exp_avg_sq))
    return sum(x.untyped_storage().nbytes() for x in held)


def test_stage_one_divides_the_optimizer_state(ranks):
    assert [4 * size for size in ranks.run(4, optimizer_state, 1)] == ranks.run(4, optimizer_state, 0)


def sent_rows(group, sparse):
    engine = make_engine(group, 2, 0, dataclasses.replace(LLAMA, vocab_size=4000), sparse_embedding=sparse)
    history = train(engine, range(2))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        engine.accumulate([batch_of(rows_of(step)[:1]) for step in (2, 3 + engine.mesh.replica)], 0.1)
    engine.step(0.01)
    sent = [call.args[0] for call in spy.call_args_list if call.kwargs.get("group") is engine.mesh.dp_group]
    return [x.numel() for x in sent], history, state_of(engine)


def test_a_sparse_embedding_sends_only_touched_rows(ranks):
    dense, sparse = (ranks.run(4, sent_rows, sparse)[0] for sparse in (False, True))
    touched = torch.cat([rows_of(step)[0][0] for step in (2, 3, 4)]).unique()
    assert sparse[0][-1] == len(touched) * LLAMA.hidden_size
    assert sum(dense[0]) - sum(sparse[0][:-1]) >= 1980 * LLAMA.hidden_size
    torch.testing.assert_close(sparse[1:], dense[1:], rtol=1e-5, atol=1e-6)


class Sums(TorchDispatchMode):
    """Notes the blocking collectives on more than a few values, and whom an all-to-all sends to."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name == "all_to_all_single":
            self.found.append((args[2], args[0].shape[1]))
        elif name == "all_reduce" and args[0].dim() == 1:
            self.found.append(("all", len(args[0])))
        return op(*args, **(kwargs or {}))


SHARED = dataclasses.replace(LLAMA, hidden_size=64, heads=6, kv_heads=2, qkv_bias=False)
ONE_HEAD = SHARED.layers * 2 * SHARED.head_size * SHARED.hidden_size  # its keys and values, in all layers


def sums_in_the_trainer(group):
    engine = make_engine(group, 4, 0, SHARED)
    with Sums() as sums:
        engine.accumulate([batch_of(rows_of(0))] * 3, 0.1)
        assert not sums.found
        engine.step(0.01)
    return sums.found


def sums_in_a_users_loop(group):
    model, weights = build(group, SHARED)
    with Sums() as sums:
        check_loss(model, weights, *batch(SHARED))
    return sums.found


@pytest.mark.parametrize("case", [sums_in_the_trainer, sums_in_a_users_loop])
def test_only_its_holders_sum_a_shared_kv_head_and_only_once(ranks, case):
    for rank, found in enumerate(ranks.run(4, case)):
        fellows = [1, 1, 0, 0] if rank < 2 else [0, 0, 1, 1]
        assert [each for each in found if each[0] != "all"] == [(fellows, ONE_HEAD)]
        assert sum(size for whom, size in found if whom == "all") <= 9 * 128  # the norms and row biases


def released(group):
    engine = make_engine(group, 2, 1)
    train(engine, range(1))
    model, state = engine.model, weakref.ref(engine.partitions[0].exp_avg)
    engine.release()
    del engine
    return state() is None, is_builtin(model)


def test_a_released_engine_leaves_nothing_on_its_model(ranks):
    assert ranks.run(4, released) == [(True, True)] * 4
