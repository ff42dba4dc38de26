from unittest import mock

import pytest

from stretto.ops.cpu import attention
from tests.commands.jobs import COMMANDS


@pytest.mark.parametrize("command", ["train", "evaluate", "generate"])
def test_each_command_obeys_a_kernels_override(finished, small, tmp_path, command):
    run = f"run_dir={finished.folder / 'run'}"

    def uses_flash(fused):
        arguments = {
            "train": [*small, "train.steps=1", f"run_dir={tmp_path / str(fused)}"],
            "evaluate": [run],
            "generate": [run, "prompt=ab", "max_new_tokens=1"],
        }
        with mock.patch.object(attention, "_flash", wraps=attention._flash) as flash:
            COMMANDS[command]([*arguments[command], "device=cpu", f"train.fused_attention={fused}"])
        return flash.called

    assert uses_flash(True) and not uses_flash(False)
