"""What Hydra's users expect of any Hydra program."""

import dataclasses
import logging
import os
import shlex
import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.plugins.sweeper import Sweeper

from benchmarks.runs import metrics
from stretto import evaluate, generate, prepare, train
from stretto.cli import compose
from stretto.errors import StrettoError
from tests.commands.jobs import run

NOTING = f"+hydra.callbacks.mine._target_={__name__}.Noting"
GLOBAL = "# @package _global_\n"
RECORD = {".hydra/config.yaml", ".hydra/hydra.yaml", ".hydra/overrides.yaml"}


class Noting(Callback):
    """Notes each call in the file `notes`."""

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)

        def note(config, job_return=None, **others):
            with Path(config.hydra.runtime.cwd, "notes").open("a") as notes:
                print(name + (f":{job_return.status.name}" if job_return else ""), file=notes)

        return note


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(**files):
    for name, text in files.items():
        path = Path("conf", name.replace("__", "/") + ".yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def files(folder="."):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


def configs(line):
    return train.command.configs(shlex.split(line))


def pretend(line, work=lambda config: None, command=train.command):
    """Run all but the command's own work, and return the configs that it got."""
    found = []

    def note(config):
        found.append(config)
        return work(config)

    dataclasses.replace(command, work=note, together=False)(shlex.split(line))
    return found


@pytest.mark.parametrize(
    ("line", "run_dirs", "records"),
    [
        ("", ["runs/default"], None),
        ("hydra.sweep.dir=b", ["runs/default"], None),
        ("run_dir=a hydra.run.dir=b", ["a"], ["b"]),
        ("-cd conf -cn named hydra.run.dir=b", ["b"], None),
        ("-cd conf -cn named +experiment=placed", ["placed/7"], None),
        ("-cd conf +experiment=placed run_dir=a", ["a"], ["placed/7"]),
        ("hydra.run.dir=b run_dir=${hydra:runtime.output_dir}/c", ["b/c"], ["b"]),
        ("hydra.run.dir=${run_dir}/c", ["runs/default/c"], None),
        ("hydra.run.dir=b/${hydra.job.override_dirname} data.train=x", ["b/data.train=x"], None),
        ("-m run_dir=a", ["a"], None),
        ("-m run_dir=s${train.seed} train.seed=1,2", ["s1", "s2"], None),
        ("-m hydra.sweep.dir=b train.seed=1,2", ["b/train.seed=1", "b/train.seed=2"], None),
        ("-m hydra.run.dir=b train.seed=1,2", ["b/train.seed=1", "b/train.seed=2"], None),
        ("run_dir=${hydra:runtime.output_dir}", ["outputs/2001-02-03/00-00-00"], None),
        ("-m hydra.sweep.dir=b hydra.sweep.subdir=${hydra.job.num} train.seed=5,6", ["b/0", "b/1"], None),
        ("-m run_dir=a hydra.sweep.subdir=s${train.seed} train.seed=5,6", ["a/s5", "a/s6"], None),
        ("-cd conf +experiment=swept run_dir=a", ["a/optim.lr=0.1", "a/optim.lr=0.2"], None),
    ],
)
def test_a_run_and_its_record_go_where_the_user_says(line, run_dirs, records, monkeypatch):
    monkeypatch.setattr(compose, "datetime", mock.Mock(now=lambda: datetime(2001, 2, 3)))
    write(
        named="defaults: [train, _self_]\nrun_dir: named",
        experiment__placed=GLOBAL + "train: {seed: 7}\nhydra: {run: {dir: 'placed/${train.seed}'}}",
        experiment__swept=GLOBAL + "hydra: {mode: MULTIRUN, sweeper: {params: {optim.lr: '0.1,0.2'}}}",
    )
    assert [os.path.relpath(config.run_dir) for config in pretend(line)] == run_dirs
    written = {name for name in files() if not name.startswith("conf/")}
    expected = {f"{folder}/{name}" for folder in records or run_dirs for name in (*RECORD, "train.log")}
    assert expected <= written
    assert written - expected <= {f"{run_dirs[0].split('/')[0]}/multirun.yaml"}


def test_asking_hydra_for_no_folder_leaves_the_run_in_run_dir():
    (config,) = pretend("hydra.run.dir=. hydra.output_subdir=null")
    assert config.run_dir == "runs/default"


def test_a_second_experiment_does_not_resume_the_first(small):
    write(experiment__e1=GLOBAL + "optim: {lr: 0.01}", experiment__e2=GLOBAL + "{}")

    def experiment(name):
        arguments = ["--config-dir", "conf", f"+experiment={name}", f"hydra.run.dir={name}"]
        return run(None, "train", *small, "train.steps=2", *arguments)

    assert "Starting a new run" in experiment("e1") and "Starting a new run" in experiment("e2")
    assert [metrics(Path(name))[-1]["lr"] for name in ("e1", "e2")] == pytest.approx([0.01, 0.003])
    assert {path.name for path in Path().iterdir()} == {"conf", "e1", "e2"}
    assert "+experiment=e1" in yaml.safe_load(Path("e1/.hydra/overrides.yaml").read_text())
    assert "has reached step 2" in run(None, "train", "-cd", "e1/.hydra", "-cn", "config")


def test_a_run_keeps_its_record_when_it_is_evaluated_and_a_file_is_no_folder():
    pretend("run_dir=a", lambda config: Path("a/run.json").write_text('{"data": {}}'))
    before = {name: Path("a", name).read_bytes() for name in files("a")}
    assert pretend("run_dir=a hydra.run.dir=a", command=evaluate.command)
    with pytest.raises(StrettoError, match="cannot be written"):
        pretend("run_dir=a/run.json/c")
    assert before == {name: Path("a", name).read_bytes() for name in files("a")}


@pytest.mark.parametrize(
    ("command", "line"),
    [
        (train.command, "dry_run=true hydra.run.dir=a"),
        (train.command, "-m dry_run=true train.seed=1,2"),
        (prepare.command, "run_dir=a"),
        (evaluate.command, "-m run_dir=a,b"),
        (generate.command, "run_dir=a prompt=b"),
    ],
)
def test_a_command_that_does_not_train_leaves_no_files(command, line):
    def work(config):
        logging.getLogger("mine").info("noted")
        assert not list(Path().iterdir())

    assert pretend(line, work, command) and not list(Path().iterdir())


def test_evaluation_keeps_a_record_where_it_is_asked_to():
    (config,) = pretend("run_dir=a hydra.run.dir=b", command=evaluate.command)
    assert config.run_dir == "a" and files("b") == {*RECORD, "evaluate.log"} and not Path("a").exists()


def test_a_job_has_hydras_log_working_folder_and_environment(tmp_path):
    def work(config):
        logging.getLogger("mine").info("noted")
        logging.getLogger("httpx2").info("HTTP Request")
        assert Path.cwd() == Path(config.run_dir) == Path(HydraConfig.get().runtime.output_dir)
        assert (Path.cwd(), os.environ["COLOUR"]) == (tmp_path / "a", "red")
        assert config.data.train == f"{tmp_path}/x"

    keys = "hydra.job.chdir=true +hydra.job.env_set.COLOUR=red hydra.output_subdir=null"
    assert pretend(f"run_dir=a data.train=${{hydra:runtime.cwd}}/x {keys}", work)
    assert files() == {"a/train.log"} and Path("a/train.log").read_text().endswith("[mine][INFO] - noted\n")


def test_callbacks_are_called():
    pretend(NOTING)
    pretend(f"-m {NOTING} train.seed=1,2")
    job = ["on_job_start", "on_job_end:COMPLETED"]
    assert Path("notes").read_text().split() == [
        *("on_run_start", *job, "on_run_end:COMPLETED"),
        *("on_multirun_start", *job, *job, "on_multirun_end"),
    ]


class Surveying(Callback):
    def on_multirun_start(self, config, **others):
        print(Path(config.hydra.sweep.dir).name, sorted(Path(config.hydra.sweep.dir).glob("*/")))

    def on_multirun_end(self, config, **others):
        print(sorted(path.name for path in Path(config.hydra.sweep.dir).iterdir()))


def test_callbacks_see_the_sweeps_folder(capsys):
    pretend(f"-m run_dir=a train.seed=1,2 +hydra.callbacks.mine._target_={__name__}.Surveying")
    first, *_, last = capsys.readouterr().out.splitlines()
    assert (first, last) == ("a []", "['multirun.yaml', 'train.seed=1', 'train.seed=2']")
    record = yaml.safe_load(Path("a/multirun.yaml").read_text())
    assert "train.seed=1,2" in record["hydra"]["overrides"]["task"]


def test_hydras_own_callback_writes_beside_the_record():
    pretend("run_dir=a +hydra.callbacks.mine._target_=hydra.experimental.callbacks.PickleJobInfoCallback")
    assert files("a") >= RECORD | {".hydra/config.pickle", ".hydra/job_return.pickle"}


def test_a_failure_or_a_signal_ends_the_whole_sweep(capsys):
    with pytest.raises(ZeroDivisionError):
        pretend(f"-m {NOTING} train.seed=0,1", lambda config: 1 / config.train.seed)
    assert Path("notes").read_text().split() == ["on_multirun_start", "on_job_start", "on_job_end:FAILED"]
    assert not capsys.readouterr().err
    assert len(pretend("-m train.seed=0,1,2", lambda config: config.train.seed != 1)) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-m optim.lr=0.1,-1", "optim.lr=-1.0 is not valid"),
        ("-m model=tiny,huge", "no model/huge"),
        ("-m train.seed=0,1 hydra.sweep.subdir=same", "train in one folder"),
        ("-m hydra.launcher._target_=hydra_plugins.any.Launcher", "Set hydra/launcher=basic"),
        ("hydra.run.dir=", "hydra.run.dir is empty"),
        ("hydra.run.dri=a", "no key hydra.run.dri"),
        ("+hydra.callbacks.mine._target_=no.such.Callback", "no.such.Callback"),
        ("-cd nowhere", "no folder nowhere"),
        ("--resolve", "Add --cfg job"),
        ("-m --cfg job", "only one of"),
    ],
)
def test_a_mistake_is_found_before_the_first_job(line, message):
    with pytest.raises(StrettoError, match=message):
        pretend(line, pytest.fail)
    assert not list(Path().iterdir())


