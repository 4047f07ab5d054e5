"""How close each kernel is to its roofline: in time on a device, and in counts in emulation."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from reports.formats.metrics import number, sector_ratios
from reports.formats.results import Result, Status
from reports.history.archive import TEST_NAME, rows_of
from reports.render.charts import DotChart

_TIMES = ["seconds", "spread", "floor_share"]
_BYTES = ["bytes_loaded", "bytes_stored", "least_bytes", "pool_bytes", "least_pool_bytes"]
_METRICS = [*_TIMES, *_BYTES, "sectors", "instructions", "bank_conflicts"]
_NUMBERS = [*_METRICS, "in_kernels", "in_torch"]  # the last two are `sector_ratios`


def speed_frame(results: Iterable[Result]) -> pd.DataFrame:
    """A row for each test that passed, with NaN for the metrics that it lacks."""
    rows = [
        [r.op, r.check, r.backend, r.case, *_numbers(r.metrics)]
        for r in results
        if r.status is Status.PASS
    ]
    frame = pd.DataFrame(rows, columns=TEST_NAME + _NUMBERS)
    return frame.astype(dict.fromkeys(_NUMBERS, float))


def _numbers(metrics: Mapping[str, Any]) -> list[float]:
    return [*(number(metrics, name) for name in _METRICS), *sector_ratios(metrics)]


def timings(speeds: pd.DataFrame) -> list[Any]:
    """The timed rows, each with `to_fastest`, which is NaN if no other backend was timed."""
    timed = speeds[speeds.seconds > 0].sort_values(["op", "check", "case", "seconds"])
    rivals = timed.groupby(["op", "check", "case"]).seconds
    ratios = (timed.seconds / rivals.transform("min")).where(rivals.transform("size") > 1)
    return list(rows_of(timed.assign(to_fastest=ratios)))


def counts(speeds: pd.DataFrame) -> list[Any]:
    """The rows of compiled code, each with `in_all`. A case's fewest sectors come first."""
    counted = speeds.assign(in_all=speeds.in_kernels + speeds.in_torch)
    counted = counted.dropna(subset=["in_all", "instructions", "bank_conflicts"])
    return list(rows_of(counted.sort_values(["op", "case", "in_all"])))


def roofline_charts(speeds: pd.DataFrame, emulated: bool) -> list[DotChart]:
    s = speeds[speeds.check == "speed"]

    def dots(ratios: "pd.Series[float]") -> dict[Any, dict[Any, list[float]]]:
        by_backend = ratios[ratios.between(0, math.inf, inclusive="neither")].groupby(s.backend)
        found = {backend: own.groupby(s.op).agg(list).to_dict() for backend, own in by_backend}
        return {backend: found.get(backend, {}) for backend in sorted(set(s.backend))}

    moved = dots((s.bytes_loaded + s.bytes_stored) / s.least_bytes)
    pool = dots(s.pool_bytes / s.least_pool_bytes)
    sectors, by_whom = dots(s.in_kernels + s.in_torch), "by kernels and torch ÷ the least needed"
    charts = [
        DotChart("Share of the roofline", "least time ÷ time", dots(s.floor_share), emulated),
        DotChart("Sectors moved", by_whom, sectors, True, log_x=True),
        DotChart("Bytes moved", "loaded and stored ÷ the least needed", moved, True, log_x=True),
        DotChart(
            "Bytes of state and cache moved", "moved ÷ the least needed", pool, True, log_x=True
        ),
    ]
    return [chart for chart in charts if chart.lines]
