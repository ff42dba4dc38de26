"""`stretto.check` and the proof before step 1, as a user meets them."""

import getpass
import re
from unittest import mock

import pytest

from stretto import check
from stretto.checking import proof, survey
from stretto.errors import StrettoError
from tests.checking.tools import SMALL, InProcess, attention_gradient_off


@pytest.fixture
def in_process():
    with mock.patch.object(proof, "Workers", InProcess), mock.patch.object(survey, "Workers", InProcess):
        yield


def test_the_report_names_a_fault_and_its_override(in_process, capsys, tmp_path):
    with attention_gradient_off(), pytest.raises(StrettoError, match="attention: whole rows"):
        check.command([*SMALL, f"run_dir={tmp_path / 'run'}", "data.train=/no/such/data"])
    report = capsys.readouterr().out
    assert re.search(
        r"attention: packed +FAILED +\S+ +\S+ +differs: gradient of k; off with train.fused", report
    )
    assert re.search(r"fused head +ok +\d.\de-\d\d +\d.\de-\d\d", report)
    assert re.search(r"CUDA graphs +off +no GPU", report)
    assert all(
        re.search(f"^{heading} ", report, re.M) for heading in ("versions", "driver", "compiler", "measured")
    )
    assert not re.search(rf"\s/\w|\b{getpass.getuser()}\b", report)
    assert not list(tmp_path.iterdir())
    with attention_gradient_off():
        check.command([*SMALL, *report.partition("add: ")[2].split()])
    assert "checks passed" in capsys.readouterr().out
