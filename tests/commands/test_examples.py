"""The examples in the README and the manual, run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.runs import ENVIRONMENT


def examples(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", Path(page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


@pytest.mark.hub
def test_the_readme(tmp_path, monkeypatch):
    script = "".join(block for block in examples("README.md", "bash") if not block.startswith("make"))
    programs = examples("README.md", "python")
    (tmp_path / "recipes").symlink_to(Path("recipes").resolve())
    monkeypatch.chdir(tmp_path)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | ENVIRONMENT | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        ["bash", "-ec", script], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "perplexity" in done.stdout and re.search(r"> How many days.*\n\w", done.stdout)
    for program in programs:
        exec(program, {})
    assert Path("runs/second-model/model.safetensors").exists()


def test_your_own_sublayer():
    names = {}
    for program in examples("docs/own-model.md", "python"):
        exec(program, names)
    assert all(p.grad.any() for name in ("decoder", "recurrent") for p in names[name].parameters())


def test_data_from_python(capsys):
    for program in examples("docs/data.md", "python"):
        exec(program, {})
    assert capsys.readouterr().out.count("torch.Size([4, 64]) torch.Size([4, 64])") == 2
