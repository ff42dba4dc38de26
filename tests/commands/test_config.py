import dataclasses
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from stretto import evaluate, export, generate, train
from stretto.cli.compose import Composer
from stretto.cli.help import keys
from stretto.config import EvaluateConfig, GenerateConfig, TrainConfig
from stretto.errors import StrettoError
from stretto.nn import GPTConfig
from tests.commands.manual import COMMANDS, MANUAL, key_lists


def configs(line, command=train.command):
    return command.configs(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train.step=3", r"no key train.step\. Did you mean train.steps"),
        ("+train.step=3", r"no key train.step\."),
        ("+colour=red", "no key colour. --help"),
        ("lr=1", "Did you mean optim.lr"),
        ("train.steps=many", r"'many'.*Integer.*train.steps \(optimizer steps"),
        ("train.steps=0", "train.steps=0 is not valid. Set it to 1 or more"),
        ("train.precision=fp16", "one of auto, fp32, bf16, fp8"),
        ("model=huge", "no model/huge. Choose one of gpt2-124m"),
        ("model.args.width=3", r"\+model.args.width"),
        ("optim.lr=1,2", "optim.lr=1,2 cannot be read.*--multirun"),
        ("data.train=[(]", r"data.train=\[\(\] cannot be read"),
        ("data.train=a,b", "data.train=a,b cannot be read"),
        ("model.pretrained=", "model.pretrained is empty"),
        ("run_dir=", "run_dir is empty"),
        ("parallel.slices=few", "auto, or 1 or more"),
        ("parallel.zero=4", "one of auto, 0, 1, 2, 3"),
        ("lora.alpha=8", "needs lora.rank"),
        ("cluster.ranks=8", "dry_run=true"),
        ("--config-name nothing", "'nothing'. Check --config-dir"),
    ],
)
def test_a_mistake_is_named_with_its_fix(line, message):
    with pytest.raises(StrettoError, match=message):
        configs(line)


@pytest.mark.parametrize(
    ("command", "line", "message"),
    [
        (export.command, "run_dir=a", "Give a value for out"),
        (generate.command, "run_dir=a", "Give a value for prompt"),
        (generate.command, "prompt=[12]", "Quote it twice"),
        (generate.command, "prompt=a top_p=0", "top_p=0.0 is not valid"),
    ],
)
def test_mistakes_in_the_other_commands(command, line, message):
    with pytest.raises(StrettoError, match=message):
        configs(line, command)


TEXTS = [
    "echo ${seed}",
    "${HOME}",
    "f(${",
    r"a\${b}\\",
    "{a: 1}",
    "What's up?",
    "2024_01",
    "1.10",
    "é=x",
    "a\nb ",
]


@pytest.mark.parametrize("text", TEXTS)
def test_prompts_and_paths_stay_as_typed(text, tmp_path, capsys):
    quoted = "'" + re.sub(r"(\\+)$", r"\1\1", text) + "'"
    for typed in (text, quoted):
        assert Composer(GenerateConfig).load([f"prompt={typed}"]).prompts == [text]
    overrides = [f"run_dir={quoted}", f'data.valid=["{quoted[1:-1]}",b]']
    config = Composer(TrainConfig).load(overrides)
    assert (config.run_dir, config.data.valid) == (text, [text, "b"])
    (swept, _) = train.command.configs(["-m", *overrides, "train.seed=0,1"])
    assert (swept.run_dir, swept.data.valid) == (f"{text}/train.seed=0", [text, "b"])
    train.command(["--cfg", "job", *overrides])
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert Composer(TrainConfig, "printed", str(tmp_path)).load([]) == config
    (tmp_path / "run.json").write_text(json.dumps(dataclasses.asdict(config)))
    assert Composer(EvaluateConfig).load([f"run_dir={tmp_path}"]).data == config.data


def test_a_tilde_is_the_home_folder():
    (config,) = configs("run_dir=~/a model.pretrained=~/b")
    assert (config.run_dir, config.tokenizer) == (f"{Path.home()}/a", f"{Path.home()}/b")


def test_a_launchers_local_rank_leaves_the_overrides_alone():
    (config,) = configs("--local_rank=0 train.steps=7 --local-rank 0 data.train=[a,b]")
    assert (type(config), config.train.steps, config.data.train) == (TrainConfig, 7, ["a", "b"])


def test_a_pretrained_model_sheds_the_default_preset_only():
    (config,) = configs("model.pretrained=any model.dropout=0.1")
    assert config.model.given() == {"dropout": 0.1}
    assert config.optim.lr is None  # the run chooses it
    assert configs("model=tiny model.pretrained=any")[0].model.layers


