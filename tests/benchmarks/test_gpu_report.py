"""The report's runner, on small commands; and that the real commands still fit what they call."""

import importlib
import re
from pathlib import Path
from unittest import mock

import psutil
import pytest

from benchmarks.gpu_report import processes
from benchmarks.gpu_report.__main__ import main
from benchmarks.gpu_report.machine import Machine
from benchmarks.gpu_report.parts import PARTS
from benchmarks.gpu_report.runner import PART_SECONDS, Command, Part, merge, run_part
from benchmarks.one_device import __main__ as one_device
from benchmarks.one_device import cases
from benchmarks.one_device.clock import Result
from benchmarks.one_device.contenders import contenders
from benchmarks.overlap import options as overlap
from stretto.cli.compose import Composer
from stretto.config import TrainConfig

# As under torchrun, the child has a session of its own. The parent does not heed an interrupt.
HANG = """
import signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print("| child", subprocess.Popen(["sleep", "600"], start_new_session=True).pid, "|")
time.sleep(600)
"""


def python(title, code, seconds=60, **options):
    return Command(title, ["-c", code], seconds, **options)


def outcomes(page):
    return dict(re.findall(r"^\| (\w+) \| (.+) \| \d* \|$", page.read_text(), re.MULTILINE))


def test_a_part_goes_on_after_a_failure_and_a_hang_and_keeps_their_output(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "GRACE", 1.0)
    commands = [
        python("fails", "print('| one row |'); raise ValueError('the cause')"),
        python("hangs", HANG, seconds=3),
        python("lacks", "", needs=("no_such_peer",)),
        python(
            "passes", "import os; print('noise'); print('offline', os.environ['HF_HUB_OFFLINE'])", lines="off"
        ),
    ]
    assert not run_part("part", Part("Title", commands), "A machine.", tmp_path)
    assert outcomes(tmp_path / "part.md") == {
        "fails": "failed with status 1; see part.log",
        "hangs": "stopped at its limit of 3 s; see part.log",
        "lacks": "skipped: needs no_such_peer installed",
        "passes": "passed",
    }
    page = (tmp_path / "part.md").read_text()
    assert "\n| one row |" in page and page.endswith("`\n\n    offline 1\n")
    assert "ValueError: the cause" in (tmp_path / "part.log").read_text()
    child = int(re.search(r"\| child (\d+)", page)[1])
    with pytest.raises(psutil.NoSuchProcess):  # a zombie is one kind
        for _ in range(100):
            psutil.wait_procs([psutil.Process(child)], 0.05)
            psutil.Process(child).cmdline()


def test_a_part_ends_at_its_own_limit(tmp_path):
    commands = [python("slow", "import time; time.sleep(600)"), python("late", "")]
    assert not run_part("part", Part("Title", commands, seconds=0.6), "", tmp_path)
    assert outcomes(tmp_path / "part.md") == {
        "slow": "stopped at its limit of 1 s; see part.log",
        "late": "not reached",
    }
    assert PART_SECONDS + processes.GRACE < 8 * 60


def test_parts_merge_in_order_and_a_rehearsal_leaves_them_alone(tmp_path):
    def run(name, cards):
        part = Part(f"{name} on {len(cards)}", [python("passes", "")])
        with (
            mock.patch.object(
                Machine, "here", lambda: Machine(cards, {"torch": "2.11.0", "torchtitan": None})
            ),
            mock.patch.dict(PARTS, {name: lambda *_: part}),
        ):
            assert main(["--out", str(tmp_path), "--parts", name]) == 0

    run("overlap", ["H100"])
    run("check", ["H100", "H100"])
    run("check", [])
    report = merge(PARTS, tmp_path).read_text()
    assert re.findall("^## (.*)", report, re.MULTILINE) == ["check on 2", "overlap on 1"]
    assert "2 x H100. torch 2.11.0. Not installed: torchtitan." in report and "Not run: llama, " in report
    assert "rehearsal" not in report and "A rehearsal" in (tmp_path / "rehearsal/report.md").read_text()


def check_tests(arguments):
    for path, _, name in (
        argument.partition("::") for argument in arguments if argument.startswith("tests/")
    ):
        module = importlib.import_module(path.removesuffix(".py").replace("/", "."))
        assert not name or hasattr(module, name), name
        source = Path(module.__file__).read_text()
        assert "DEVICE" in source or "tests.pipeline.tools" in source, f"{path} never goes to the GPU"


def check_one_device(arguments, device):
    options = one_device.parse(arguments)
    (case,) = (c for c in cases.headline(device) if re.search(options.cases, f"{c.name}, {c.task}"))
    assert set(options.contenders.strip("^()$").split("|")) <= {c.name for c in contenders(case, ())}


@pytest.mark.parametrize("cards", [0, 1, 8])
def test_every_command_line_parses(cards, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: cards > 0)
    parsers = {
        "stretto.check": lambda arguments: Composer(TrainConfig).load(arguments),
        "pytest": check_tests,
        "benchmarks.families": importlib.import_module("benchmarks.families.__main__").parse,
        "benchmarks.one_device": lambda arguments: check_one_device(arguments, "cuda" if cards else "cpu"),
        "benchmarks.overlap": lambda arguments: overlap.cases(overlap.parse(arguments)),
    }
    for make in PARTS.values():
        for command in make(cards, ["train.compile=false"], Path("part.log")).commands:
            last = max(i for i, argument in enumerate(command.arguments) if argument == "-m")
            module, *arguments = command.arguments[last + 1 :]
            (parsers.get(module) or importlib.import_module(module).parse)(arguments)


@pytest.mark.parametrize(
    ("rate", "absence", "cells"),
    [
        (100, None, "100 | 1.20 | 1.15, met | 2.0 | 7.0"),
        (110, None, "110 | 1.09 | 1.15, missed | 2.0 | 7.0"),
        (0, "skipped: needs tyro installed", "skipped: needs tyro installed | | 1.15, not measured | |"),
    ],
)
def test_a_target_stands_beside_its_ratio(rate, absence, cells):
    llama = cases.headline("cuda")[1]
    titan = next(contender for contender in contenders(llama, ()) if contender.name == "torchtitan")
    record = one_device.Record(titan, [Result(rate, 2.0, 0.0)], [7.0], absence)
    assert one_device.headline_row(llama, record, ours=120).startswith(f"| torchtitan | {cells}")
