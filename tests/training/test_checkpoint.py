import dataclasses
import errno
import itertools
import json
import math
import pickle
import resource
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from stretto.errors import StrettoError
from stretto.training.checkpoint import Checkpoints, boxes, folders, read_weights, snapshot, storage
from tests.ranks import assert_near
from tests.training.engine_tools import (
    GPT2,
    LLAMA,
    Ordinary,
    assert_same,
    make_engine,
    mesh_of,
    reference,
    state_of,
    train,
    working_weights,
)

BF16 = torch.bfloat16
SMALL = dataclasses.replace(
    LLAMA, hidden_size=4, layers=1, head_size=2, ffn_size=3, qkv_bias=False, out_bias=False, ffn_bias=False
)
FROZEN = Path(__file__).parent / "format-1"


def save(run_dir, engine, *steps, keep=2):
    checkpoints = Checkpoints(run_dir, engine.mesh, keep)
    for step in steps:
        checkpoints.save(step, engine, {"note": f"é{step}"})
    checkpoints.wait()


def leg(group, run_dir, steps, tp, zero, config=LLAMA, **options):
    """Resume if there is a checkpoint, train up to `steps`, and save."""
    engine = make_engine(group, tp, zero, config, **options)
    first, info = Checkpoints(run_dir, engine.mesh).restore(engine) or (0, {"note": "é0"})
    assert info == {"note": f"é{first}"}
    history = train(engine, range(first, steps))
    save(run_dir, engine, steps)
    return history, state_of(engine), working_weights(engine)


def names(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


@pytest.fixture
def engine():
    return make_engine(None, 1, 0, GPT2)


@pytest.mark.parametrize(
    ("zero", "options"),
    [
        (0, {"dtype": BF16}),
        (1, {"dtype": BF16}),
        (2, {"offload": True}),
        (3, {"dtype": BF16, "lora": True}),
    ],
    ids=str,
)
def test_resuming_twice_is_bit_identical(ranks, tmp_path, zero, options):
    layout = (2, zero, dataclasses.replace(LLAMA, dropout=0.1, attention_dropout=0.1))
    whole = ranks.run(4, leg, tmp_path / "whole", 4, *layout, **options)
    legs = [ranks.run(4, leg, tmp_path / "legs", steps, *layout, **options) for steps in (1, 2, 4)]
    assert_same(torch.cat([results[0][0] for results in legs]), whole[0][0])
    assert_same([result[1:] for result in legs[-1]], [result[1:] for result in whole])


@pytest.mark.parametrize(
    ("config", "lora"), [(LLAMA, False), (LLAMA, True), (Ordinary, False)], ids=list("flo")
)
def test_a_run_moves_between_layouts_and_stages(ranks, tmp_path, config, lora):
    layouts = [(4, 2, 1), (4, 4, 0), (4, 1, 3), (1, 1, 0), (4, 2, 3), (4, 1, 2)]
    legs = [
        ranks.run(size, leg, tmp_path, steps, tp, zero, config, lora=lora)[0]
        for steps, (size, tp, zero) in enumerate(layouts, 1)
    ]
    history, weights = reference(config, len(layouts), lora)
    torch.testing.assert_close(torch.cat([leg[0] for leg in legs]), history, rtol=1e-4, atol=0)
    saved = read_weights(tmp_path)
    for name, values in weights.items():  # a frozen base too
        assert_near(saved.read(name), values, 1e-4, name)


def restored_in_bf16(group, run_dir, zero):
    engine = make_engine(group, 2, zero, dtype=BF16)
    Checkpoints(run_dir, engine.mesh).restore(engine)
    saved, expected = read_weights(run_dir), []
    for shard in engine.shards:
        expected.append(torch.empty(shard.local_shape, dtype=BF16))
        saved.fill(shard, expected[-1])
    assert_same(working_weights(engine), expected)
    train(engine, [0], lr=0.0)
    assert_same(working_weights(engine), expected)
    return state_of(engine)


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_masters_are_not_stale_after_a_restore(ranks, tmp_path, zero):
    _, state, _ = leg(None, tmp_path, 1, 1, 0)
    restored = ranks.run(4, restored_in_bf16, tmp_path, zero)[0]
    assert all(torch.equal(restored[key], state[key]) for key in state if key.startswith("weights/"))


def test_buffers_come_back(tmp_path):
    leg(None, tmp_path, 1, 1, 0, Ordinary)
    leg(None, tmp_path, 2, 1, 0, Ordinary)
    model = Ordinary()
    read_weights(tmp_path).load_buffers(model)
    assert model.passes == 6


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 2), (4, 1)])
def test_any_stretch_of_a_tensor_is_cut_into_boxes(shape):
    full = torch.arange(math.prod(shape))
    for start, stop in itertools.combinations_with_replacement(range(len(full) + 1), 2):
        found = [full[:0]]
        for corner, values in boxes._unflatten(full[start:stop], start, shape):
            place = tuple(slice(o, o + n) for o, n in zip(corner, values.shape, strict=True))
            assert torch.equal(full.view(shape)[place], values)
            found.append(values.flatten())
        assert torch.equal(torch.cat(found), full[start:stop])