def test_configs_are_printed_as_hydra_prints_them(capsys):
    def printed(line):
        train.command(shlex.split(line))
        return capsys.readouterr().out

    line = "train.seed=3 log.every=${train.seed} model.pretrained=any hydra.run.dir=${hydra:job.name}"
    job = yaml.safe_load(printed(f"--cfg job {line}"))
    assert (job["log"]["every"], job["run_dir"], job["model"]["layers"]) == ("${train.seed}", "train", None)
    assert "hydra" not in job
    assert "run_dir: s${train.seed}" in printed("--cfg job run_dir=s${train.seed}")
    assert yaml.safe_load(printed(f"--cfg job --resolve --package log {line}"))["every"] == 3
    assert yaml.safe_load(printed("--cfg hydra --resolve run_dir=a"))["hydra"]["run"]["dir"] == "a"
    assert {"hydra", "optim"} <= set(yaml.safe_load(printed("--cfg all")))
    assert "model/gptj-6b" in printed("--info defaults model=gptj-6b")
    assert "pkg://stretto.configs" in printed("--info searchpath")
    assert "--multirun" in printed("--hydra-help")
    assert not list(Path().iterdir())
    write(experiment__e1="{}")
    assert "experiment: e1" in printed("--help -cd conf")


def test_a_config_path_is_searched_with_the_packaged_configs():
    write(mine="defaults: [train, _self_]\ntrain: {seed: 3}")
    assert configs("--config-path conf --config-name mine")[0].train.seed == 3


