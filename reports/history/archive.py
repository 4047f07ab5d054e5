"""Any number of run files, as three data frames: the runs, the tests and their results."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from datetime import datetime, timedelta
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from reports.formats.acceptance import INGEST, SWEEP
from reports.formats.benchmarks import BENCHMARK
from reports.formats.discovery import read_runs
from reports.formats.faults import is_planted
from reports.formats.metrics import HIGH, LOW, METRICS, number
from reports.formats.results import Result, Run, Status
from reports.formats.runfile import RunFile

# Arrow's strings can't hold a lone surrogate, which a name that comes from a path may have.
pd.set_option("mode.string_storage", "python")

TEST_NAME = ["op", "check", "backend", "case"]
NOT_CONFORMANCE = (SWEEP, INGEST, BENCHMARK)  # checks that only measure
FAILING = [status for status in Status if status.fails_run]
# How far ahead a run may be dated. A server's log may state a local time with no zone.
CLOCK_SLACK, ZONE_SLACK = timedelta(hours=1), timedelta(hours=15)
_STATUS = pd.CategoricalDtype(list(Status))
_METRIC_COLUMNS = {LOW, HIGH, *(metric.name for metric in METRICS)}


@dataclass(frozen=True, order=True)
class Machine:
    platform: str
    arch: str
    device: str
    emulated: bool
    compiled: bool = False  # Compiled and source runs differ in their tiles, cases and counts.

    @property
    def emulation(self) -> str:
        """What its emulated results are labelled."""
        return "emulated from PTX" if self.compiled else "emulated"

    @property
    def name(self) -> str:
        words = [self.platform, self.arch] + [self.device] * (not self.emulated)
        known = (word for word in dict.fromkeys(words) if word not in ("", "unknown", "CPU"))
        return " ".join(known) or "unknown platform"

    def title(self, emulated: bool = False) -> str:
        """Pass `emulated` for results that were emulated in a native run, as on `cpu`."""
        return f"{self.name}, {self.emulation}" if emulated or self.emulated else self.name


@dataclass(eq=False)
class ArchivedRun:
    header: Run
    machine: Machine
    started: datetime
    intact: bool  # whether the run finished and its file is undamaged
    index: int = -1  # in `Archive.runs`
    age: timedelta = timedelta()  # how long before its machine's latest regular run it started
    goes_back: bool = False  # whether it is a repro at an earlier commit, as in a bisection

    @property
    def short_commit(self) -> str:
        return (self.header.commit or "unknown")[:10]

    @property
    def label(self) -> str:
        if not self.header.commit:
            return f"{self.started:%Y-%m-%d %H:%M} UTC"
        return f"{self.short_commit} on {self.started:%Y-%m-%d}"

    def is_at(self, commits: Sequence[str]) -> bool:
        return (self.header.commit or "").startswith(tuple(commits))

    def versions_since(self, earlier: "ArchivedRun") -> list[str]:
        """The seed is among them, since it can explain a change as a new version can."""
        old, new = (run.header.versions | {"seed": run.header.seed} for run in (earlier, self))
        return [f"{name} {old[name]} → {v}" for name, v in new.items() if old.get(name, v) != v]


class Archive:
    """To bound memory, a test's message and repro are kept only for its latest result, and for
    its latest failure at each seed and level.

    runs     A row for each run, oldest first: its header's fields, `machine`, `day`, and
             `record`, the ArchivedRun.
    tests    A row for each test on each machine, sorted by machine: `machine`, TEST_NAME,
             `is_conformance`, the latest Result as `result`, and its ArchivedRun as `last_run`.
    results  A row for each result, in the order of the runs: `run` and `test`, which index the
             frames above, `status`, `emulated`, and a column for each metric that occurs.
    """

    def __init__(self, files: Iterable[Path], now: datetime | None = None) -> None:
        """A run that is dated after `now` is left out, or it would hide every run until then."""
        self.files: list[Path] = []  # the files that could be read
        self.notices: list[str] = []
        self.left_out: dict[Path, str] = {}  # each with its notice
        self._failures: dict[tuple[int, int, str], tuple[Result, ArchivedRun]] = {}
        self._test_numbers: dict[Machine, dict[tuple[str, ...], int]] = {}
        self._latest: list[tuple[Result, ArchivedRun]] = []  # by test
        self._planted: list[tuple[Result, ArchivedRun]] = []
        runs: dict[str, ArchivedRun] = {}
        frames: dict[ArchivedRun, pd.DataFrame] = {}
        for stored in self._read(files, now):
            self.files.append(stored.path)
            header, intact = stored.run, stored.finished and not stored.damage
            machine = Machine(
                header.platform, header.arch, header.device, header.emulated, header.compiled
            )
            run = ArchivedRun(header, machine, stored.started, intact)
            planted = list(filter(is_planted, stored.results))
            self._planted += [(result, run) for result in planted]
            results = list(filterfalse(is_planted, stored.results)) if planted else stored.results
            if planted and not results:
                continue
            # A copy has the same first two lines, even if it was made while the run went on.
            run = runs.setdefault(repr((header, results[:1])), run)
            by_test = self._register(run, results)
            if run not in frames or (len(by_test), intact) > (len(frames[run]), run.intact):
                frames[run], run.intact = _results_frame(by_test, header.emulated), intact

        self.runs = _runs_frame(sorted(frames, key=lambda run: run.started))
        self.tests = _tests_frame(self._latest)
        numbered = [frames[run].assign(run=run.index) for run in self.runs.record]
        self.results = pd.concat(numbered or [_results_frame({}).assign(run=0)], ignore_index=True)
        self.machines: dict[Machine, list[ArchivedRun]] = {
            runs.iloc[0].machine: list(runs) for _, runs in self.runs.groupby("machine").record
        }

    def tests_in(self, runs: Iterable[ArchivedRun]) -> pd.DataFrame:
        """The rows of `tests` that have a result in any of these runs."""
        spans = (self.results.run.searchsorted([run.index, run.index + 1]) for run in runs)
        return self.tests.loc[pd.concat(self.results.test.iloc[a:b] for a, b in spans).unique()]

    def failure(self, test: int, run: ArchivedRun) -> Result:
        """The test's latest failure at the seed and level of this run."""
        return self._failures[test, run.header.seed, run.header.level][0]

    def planted_faults(self) -> list[Result]:
        """The results of the latest run of each planted fault."""
        by_time = sorted(self._planted, key=lambda pair: pair[1].started)
        latest = {result.backend: run for result, run in by_time}
        return [
            replace(result, emulated=result.emulated or run.machine.emulated)
            for result, run in self._planted
            if latest[result.backend] is run
        ]

    def _read(self, files: Iterable[Path], now: datetime | None) -> Iterator[RunFile]:
        for file in files:
            notices: list[str] = []
            found = list(read_runs([file], notices))
            if now and any(_is_in_future(stored, now) for stored in found):
                date = f"{found[0].started:%Y-%m-%d %H:%M} UTC"
                found, notices = [], [f"Skipped {file}: it is dated {date}, in the future"]
            if notices and not found:
                self.left_out[file] = notices[0]
            self.notices += notices
            yield from found

    def _register(self, run: ArchivedRun, results: list[Result]) -> dict[int, Result]:
        """Number the results by test, and remember those that are their test's latest so far."""
        numbers = self._test_numbers.setdefault(run.machine, {})
        by_test: dict[int, Result] = {}
        for result in results:
            name = result.op, result.check, result.backend, result.case
            test = numbers.setdefault(name, len(self._latest))
            if result.status.fails_run:
                key = test, run.header.seed, run.header.level
                if key not in self._failures or self._failures[key][1].started <= run.started:
                    self._failures[key] = result, run
            elif test in by_test and by_test[test].status.fails_run:
                continue  # A case may run twice, once as a fallback. Its failure must stand.
            if test == len(self._latest):
                self._latest.append((result, run))
            elif self._latest[test][1].started <= run.started:
                self._latest[test] = result, run
            by_test[test] = result
        return by_test