def test_a_save_holds_the_state_of_its_call_and_appears_whole(tmp_path, engine):
    before, info, go, write = state_of(engine), {"rows": [1]}, threading.Event(), storage.write
    checkpoints = Checkpoints(tmp_path, engine.mesh)
    with mock.patch.object(storage, "write", lambda *arguments: go.wait() and write(*arguments)):
        checkpoints.save(1, engine, info)
        train(engine, [0])
        info["rows"].append(2)
        with pytest.raises(StrettoError, match="has no checkpoint"):
            read_weights(tmp_path)
        go.set()
        assert checkpoints.restore(engine) == (1, {"rows": [1]})
    assert_same(state_of(engine), before)


def test_the_newest_stay_and_drafts_go(tmp_path, engine):
    (tmp_path / "checkpoints/step-00000003.partial").mkdir(parents=True)
    (tmp_path / "checkpoints/step-00000003.partial/__7_0.distcp").touch()
    (tmp_path / "checkpoints/step-00000001-best").mkdir()
    assert Checkpoints(tmp_path, engine.mesh).latest() is None
    save(tmp_path, engine, 3, 9, 10)
    assert names(tmp_path) == ["step-00000001-best", "step-00000009", "step-00000010"]
    with pytest.raises(StrettoError, match=r"checkpoint\.keep=0"):
        Checkpoints(tmp_path, engine.mesh, 0)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("harm", [flip, halve, Path.unlink])
@pytest.mark.parametrize("file", ["__0_0.distcp", "manifest.json", "SHA256SUMS"])
def test_damage_is_reported_skipped_and_kept(tmp_path, engine, caplog, harm, file):
    save(tmp_path, engine, 1, 2)
    folder = tmp_path / "checkpoints/step-00000002"
    harm(folder / file)
    contents = {path: path.read_bytes() for path in folder.iterdir()}
    assert Checkpoints(tmp_path, engine.mesh).restore(engine)[0] == 1
    assert f"{folder} is damaged" in caplog.text
    save(tmp_path, engine, 2)
    assert read_weights(tmp_path).folder.name == "step-00000002-2"
    save(tmp_path, engine, 3, 4)
    assert names(tmp_path) == ["step-00000002", "step-00000003", "step-00000004"]
    assert all(path.read_bytes() == data for path, data in contents.items())


def test_a_run_with_only_damaged_checkpoints_does_not_start_afresh(tmp_path, engine):
    save(tmp_path, engine, 1)
    flip(tmp_path / "checkpoints/step-00000001/__0_0.distcp")
    with pytest.raises(StrettoError, match=r"Every checkpoint .* __0_0.distcp does not match its checksum"):
        Checkpoints(tmp_path, engine.mesh).restore(engine)


def full_disk(group, run_dir):
    engine = make_engine(group, 2, 0, GPT2)
    save(run_dir, engine, 1, 2)
    full, messages = OSError(errno.ENOSPC, "No space left on device"), []
    for rank, owner, name in [(3, torch, "save"), (0, Path, "write_text")]:
        fault = full if group.rank() == rank else getattr(owner, name)
        with (
            mock.patch.object(owner, name, autospec=True, side_effect=fault),
            pytest.raises(StrettoError) as raised,
        ):
            save(run_dir, engine, 3, keep=1)
        messages.append(str(raised.value))
    return messages


def latest_step(group, run_dir):
    return Checkpoints(run_dir, mesh_of(group, 2)).latest().step


