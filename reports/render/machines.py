"""What the page shows of each machine: its status, its calendar, and its latest measurements."""

from collections import Counter, defaultdict
from datetime import date, timedelta
from enum import Enum

from reports.formats.acceptance import INGEST, SWEEP
from reports.formats.benchmarks import BENCHMARK
from reports.formats.results import Status, tally
from reports.formats.sweeps import acceptance_of
from reports.history.analysis import Analysis
from reports.history.archive import FAILING, Machine, rows_of
from reports.history.coverage import ONE_NIGHT, MergedRun
from reports.history.schedule import DAY, SLACK, RunSchedule
from reports.render.roofline import counts, roofline_charts, speed_frame, timings
from reports.render.sweeps import rate_charts, sweeps_in

CALENDAR_DAYS = 21
_MEASUREMENTS = {INGEST: "ingested workload", SWEEP: "sweep result", BENCHMARK: "benchmark"}


class Day(Enum):
    """How a day looks in the calendar."""

    FAILED = "fail", "✕", "some tests failed"
    PARTIAL = "inconclusive", "◐", "some regular tests did not run, or none passed"
    PASSED = "pass", "✓", "passed"
    NO_RUN = "none", "·", "no regular run"

    def __init__(self, style: str, sign: str, meaning: str) -> None:
        self.style, self.sign, self.meaning = style, sign, meaning


class MachineView:
    def __init__(self, analysis: Analysis, machine: Machine) -> None:
        tests, emulated = analysis.tests[analysis.tests.machine == machine], machine.emulated
        self.title, self.last_run = machine.title(), analysis.last_runs[machine]
        self.is_tested, self.is_retired = machine in analysis.tested, machine not in analysis.active
        self.is_regular = bool(analysis.schedules[machine])
        self.is_missing = any(absence.where == self.title for absence in analysis.missing)
        self.is_incomplete = any(absence.where == self.title for absence in analysis.incomplete)
        self.counts = tally(tests.result[tests.is_conformance])
        doubts = (x for x in analysis.changes if x.kind.is_doubt and x.after.machine == machine)
        self.doubts = Counter(change.kind for change in doubts)
        self.measurements = Counter(tests.check[~tests.is_conformance].map(_MEASUREMENTS))
        self.calendar = _calendar(analysis, machine)
        speeds = speed_frame(tests.result)
        self.timings, self.rooflines = timings(speeds), roofline_charts(speeds, emulated)
        self.costs = counts(speeds)
        timed = tests.last_run[tests.check.isin(["speed", BENCHMARK])]
        self.oldest_timing = min(
            filter(analysis.is_old, timed), key=lambda r: r.index, default=None
        )
        swept = tests[tests.check == SWEEP]
        self.sweeps = sweeps_in(swept.result, emulated)
        self.last_sweep = max(swept.last_run, key=lambda run: run.index, default=None)
        self.served = [
            (test.result, test.last_run, found, rate_charts({test.backend: found}, emulated))
            for test in rows_of(tests[tests.check == INGEST])
            if (found := acceptance_of(test.result))
        ]

    def urgency(self) -> tuple[bool, bool, bool]:
        """A sort key: failing machines first, then those in doubt, and retired ones last."""
        is_failing = any(status.fails_run for status in self.counts)
        is_in_doubt = self.is_missing or self.is_incomplete or bool(self.doubts)
        return self.is_retired, not is_failing, not is_in_doubt


def _calendar(analysis: Analysis, machine: Machine) -> dict[date, Day]:
    """Only regular runs can make a day green. Any run of that day can make it red."""
    archive, schedules = analysis.archive, analysis.schedules[machine]
    today = max(analysis.archive.machines[m][-1].started for m in [machine, *analysis.tested])
    days = [today.date() - timedelta(k) for k in reversed(range(CALENDAR_DAYS))]
    runs = archive.runs[(archive.runs.machine == machine) & archive.runs.day.isin(days)]
    results = archive.results.loc[archive.results.run.isin(runs.index), ["run", "test", "status"]]
    results = results[results.test.map(archive.tests.is_conformance).astype(bool)]
    failed = set(results.run[results.status.isin(FAILING)].unique())
    passed = set(results.run[results.status == Status.PASS].unique())
    regular = defaultdict(set)
    for run in (run for schedule in schedules for run in schedule.runs):
        regular[run.first.started.date()].add(run)

    def look(day: date) -> Day:
        shards = {shard.index for run in regular[day] for shard in run.shards}
        if not shards:
            return Day.NO_RUN
        if failed & {*shards, *runs.index[runs.day == day]}:
            return Day.FAILED
        is_whole = all(_is_done(schedule, regular[day]) for schedule in schedules)
        return Day.PASSED if is_whole and passed & shards else Day.PARTIAL

    return {day: look(day) for day in days}


def _is_done(schedule: RunSchedule, runs: set[MergedRun]) -> bool:
    """Whether a duty was done in full on the night of these runs, or was not due then."""
    night = max(run.first.started for run in runs)
    if any(abs(run.started - night) < ONE_NIGHT for run in schedule.complete):
        return True
    is_begun = any(run in runs for run in schedule.runs)
    is_nightly = schedule.interval < DAY + SLACK and schedule.runs[0].first.started < night
    return not is_begun and not is_nightly
