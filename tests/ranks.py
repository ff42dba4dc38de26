"""A pool of ranks that starts once and runs many cases, each with a deadline."""

import atexit
import contextlib
import datetime
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

# The tests of graphs also run on eight, as STRETTO_TEST_RANKS=8; all others need four.
WORLD = int(os.environ.get("STRETTO_TEST_RANKS", 4))
# STRETTO_TEST_DEVICE=cuda runs the same test bodies over NCCL; one card is enough.
DEVICE = torch.device(os.environ.get("STRETTO_TEST_DEVICE", "cpu"))
# Imported once, by the process that all ranks are forked from. None of them may touch a GPU.
PRELOADED = ["torch._inductor.compile_fx", "torch.distributed.checkpoint", "hydra", "pytest", "hypothesis"]
PRELOADED += ["deepspeed", "peft", "transformers.modeling_utils"] if DEVICE.type == "cpu" else []
os.environ["DS_ACCELERATOR"] = DEVICE.type  # DeepSpeed reads it on import
torch.backends.cudnn.allow_tf32 = False  # or a convolution in fp32 would be good to three digits


atexit.register(gc.unfreeze)  # or extension modules report leaks


def settle_heap():
    """Keep what earlier tests imported out of later collections, of which DeepSpeed forces many."""
    gc.collect()
    gc.freeze()


def _serve(rank, store, pipe):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(WORLD), LOCAL_RANK=str(rank))
    if DEVICE.type == "cuda":
        cards = torch.cuda.device_count()
        os.environ["LOCAL_RANK"] = str(rank % cards)
        torch.cuda.set_device(rank % cards)
        if cards < WORLD:  # NCCL lets ranks share a card only if they seem to be on different hosts
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if DEVICE.type == "cuda" else "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=WORLD,
        timeout=datetime.timedelta(seconds=300),
    )
    groups = {size: dist.new_group(list(range(size))) for size in range(2, WORLD + 1)}
    with contextlib.suppress(EOFError):
        while True:
            message = pipe.recv_bytes()
            try:
                case, size, args, kwargs = pickle.loads(message)
                reply = pickle.dumps((True, case(groups[size], *args, **kwargs)))
            except BaseException:
                reply = pickle.dumps((False, traceback.format_exc()))
            pipe.send_bytes(reply)
            settle_heap()


class Pool:
    def __init__(self):
        self.processes, self.pipes = [], []

    def start(self):
        self.folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, f"{self.folder.name}/store", theirs))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def stop(self, grace=0):
        for pipe in self.pipes:
            pipe.close()  # an idle rank then ends by itself, and saves its coverage
        end = time.monotonic() + grace
        for process in self.processes:
            process.join(max(0, end - time.monotonic()))
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def run(self, size, case, *args, deadline=240, **kwargs):
        """Return `case(group, *args, **kwargs)` from each of `size` ranks; one rank runs here, with None."""
        if size == 1:
            return [case(None, *args, **kwargs)]
        if not self.processes:
            self.start()
        waiting, results, end = self.pipes[:size], {}, time.monotonic() + deadline
        try:
            for pipe in waiting:
                pipe.send_bytes(pickle.dumps((case, size, args, kwargs)))
            while waiting:
                ready = multiprocessing.connection.wait(waiting, end - time.monotonic())
                assert ready, f"{case.__name__} did not end within {deadline} s"
                for pipe in ready:
                    rank = self.pipes.index(pipe)
                    passed, results[rank] = pickle.loads(pipe.recv_bytes())
                    assert passed, f"rank {rank}:\n{results[rank]}"
                    waiting.remove(pipe)
        except BaseException:
            self.stop()  # the other ranks may be stuck in a collective
            raise
        return [results[rank] for rank in range(size)]


def assert_near(actual, expected, tolerance, what=""):
    """Compare by relative norm."""
    actual, expected = (torch.as_tensor(x, dtype=torch.float64).detach().cpu() for x in (actual, expected))
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    error, scale = (actual - expected).norm(), expected.norm()
    assert error <= tolerance * scale, f"{what}: off by {error:.3g} at norm {scale:.3g}"