def test_a_sweep_over_experiments_gives_each_its_own_defaults():
    write(experiment__a=GLOBAL + "model: {pretrained: any}", experiment__b=GLOBAL + "{}")
    tuned, fresh = configs("-m -cd conf +experiment=glob(*)")
    assert (tuned.model.layers, fresh.model.layers) == (None, 2)
    assert tuned.run_dir == "runs/default/+experiment=a"


class Halving(Sweeper):
    """A plugin that tries half the rate for as long as the loss falls."""

    __module__ = "hydra_plugins.halving"

    def __init__(self, **settings):
        pass

    def setup(self, **context):
        self.launcher = Plugins.instance().instantiate_launcher(**context)

    def sweep(self, arguments):
        fixed, losses = [each for each in arguments if not each.startswith("optim.lr")], []
        while len(losses) < 2 or losses[-1] < losses[-2]:
            (result,) = self.launcher.launch([[*fixed, f"optim.lr={0.5 ** len(losses)}"]], len(losses))
            losses.append(result.return_value)


def test_a_sweeper_plugin_chooses_jobs_by_their_results(monkeypatch):
    Plugins.instance().register(Halving)
    monkeypatch.setitem(sys.modules, "hydra_plugins", SimpleNamespace(halving=sys.modules[__name__]))
    line = "-m hydra.sweeper._target_=hydra_plugins.halving.Halving run_dir=a optim.lr=interval(0,1)"
    tried = pretend(line, lambda config: abs(config.optim.lr - 0.5))
    assert [config.run_dir for config in tried] == [f"a/optim.lr={lr}" for lr in (1.0, 0.5, 0.25)]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(StrettoError, match="start a sweeper plugin with python -m"):
        pretend(line)


def test_a_runs_result_is_its_last_validation_loss(finished):
    (config,) = configs(f"run_dir={finished.folder}/run")
    with mock.patch("stretto.training.trainer.train", return_value=True):
        assert train.work(config) == finished.metrics("run")[-1]["valid_loss"]


def sweep_at_own_time(group, folder, *overrides):
    """Each rank's clock shows another year."""
    clock = mock.Mock(now=lambda: datetime(2001 + group.rank(), 1, 1))
    with mock.patch.object(compose, "datetime", clock):
        return run(group, "train", "-m", f"hydra.sweep.dir={folder}/${{now:%Y}}", *overrides)


def test_ranks_agree_on_the_time_and_only_the_first_writes(ranks, small, tmp_path):
    printed = ranks.run(4, sweep_at_own_time, tmp_path, *small, "train.steps=1", "train.seed=0,1")
    assert ["Launching 2 jobs" in text for text in printed] == [True, False, False, False]
    assert [path.name for path in tmp_path.iterdir()] == ["2001"]
    for seed in (0, 1):
        folder = tmp_path / f"2001/train.seed={seed}"
        assert files(folder) >= RECORD and len(metrics(folder)) == 1
