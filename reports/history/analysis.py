"""Everything that the report says, computed from the archive and not yet formatted."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from reports.formats.results import Result
from reports.history.absences import Absence, find_incomplete, find_missing, latest_run
from reports.history.archive import Archive, ArchivedRun, Machine
from reports.history.changes import Change, ChangeKind, shift_changes, status_changes
from reports.history.coverage import ONE_NIGHT, gone_tests, merge_shards
from reports.history.groups import group_changes
from reports.history.schedule import RETIRED_AFTER, find_schedules
from reports.history.series import find_series


class Analysis:
    def __init__(
        self, archive: Archive, expected: Sequence[str] = (), accepted: Sequence[str] = ()
    ) -> None:
        """`expected` has the platforms of `--expect`, and `accepted` the commits of `--accept`."""
        self.archive = archive
        self.merged_runs = {machine: merge_shards(archive, machine) for machine in archive.machines}
        self.schedules = {m: find_schedules(runs) for m, runs in self.merged_runs.items()}
        # The machines that have run the suites. The others have only measurements.
        self.tested = list(archive.tests.machine[archive.tests.is_conformance].unique())
        self.last_runs = {machine: self._last_run(machine) for machine in archive.machines}
        for run in archive.runs.record:
            run.age = max(self.last_runs[run.machine].started - run.started, timedelta())
        self.newest = self._newest()
        self.active = [machine for machine in archive.machines if not self._is_retired(machine)]

        gone = gone_tests(archive, self.merged_runs)
        self.tests = archive.tests.drop(index=list(gone))  # the tests that still exist
        self.series = find_series(archive, self.tests)
        changes = list(status_changes(archive, gone, accepted))
        changes += [change for series in self.series for change in shift_changes(series, accepted)]
        self.changes = [change for change in changes if change.after.machine in self.active]
        self.groups = group_changes(self.changes)
        kept_up = {m: self.schedules[m] if m in self.active else [] for m in self.tested}
        self.missing = find_missing(kept_up, expected, accepted, datetime.now(UTC))
        self.incomplete = [x for m in self.active for x in find_incomplete(self.merged_runs[m])]

    @property
    def has_regressed(self) -> bool:
        return any(kind.gates for kind in self.groups)

    @property
    def objections(self) -> list[str]:
        """Why `--strict` fails, if it does."""
        kinds = (change.kind for change in self.changes if change.gates_strictly)
        return count_kinds(kinds) + self.gaps

    @property
    def gaps(self) -> list[str]:
        """The results that should be there and are not."""
        counts = {
            "missing runs": sum(not absence.is_accepted for absence in self.missing),
            "incomplete runs": len(self.incomplete),
            "files left out": len(self.archive.left_out),
        }
        found = [f"{what}: {count}" for what, count in counts.items() if count]
        return found + ["no results"] * self.archive.tests.empty

    @property
    def verdict(self) -> str:
        kinds = {change.kind for change in self.changes if change.gates_strictly}
        if self.has_regressed:
            return "Something got worse"
        if ChangeKind.NEVER_PASSED in kinds:
            return "Some tests fail"
        if ChangeKind.UNCONFIRMED in kinds:
            return "An accepted length has moved"
        if ChangeKind.FLAKY in kinds:
            return "Some tests are flaky"
        if ChangeKind.UNCONFIRMED_FIXES in kinds:
            return "Some fixes are unconfirmed"
        if self.archive.left_out:
            return "Some runs could not be used"
        if self.objections:
            return "No regressions, but some results are missing"
        return "No regressions" if self.tested else "No regressions, but no test was run"

    def latest_results(self, machine: Machine) -> list[Result]:
        return self.tests.result[self.tests.machine == machine].tolist()

    def is_old(self, run: ArchivedRun) -> bool:
        """Whether a run is from an earlier night than the one that the report is of."""
        return self.newest is not None and self.newest.started - run.started > ONE_NIGHT

    def _last_run(self, machine: Machine) -> ArchivedRun:
        """The machine's latest regular run, or else its latest with a test, or else its latest."""
        tests = self.archive.tests
        with_tests = tests.last_run[(tests.machine == machine) & tests.is_conformance]
        runs = list(with_tests) or self.archive.machines[machine]
        return latest_run(self.schedules[machine]) or max(runs, key=lambda run: run.index)

    def _newest(self) -> ArchivedRun | None:
        """The run that the report is of. The order of preference is that of `_last_run`."""

        def preference(run: ArchivedRun) -> tuple[bool, bool, datetime]:
            return bool(self.schedules[run.machine]), run.machine in self.tested, run.started

        return max(self.last_runs.values(), key=preference, default=None)

    def _is_retired(self, machine: Machine) -> bool:
        """The last failures of a machine that was taken away must not be listed for ever."""
        last = self.archive.machines[machine][-1]
        return self.newest is not None and self.newest.started - last.started > RETIRED_AFTER

    def as_json(self) -> dict[str, list[dict[str, Any]]]:
        found: dict[str, list[dict[str, Any]]] = {kind.name.lower(): [] for kind in ChangeKind}
        for change in self.changes:
            flags = {"accepted": change.is_accepted, "intervals_apart": change.is_apart}
            entry = _json_entry(change) | {name: True for name in flags if flags[name]}
            found[change.kind.name.lower()].append(entry)
        found["missing"] = list(map(_json_absence, self.missing))
        found["incomplete"] = list(map(_json_absence, self.incomplete))
        left_out = self.archive.left_out.items()
        found["left_out"] = [{"file": str(file), "what": notice} for file, notice in left_out]
        return {"regressions": found.pop("regressions")} | found


def count_kinds(kinds: Iterable[ChangeKind]) -> list[str]:
    """For the changes that fail `--strict`."""
    counts = Counter(kinds)
    names = {kind: kind.title.lower() for kind in ChangeKind}
    names[ChangeKind.UNCONFIRMED] = "accepted lengths whose intervals are apart"
    return [f"{name}: {counts[kind]}" for kind, name in names.items() if counts[kind]]


def _json_absence(absence: Absence) -> dict[str, Any]:
    commit = absence.last and absence.last.header.commit
    entry = {"machine": absence.where, "what": absence.what, "last_commit": commit}
    return entry | ({"accepted": True} if absence.is_accepted else {})


def _json_entry(change: Change) -> dict[str, Any]:
    commits = (change.before and change.before.header.commit, change.after.header.commit)
    sides = dict(zip((side.replace(" ", "_") for side in change.kind.sides), commits, strict=True))
    machine, test = change.after.machine, change.result
    mode = "emulated" + "-ptx" * machine.compiled if change.emulated else "native"
    where = f"{machine.platform}/{machine.arch}/{machine.device}/{mode}"
    name = f"{where}/{test.op}/{test.check}/{test.backend}/{test.case}"
    if change.series and change.shift:
        values = {"change": change.ratio, "from": change.shift.before, "to": change.shift.after}
        return {"series": f"{name}/{change.series.trend.metric.name}", **sides, **values}
    return {"test": name, **sides, "status": change.what, "repro": test.repro}
