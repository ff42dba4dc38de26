import contextlib
import io
import re

import pytest

from stretto.runtime.progress import Progress


@pytest.mark.parametrize("terminal", [True, False])
def test_a_bar_on_a_terminal_and_lines_elsewhere(terminal):
    output = io.StringIO()
    output.isatty = lambda: terminal
    with contextlib.redirect_stdout(output), contextlib.closing(Progress(2, 9, 4)) as progress:
        for step in range(3, 10):
            progress.write({"step": step, "loss": 1 / step, "tokens_per_s": 12345.6, "utilisation": 0.5})
    text = output.getvalue()
    assert "loss 0.1111, 12,346 tokens/s, utilisation 50%" in text and "left" in text
    assert ("\r" in text) == terminal
    assert re.findall(r"^step (\d)/9", text, re.MULTILINE) == ([] if terminal else ["3", "4", "8", "9"])