def test_every_rank_hears_of_a_full_disk_and_of_damage(ranks, tmp_path):
    for message in itertools.chain(*ranks.run(4, full_disk, tmp_path)):
        assert "step 3" in message and "No space left on device" in message
    assert names(tmp_path) == ["step-00000001", "step-00000002"]
    assert ranks.run(4, latest_step, tmp_path) == [2] * 4
    flip(tmp_path / "checkpoints/step-00000002/__2_0.distcp")
    assert ranks.run(4, latest_step, tmp_path) == [1] * 4


def file_size_limit(group, run_dir):
    engine = make_engine(group, 2, 0, dataclasses.replace(GPT2, vocab_size=10_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(StrettoError, match="File too large"):
            save(run_dir, engine, 2, keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_write_that_fails_in_the_middle_of_a_tensor(ranks, tmp_path, engine):
    save(tmp_path, engine, 1)
    ranks.run(4, file_size_limit, tmp_path)
    assert names(tmp_path) == ["step-00000001"]


def separate_disks(group, run_dir):
    with pytest.raises(StrettoError, match="every node"):
        save(run_dir / str(group.rank() // 2), make_engine(group, 2, 0, GPT2), 1)


def test_nodes_that_do_not_share_the_folder_are_told(ranks, tmp_path):
    ranks.run(4, separate_disks, tmp_path)
    assert names(tmp_path / "0") == []


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"ffn_size": 7}, {}, r"feed_forward.up.bias has shape \(60,\) there and \(7,\) here"),
        ({"layers": 3}, {}, r"has no weights/decoder.blocks.2"),
        ({"layers": 1}, {}, r"also has exp_avg/decoder.blocks.1"),
        ({}, {"lora": True}, r"has no weights/.*lora_"),
    ],
)
def test_another_model_is_refused_untouched(tmp_path, engine, change, options, cause):
    train(engine, [0])
    save(tmp_path, engine, 1)
    other = make_engine(None, 1, 0, dataclasses.replace(GPT2, **change), **options)
    before = state_of(other)
    with pytest.raises(StrettoError, match=cause):
        Checkpoints(tmp_path, other.mesh).restore(other)
    assert_same(state_of(other), before)


def test_a_newer_format_is_refused_not_skipped(tmp_path, engine):
    save(tmp_path, engine, 1, 2)
    draft = (tmp_path / "checkpoints/step-00000002").rename(folders.draft(tmp_path / "checkpoints", 2))
    folders.publish(draft, json.dumps({"format": 3}), {})
    with pytest.raises(StrettoError, match=r"format 3.*Upgrade"):
        read_weights(tmp_path)


def resume_and_save(group, run_dir, step, tp, zero):
    engine = make_engine(group, tp, zero, lora=True)
    checkpoints = Checkpoints(run_dir, engine.mesh)
    checkpoints.restore(engine)
    checkpoints.save(step, engine, {})
    checkpoints.wait()


def test_frozen_weights_are_stored_once_whatever_the_layout(ranks, tmp_path):
    for steps, (size, tp, zero) in enumerate([(4, 2, 1), (1, 1, 0), (4, 4, 0)], 1):
        ranks.run(size, resume_and_save, tmp_path, steps, tp, zero)
    assert names(tmp_path) == ["frozen-00000001", "step-00000002", "step-00000003"]
    saved = read_weights(tmp_path)
    for key, entry in saved.index.items():
        assert {"frozen" in chunk["file"] for chunk in entry["chunks"]} == {"lora_" not in key}
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=saved.folder, check=True)
    flip(tmp_path / "checkpoints/frozen-00000001/__1_0.distcp")
    with pytest.raises(StrettoError, match=r"frozen-00000001/__1_0\.distcp does not match"):
        read_weights(tmp_path)


def test_frozen_weights_that_a_users_class_changes_are_stored_again(tmp_path):
    engine = make_engine(None, 1, 0, LLAMA, lora=True)
    engine.model.__class__ = type("Own", (type(engine.model),), {})
    checkpoints, shard = Checkpoints(tmp_path, engine.mesh, keep=1), engine.frozen[0]
    for step, change, stored_at in [(1, 0, 1), (2, 0, 1), (3, 1, 3)]:
        shard.parameter.data += change
        checkpoints.save(step, engine, {})
        checkpoints.wait()
        assert names(tmp_path) == [f"frozen-{stored_at:08d}", f"step-{step:08d}"]
    assert torch.equal(read_weights(tmp_path).read(shard.name), shard.parameter.cpu())


