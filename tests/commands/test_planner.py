import json

import pytest
from stretto.planning.probe import Timings

from tests.commands.jobs import assert_same_curves


@pytest.mark.parametrize(
    ("seconds", "slices"),
    [({1: 2.0, 2: 1.2, 4: 1.1}, 4), ({1: 2.0, 2: 1.12, 4: 1.1}, 2), ({1: 1.0, 2: 1.3}, 1)],
)
def test_more_slices_must_win_clearly(seconds, slices):
    assert Timings(seconds, compute=1.0, int8=None, tp=2).slices == slices


def test_the_report():
    assert Timings({1: 4.0, 2: 3.2}, compute=1.0, int8=0.5, tp=4).describe().splitlines() == [
        "communication takes 3.00x the compute, 27% of it hidden",
        "parallel.wire=int8 at up to 2.13x this speed",
        "parallel.tp=2 at up to 3.20x, before its replicas' traffic",
    ]


def test_auto_measures_reports_and_changes_no_result(job, finished, tmp_path):
    printed = job("run", "parallel.tp=2", "parallel.zero=0", "parallel.slices=auto", world=4)
    assert "of it hidden" in printed and "parallel.wire=int8" in printed
    assert f"slices {json.loads((tmp_path / 'run/plan.json').read_text())['slices']}," in printed
    assert_same_curves(job.metrics("run"), finished.metrics("run"))


def test_a_link_too_fast_to_measure():
    report = Timings({1: 1.0, 2: 1.1}, compute=1.02, int8=None, tp=2).describe()
    assert "0.00x the compute, 100% of it hidden" in report and "up to 1.00x" in report
