"""Runs with `--compiled` have their own history, and their counts are held to."""

import pytest

from reports.formats.results import Result, Status
from reports.render.roofline import roofline_charts, speed_frame
from tests.reports.histories import changes, harness, measured, write

SOURCE = {"platform": "cuda", "arch": "sm_90", "device": "CPU", "emulated": True}
COMPILED = SOURCE | {"compiled": True}
COUNTS = {"sectors": 150, "instructions": 7000, "bank_conflicts": 0, "torch_bytes": 3200}


def counted(**changed):
    return measured(**{"least_sectors": 100, "launches": 1, **COUNTS, **changed})


@pytest.mark.parametrize("name", COUNTS)
def test_a_count_that_rises_by_one_is_a_regression(tmp_path, name):
    write(tmp_path, 0, counted(), **COMPILED)
    write(tmp_path, 1, counted(**{name: COUNTS[name] + 1}), **COMPILED)
    (entry,) = changes(tmp_path)["regressions"]
    assert entry["series"] == f"cuda/sm_90/CPU/emulated-ptx/gated_norm/speed/mine/a/{name}"


def test_compiled_and_source_runs_are_kept_apart_and_labelled(tmp_path):
    for night in range(2):
        source = write(tmp_path, night, measured(launches=1), **SOURCE)
        compiled = write(tmp_path, night + 0.1, counted(launches=2), **COMPILED)
    assert changes(tmp_path) == {}
    page = (tmp_path / "report.html").read_text()
    assert "<b>cuda sm_90, emulated</b>" in page
    assert "<b>cuda sm_90, emulated from PTX</b>" in page
    assert "<td>1.50×</td><td>2.50×</td>" in page  # without torch's bytes, and with them
    assert harness("compare", source, compiled, "--fail-on-regression").exit_code == 0


def test_each_of_many_backends_has_one_mark_in_every_chart():
    counts = {"bytes_loaded": 2, "bytes_stored": 0, "least_bytes": 1}
    pools = {"pool_bytes": 1, "least_pool_bytes": 1}
    results = [
        Result("op", "speed", f"b{n}", "", Status.PASS, metrics=counts | (pools if n % 2 else {}))
        for n in range(10)
    ]
    moved, pool = (
        {line.label: line.look for line in chart.lines}
        for chart in roofline_charts(speed_frame(results), emulated=True)
    )
    assert len({sign for _, sign, _ in moved.values()}) == 10
    assert pool == {name: moved[name] for name in ("b1", "b3", "b5", "b7", "b9")}