def rows_of(frame: pd.DataFrame) -> Iterable[Any]:
    """`itertuples`, typed for columns that hold objects. A row's label is its `Index`."""
    return frame.itertuples()


def _is_in_future(stored: RunFile, now: datetime) -> bool:
    is_ingested = any(result.check == INGEST for result in stored.results[:1])
    return stored.started - now > (ZONE_SLACK if is_ingested else CLOCK_SLACK)


def _is_earlier_commit(run: Run, whole: list[Run]) -> bool:
    """Whether the run's commit came before that of the last whole run."""
    if not whole or run.commit == whole[-1].commit:
        return False
    ours, theirs = run.commit_time, whole[-1].commit_time
    is_older = ours is not None and theirs is not None and ours < theirs
    return is_older or any(run.commit == other.commit for other in whole)


def _runs_frame(runs: list[ArchivedRun]) -> pd.DataFrame:
    whole: dict[Machine, list[Run]] = defaultdict(list)  # the runs so far that had every case
    for index, run in enumerate(runs):
        run.index, header = index, run.header
        if header.commit and header.partial and header.backends:
            run.goes_back = _is_earlier_commit(header, whole[run.machine])
        if header.commit and not header.partial:
            whole[run.machine].append(header)
    rows = [
        asdict(run.header) | {"machine": run.machine, "day": run.started.date(), "record": run}
        for run in runs
    ]
    return pd.DataFrame(rows, columns=[*(f.name for f in fields(Run)), "machine", "day", "record"])


def _tests_frame(latest: list[tuple[Result, ArchivedRun]]) -> pd.DataFrame:
    rows = [(run.machine, r.op, r.check, r.backend, r.case, r, run) for r, run in latest]
    tests = pd.DataFrame(rows, columns=["machine", *TEST_NAME, "result", "last_run"])
    tests["is_conformance"] = ~tests.check.isin(NOT_CONFORMANCE)
    return tests.sort_values("machine", kind="stable")


def _results_frame(by_test: dict[int, Result], emulated: bool = False) -> pd.DataFrame:
    results = by_test.values()
    metrics = [result.metrics for result in results]
    names = _METRIC_COLUMNS & set().union(*metrics)
    columns = {
        "test": np.array(list(by_test), np.int32),
        "status": pd.Categorical([result.status for result in results], dtype=_STATUS),
        "emulated": np.array([result.emulated for result in results], bool) | emulated,
        **{name: np.array([number(m, name) for m in metrics], float) for name in names},
    }
    return pd.DataFrame(columns)
