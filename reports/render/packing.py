"""Compress every series into the page, whose script draws the ones that the reader asks for."""

import base64
import gzip
import json
from typing import Any

import numpy as np

from reports.formats.metrics import METRICS
from reports.history.analysis import Analysis
from reports.history.archive import TEST_NAME, ArchivedRun
from reports.history.series import Shift, Trend

MAX_POINTS = 120  # The page has only the latest points of a longer series.
MAX_VALUES = 1_500_000  # in all series together. Each takes about a byte of the page.
RESOLUTION = 500  # A measured value is rounded to one part in this many of its lowest level.


def pack(analysis: Analysis) -> str:
    """Returns JSON, gzipped and in base64. templates/series.js unpacks it."""
    archive, series = analysis.archive, analysis.series
    listed = {change.series: change.shift for change in analysis.changes}
    varied = sum(not one.trend.is_constant for one in series)
    points = max(10, min(MAX_POINTS, MAX_VALUES // max(varied, 1)))
    machine_index = {machine: k for k, machine in enumerate(archive.machines)}
    test_index = archive.tests.groupby("machine").cumcount().to_dict()
    run_index = {run: k for runs in archive.machines.values() for k, run in enumerate(runs)}
    spans: dict[tuple[int, ...], int] = {}  # Most series share one list of runs.
    rows = []
    for one in series:
        span = spans.setdefault(tuple([run_index[run] for run in one.runs[-points:]]), len(spans))
        test = [machine_index[one.machine], test_index[one.test]]
        metric = METRICS.index(one.trend.metric)
        values = _values(one.trend, points, listed.get(one))
        rows.append([*test, metric, int(one.emulated), span, values])
    packed = {
        "metrics": [[m.name, m.label, m.family, m.unit, m.is_exact] for m in METRICS],
        "machines": [
            {
                "name": machine.name,
                "emulation": machine.emulation,
                "tests": archive.tests[archive.tests.machine == machine][TEST_NAME].values.tolist(),
                "runs": [[r.started.timestamp(), r.short_commit, _versions(r)] for r in runs],
            }
            for machine, runs in archive.machines.items()
        ],
        "spans": list(spans),
        "series": rows,
    }
    text = json.dumps(packed, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


def _versions(run: ArchivedRun) -> dict[str, str]:
    return {name: str(version) for name, version in run.header.versions.items()}


def _values(trend: Trend, points: int, listed: Shift | None) -> float | dict[str, Any]:
    """A constant series is just its value. Any other has its values in multiples of `unit`.

    `listed` is the series' shift under "What changed", if it has one.
    """
    if trend.is_constant and trend.errors is None:
        return trend.levels[0]
    cut = max(0, len(trend.values) - points)
    lowest = min(trend.levels) + trend.metric.offset
    unit = 1 if trend.metric.is_exact else float(f"{lowest / RESOLUTION:.1e}") or 1

    def in_units(values: Any) -> list[int]:
        return np.minimum(np.rint(np.divide(values, unit)), 2**53).astype(np.int64).tolist()

    body = {
        "unit": unit,
        "values": in_units(trend.values[cut:]),
        "noise": round(trend.noise, 3),
        "starts": [start - cut for start in trend.starts],
        "levels": in_units(trend.levels),
        "steps": [shift.at - cut for shift in trend.shifts() if shift.at > cut],
    }
    if trend.errors is not None:
        body["errors"] = in_units(trend.errors[cut:])
    if listed:
        body["listed"] = True
    # Lengths whose intervals are apart are drawn as a jump, even if the detector has none.
    if jump := listed if listed and listed.at not in trend.starts else trend.jump:
        body["jump"] = jump.at - cut
    return body