def checked_files(group, run_dir):
    with mock.patch.object(folders, "checksum", wraps=folders.checksum) as checksum:
        read_weights(run_dir, group=dist.new_group(backend="gloo"))
    return [call.args[0].name for call in checksum.call_args_list if call.args[0].suffix == ".distcp"]


def test_weights_are_checked_once_and_without_the_optimizers_state(ranks, tmp_path):
    _, state, _ = ranks.run(4, leg, tmp_path, 1, 2, 1)[0]
    for path in tmp_path.glob("checkpoints/*/*adam*"):
        path.unlink()
    assert ranks.run(4, checked_files, tmp_path) == [[f"__{rank}_0.distcp"] for rank in range(4)]
    assert torch.equal(
        read_weights(tmp_path).read("embedding.weight"), state["weights/embedding.weight"].cpu()
    )
    with pytest.raises(StrettoError, match=r"adam_0\.distcp cannot be read"):
        Checkpoints(tmp_path, mesh_of(None, 1)).latest()


def test_host_memory_is_one_block_of_the_size_needed():
    tensors = [torch.ones(1025), torch.ones(3, 11, dtype=BF16), torch.ones(())]
    memory, places = snapshot.host_copies(tensors)
    for number, (place, tensor) in enumerate(zip(places, tensors, strict=True)):
        assert place.fill_(number).shape == tensor.shape and place.untyped_storage().size() == tensor.nbytes
    assert [place.unique().item() for place in places] == [0, 1, 2]
    assert memory.nbytes == 4160 + 128 + 64 and memory.any()


@pytest.mark.parametrize("status", ["success", "out of memory"])
def test_host_memory_is_pinned_while_in_use_and_a_refusal_is_no_failure(status):
    memory, owner, runtime, threads = torch.ones(9), threading.Event(), mock.Mock(), []
    runtime.cudaError.success = "success"
    runtime.cudaHostRegister.side_effect = lambda *_: threads.append(threading.current_thread()) or status
    with mock.patch.multiple(
        torch.cuda, cudart=lambda: runtime, current_device=lambda: 3, set_device=runtime.use
    ):
        snapshot.pin(memory, owner)
    del owner
    assert threads != [threading.current_thread()]
    assert runtime.mock_calls == [
        mock.call.use(3),
        mock.call.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0),
        *[mock.call.cudaHostUnregister(memory.data_ptr())] * (status == "success"),
    ]


def test_nothing_is_unpickled_freely(tmp_path, engine):
    save(tmp_path, engine, 1)
    (tmp_path / "checkpoints/step-00000001/.metadata").unlink()
    with (
        mock.patch.object(pickle, "load", side_effect=AssertionError),
        mock.patch.object(torch, "load", wraps=torch.load) as load,
    ):
        assert Checkpoints(tmp_path, engine.mesh).restore(engine)[0] == 1
    assert {call.kwargs["weights_only"] for call in load.call_args_list} == {True}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_pytorchs_own_loader_reads_it(ranks, tmp_path):
    _, state, _ = ranks.run(4, leg, tmp_path, 1, 2, 1)[0]
    loaded = {key: torch.empty_like(values) for key, values in state.items()}
    dcp.load(loaded, checkpoint_id=tmp_path / "checkpoints/step-00000001", no_dist=True)
    assert_same(loaded, state)


def test_a_committed_checkpoint_of_format_1_still_opens():
    """Written at TP=2 with two replicas under stage 1, after one step at rate 0. Never write it again."""
    engine = make_engine(None, 1, 0, SMALL)
    start = state_of(engine)
    train(engine, [0], lr=0.0)
    other = make_engine(None, 1, 0, SMALL)
    train(other, [1, 2])
    assert Checkpoints(FROZEN, other.mesh).restore(other) == (1, {"note": "é1"})
    assert other.updates == 1
    torch.testing.assert_close(state_of(other), state_of(engine), rtol=1e-3, atol=1e-7)
    assert_near(read_weights(FROZEN).read("embedding.weight"), start["weights/embedding.weight"], 1e-6)


def from_format_1(group, tp, zero):
    engine = make_engine(group, tp, zero, SMALL)
    Checkpoints(FROZEN, engine.mesh).restore(engine)
    return train(engine, [1, 2]), state_of(engine)


def test_format_1_goes_on_at_stage_one_as_in_one_process(ranks):
    torch.testing.assert_close(
        ranks.run(4, from_format_1, 2, 1)[0], from_format_1(None, 1, 0), rtol=1e-4, atol=1e-6
    )