def test_a_users_folder_adds_configs_and_presets(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/wide.yaml").write_text("hidden_size: 512\nlayers: 1\nheads: 4\n")
    (tmp_path / "mine.yaml").write_text("defaults: [train, override model: wide, _self_]\ntrain: {steps: 3}")
    (config,) = configs(f"--config-dir {tmp_path} --config-name mine model.layers=5")
    assert (config.model.hidden_size, config.model.layers, config.train.steps) == (512, 5, 3)
    for text, message in [("trian: {steps: 3}", "no key trian"), ("train: [", "bad.yaml")]:
        (tmp_path / "bad.yaml").write_text(f"defaults: [train, _self_]\n{text}")
        with pytest.raises(StrettoError, match=message):
            configs(f"-cd {tmp_path} -cn bad")


def test_each_run_of_a_sweep_has_its_own_folder():
    swept = configs("--multirun run_dir=runs optim.lr=0.1,0.2 'train.seed=range(2)' optim.betas=[0.5,0.6]")
    assert [(c.optim.lr, c.train.seed) for c in swept] == [(0.1, 0), (0.1, 1), (0.2, 0), (0.2, 1)]
    assert swept[1].run_dir == "runs/optim.lr=0.1_train.seed=1"
    assert [c.run_dir for c in configs("-m train.seed=1,2 'run_dir=s${train.seed}'")] == ["s1", "s2"]


@pytest.mark.parametrize(
    ("section", "one", "other"),
    [("train", ("steps", 7), ("epochs", 2)), ("data", ("valid", "a.txt"), ("valid_fraction", 0.1))],
)
def test_of_two_ways_to_say_one_thing_the_command_line_counts(tmp_path, section, one, other):
    for (early, before), (late, after) in [(one, other), (other, one)]:
        (tmp_path / "base.yaml").write_text(f"defaults: [train, _self_]\n{section}: {{{early}: {before}}}")
        values = getattr(configs(f"-cd {tmp_path} -cn base {section}.{late}={after}")[0], section)
        assert (getattr(values, early), getattr(values, late)) == (None, after)
    with pytest.raises(StrettoError, match=f"{section}.{other[0]}"):
        configs(f"{section}.{early}={before} {section}.{late}={after}")


def test_evaluation_on_a_file_sets_aside_the_runs_held_out_share(tmp_path):
    (run,) = configs("data.train=a.txt data.valid_fraction=0.1")
    (tmp_path / "run.json").write_text(json.dumps(dataclasses.asdict(run)))
    assert configs(f"run_dir={tmp_path}", evaluate.command)[0].data == run.data
    assert configs(f"run_dir={tmp_path} data.valid=b.txt", evaluate.command)[0].data.valid_fraction is None


def test_a_printed_config_loads_again(tmp_path, capsys):
    train.command(["--cfg", "job", "model=gptj-6b"])
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert Composer(TrainConfig, "printed", str(tmp_path)).load([]) == configs("model=gptj-6b")[0]


def test_every_argument_of_the_model_is_a_nullable_typed_key():
    stored = dataclasses.asdict(TrainConfig())["model"]
    arguments = [field.name for field in dataclasses.fields(GPTConfig)]
    assert list(stored) == ["pretrained", *arguments, "_target_", "args"]
    assert TrainConfig().model.given() == {}
    (config,) = configs("model=tiny model.layers=null model.rope_base=5 '+model.rope_scaling={factor:8}'")
    given = config.model.given()
    assert "layers" not in given and repr(given["rope_base"]) == "5.0"
    assert given["rope_scaling"] == {"factor": 8}
    with pytest.raises(StrettoError, match=r"model.tied \(the head shares.*null is true"):
        configs("model.tied=perhaps")


def test_help_comes_without_torch():
    code = "import sys; from stretto import train; train.command(['-h']); assert 'torch' not in sys.modules"
    assert "parallel.zero=auto" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_help_lists_every_key(command, capsys):
    command(["--help"])
    page = capsys.readouterr().out
    for key in keys(command.schema):
        assert key.explanation, f"{key.name} has no explanation"
        assert (f"\n  {key.name}=" in page) == key.name.startswith(command.shown)
    assert re.search(r"model.pretrained=null +hub id or folder", page)


def test_the_manual_lists_every_key():
    assert MANUAL.read_text().endswith(key_lists()), "Run python -m tests.commands.manual"
