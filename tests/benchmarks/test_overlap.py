import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.overlap import contenders, plain, report
from benchmarks.overlap.options import cases, parse
from benchmarks.overlap.race import Speed
from benchmarks.overlap.results import Result, Run, Timing
from benchmarks.overlap.workload import Problem, Workload


def test_every_library_matches_the_dense_model_under_torchrun(tmp_path):
    """In processes of their own, because the peers keep global state."""
    command = (
        "-m torch.distributed.run --standalone --nproc-per-node 2 -m -- benchmarks.overlap --repeats 1 "
        "--tokens 24 --layers 2 --hidden 32 --heads 8 --blocks sequential j llama --batches 2 --dtypes fp32 "
        "--micro-batches 2 --contenders stretto:2:eager stretto:2:custom:eager "
        "domino autotp dtensor megatron --out"
    )
    subprocess.run(
        [sys.executable, *command.split(), tmp_path / "run.json"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        check=True,
        timeout=600,
    )
    results = Run.load(tmp_path / "run.json").results
    assert [result.absent.keys() - {"megatron"} for result in results] == [set(), {"domino"}, {"domino"}]
    for result in results:
        assert len(result.timings) + len(result.absent) == 6
        assert all(timing.error < 1e-5 for timing in result.timings.values())


def errors_before_and_after_a_fault(group):
    problem = Problem(Workload("sequential", 1, "fp32", 2, 8, 1, 16, 2), torch.device("cpu"))
    contender, expected = contenders.build("stretto:2:eager", problem, group), plain.reference(problem)
    before = contender.error(*expected).item()
    contender.model.blocks[0].attention_norm.bias.register_hook(lambda grad: grad / 2)
    return before, contender.error(*expected).item()


def test_the_check_sees_one_wrong_gradient(ranks):
    for before, after in ranks.run(2, errors_before_and_after_a_fault):
        assert before < 1e-5
        assert after == pytest.approx(0.5, rel=1e-3)


def test_the_summary_compares_with_each_peers_best_and_survives_saving(tmp_path, capsys):
    times = {"stretto:1": 3, "stretto:2": 2.2, "stretto:2:custom": 1, "stretto:2:int8": 1.1, "domino": 3.3}
    times |= {"dtensor": 9, "dtensor:compiled": 4.4, "megatron": 5}
    timings = {name: Timing([seconds, seconds, 99]) for name, seconds in times.items()}
    results = [Result("case", {}, rate, 200e6, Timing([1.0]), timings, {}) for rate in (100e6, 400e6)]
    Run("modelled link", {}, results).save(tmp_path / "run.json")
    report.publish(tmp_path / "run.json")
    assert (
        "| case | 100 MB/s | 1000 | 2.00 | 2200 ± 0% (stretto:2) | 1100 ± 0% (stretto:2:int8) | 1.10 "
        "| 1.50x / 3.00x | 2.00x / 4.00x (dtensor:compiled) |"
    ) in capsys.readouterr().out
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_options_select_cases(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    chosen = cases(parse(["--link", "shaped", "--blocks", "j", "--batches", "1", "--tokens", "64"]))
    assert {str(workload): speeds for workload, speeds in chosen.items()} == {
        "j, 1 x 64, bf16, TP 2": [Speed(ratio=ratio) for ratio in (0.5, 1, 2, 3)],
    }


@pytest.mark.parametrize("name", ["nobody", "stretto:0", "stretto:", "domino:int8"])
def test_an_unknown_contender_is_refused(name, capsys):
    with pytest.raises(SystemExit):
        parse(["--contenders", name])
    assert repr(name) in capsys.readouterr().err
