"""Small jobs, run in this process or in the pool's world of four."""

import contextlib
import io
import os
import signal
from unittest import mock

import torch
from torch import nn

from benchmarks.runs import metrics
from stretto import evaluate, generate, train
from stretto.errors import StrettoError
from stretto.nn import LanguageModel, VocabParallelHead
from stretto.planning.rates import Rates
from stretto.training import loop, trainer
from tests.ranks import DEVICE, assert_near

COMMANDS = {"train": train.command, "evaluate": evaluate.command, "generate": generate.command}
HERE = [f"device={DEVICE.type}", "train.precision=fp32"]
QUIET = ["log.sample_tokens=0", "log.tensorboard=false", "train.compile=false", "train.prove=false"]
# Nothing divides evenly, the one KV head is shared, and the gradient is always clipped.
SMALL = [
    "model.hidden_size=24",
    "model.heads=3",
    "model.kv_heads=1",
    "model.ffn_size=35",
    "model.init_std=0.2",
    "data.seq_len=31",
    "train.global_batch=5",
    "train.steps=10",
    "optim.warmup=2",
    "optim.clip=0.5",
    "parallel.tp=1",
    "parallel.pp=1",
    "parallel.slices=2",
]


def typical_rates(config, shape, hardware, mesh):
    return Rates.assumed(hardware.device)


def run(group, name, *overrides, signal_at=None, measure=typical_rates):
    """Returns what a command printed, with its refusal if any. `signal_at` is (rank, step, signal).

    Timing the hardware would take longer than most of these jobs do.
    """
    rate = loop.learning_rate

    def rate_and_signal(config, step, steps):
        if signal_at and signal_at[:2] == (group.rank() if group else 0, step):
            os.kill(os.getpid(), signal.Signals[signal_at[2]])
        return rate(config, step, steps)

    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        mock.patch.object(loop, "learning_rate", rate_and_signal),
        mock.patch.object(trainer, "measure_rates", measure),
    ):
        try:
            COMMANDS[name]([*HERE, *map(str, overrides)])
        except StrettoError as error:
            print(f"Error: {error}")
    return output.getvalue()


class Job:
    """The small job on ragged data. `job(name, *overrides)` trains in the folder `name`."""

    def __init__(self, ranks, folder, overrides):
        self.ranks, self.folder, self.overrides = ranks, folder, overrides

    def __call__(self, name, *overrides, world=1, refused=False, **options):
        arguments = [*self.overrides, *overrides, f"run_dir={self.folder / name}"]
        outputs = self.ranks.run(world, run, "train", *arguments, **options)
        assert all(("Error: " in output) == refused for output in outputs), "\n".join(outputs)
        return outputs[0]

    def metrics(self, name):
        return metrics(self.folder / name)


def assert_same_curves(actual, expected, tolerance=1e-4):
    assert [line["step"] for line in actual] == [line["step"] for line in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        for key in ("loss", "grad_norm", "lr"):
            assert_near(ours[key], theirs[key], tolerance, f"{key} at step {ours['step']}")


class Bigram(nn.Module):
    """A user's class with an ordinary module, a buffer, an argument and a start of its own."""

    def __init__(self, config, group, scale=1.0):
        super().__init__()
        self.table = nn.Embedding(config.vocab_size, config.hidden_size)
        self.head = VocabParallelHead(config.hidden_size, config.vocab_size, group=group)
        self.register_buffer("scale", torch.tensor(scale))
        nn.init.zeros_(self.head.weight)

    def forward(self, ids, labels, *, offsets, reduction):
        return self.head(self.table(ids[:, :-1]) * self.scale, labels[:, 1:])


class Troubled(LanguageModel):
    """Misbehaves on the last rank in its fourth pass, between two blocks, with an exchange under way."""

    def __init__(self, config, trouble, **options):
        super().__init__(config, **options)
        self.trouble, self.passes = trouble, 0
        self.decoder.blocks[1].register_forward_pre_hook(self.misbehave)

    def misbehave(self, block, arguments):
        self.passes += 1
        if self.passes == 4 and self.group.rank == self.group.size - 1:
            if self.trouble == "raise":
                raise ZeroDivisionError("the original error")
            if self.trouble == "hang":
                signal.sigwait([signal.SIGALRM])
            if self.trouble == "poison":
                block.feed_forward.down.weight.data.fill_(torch.nan)
