"""The difference between two runs, test by test."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from reports.formats.metrics import (
    HIGH,
    LENGTH,
    LOW,
    METRICS,
    Metric,
    are_apart,
    describe_change,
    interval_of,
    number,
)
from reports.formats.results import Result, Status
from reports.history import doubts
from reports.history.analysis import Analysis, count_kinds
from reports.history.archive import TEST_NAME, ArchivedRun, rows_of
from reports.history.changes import ChangeKind, kind_of
from reports.history.expectation import find_expectations


@dataclass(frozen=True)
class Difference:
    kind: ChangeKind
    what: str
    where: str
    result: Result  # from the later side, unless the test is gone or the doubt is about its failure
    is_apart: bool = False  # for accepted lengths: whether the two intervals have no overlap


class RunComparison:
    def __init__(self, before: Analysis, after: Analysis, point: Mapping[str, str]) -> None:
        """`point` chooses among a sweep's points, and raises `NoSuchPoint` if it fits none."""
        self.before, self.after = before, after
        self.expectations = list(find_expectations(before, after, point))
        old, machines = before.tests, before.last_runs.keys() & after.last_runs
        if len(before.last_runs) == len(after.last_runs) == 1:
            # Two single machines are compared with each other, even if they differ.
            (only,) = machines = set(after.last_runs)
            old = old.assign(machine=old.machine.map(lambda _: only))
        key = ["machine", *TEST_NAME]
        tests = old.merge(after.tests, how="outer", on=key, suffixes=("_a", "_b"))
        tests = tests.assign(in_a=tests.result_a.notna(), in_b=tests.result_b.notna())
        self.shared = (tests.in_a & tests.in_b).sum()
        self.only_before, self.only_after = (~tests.in_b).sum(), (~tests.in_a).sum()
        self.differences: list[Difference] = []  # worst first
        for test in rows_of(tests[tests.machine.isin(machines)]):
            self.differences += _compare(test, after)
        # What the later side's own runs have shown is a doubt too, unless the row already says so.
        listed = {(x.kind, x.where, *_name(x.result)) for x in self.differences}
        self.differences += [
            Difference(x.kind, x.what, x.where, x.result)
            for x in after.changes
            if x.kind.is_doubt and (x.kind, x.where, *_name(x.result)) not in listed
        ]
        self.differences.sort(key=lambda difference: list(ChangeKind).index(difference.kind))
        self._not_repeated = sum(
            test.is_conformance_a and test.result_a.status is not Status.UNSUPPORTED
            for test in rows_of(tests[~tests.in_b])
        )

    @property
    def objections(self) -> list[str]:
        """Why `--strict` fails, if it does."""
        kinds = [x.kind for x in self.differences if x.kind.gates_strictly or x.is_apart]
        comparable = [found for found in self.expectations if found.is_comparable]
        kinds += [ChangeKind.UNCONFIRMED for found in comparable if found.length.is_apart]
        failing = sum(result.status.fails_run for result in self.after.tests.result)
        counts = {
            "tests that fail in B": failing,
            "tests of A that B lacks": self._not_repeated if self.shared else 0,
            "workloads with no point to compare with": len(self.expectations) - len(comparable),
        }
        found = count_kinds(kinds) + [f"{what}: {count}" for what, count in counts.items() if count]
        sides = {"A": self.before, "B": self.after}
        return found + [f"in {name}, {gap}" for name, side in sides.items() for gap in side.gaps]


def _name(result: Result) -> tuple[str, ...]:
    return tuple(getattr(result, part) for part in TEST_NAME)


def _compare(test: Any, after: Analysis) -> Iterator[Difference]:
    """The differences in one row of the joined tests."""
    old, new = test.result_a, test.result_b
    where = test.machine.title((new if test.in_b else old).emulated)
    if test.in_a and test.in_b:
        if doubt := _doubt(old, test.last_run_a, new, test.last_run_b):
            yield Difference(*doubt, where, old)
        elif kind := kind_of(old.status, new.status):
            yield Difference(kind, f"{old.status} → {new.status}", where, new)
        a, b = test.last_run_a.machine, test.machine
        same_mode = (a.emulated, a.compiled) == (b.emulated, b.compiled)
        both_sound = old.status.is_sound and new.status.is_sound
        if same_mode and old.emulated == new.emulated and both_sound:
            yield from _metric_differences(old, new, where)
        elif both_sound and _lengths_are_apart(old, new):  # Emulation must not change acceptance.
            yield from (x for x in _metric_differences(old, new, where) if x.is_apart)
    elif test.in_b and new.status.fails_run:
        yield Difference(ChangeKind.NEVER_PASSED, f"new test: {new.status}", where, new)
    elif test.in_a and _is_lost(old, test.last_run_a, after):
        yield Difference(ChangeKind.LOST_COVERAGE, "gone", where, old)


def _doubt(
    old: Result, failed: ArchivedRun, new: Result, later: ArchivedRun
) -> tuple[ChangeKind, str] | None:
    """Why a test that no longer fails is not fixed, if it is not."""
    if not old.status.fails_run or new.status not in (Status.PASS, Status.INCONCLUSIVE):
        return None
    if new.status is Status.INCONCLUSIVE or not doubts.repeats(later, failed, new.check):
        return ChangeKind.UNCONFIRMED_FIXES, doubts.why_unconfirmed(later, new.status, [failed])
    if doubts.is_same_trial(failed, later, new.check):
        return ChangeKind.FLAKY, doubts.why_flaky(later)
    return None


def _is_lost(result: Result, run: ArchivedRun, after: Analysis) -> bool:
    """Whether the same machine should have run this test on the later side too."""
    if run.header.partial or result.status is Status.UNSUPPORTED:
        return False
    later = after.merged_runs.get(run.machine, [])
    return any(m.first.header.level == run.header.level and m.covers(result) for m in later)


def _metric_differences(old: Result, new: Result, where: str) -> Iterator[Difference]:
    for metric in METRICS:
        a, b = number(old.metrics, metric.name), number(new.metrics, metric.name)
        least = max(metric.threshold * a, math.hypot(_noise(metric, old), _noise(metric, new)))
        is_apart = metric is LENGTH and _lengths_are_apart(old, new)
        if metric.gates_in(new.check, new.emulated) and (abs(b - a) > least or is_apart):
            # A single timing proves nothing, but a count is exact.
            worse = ChangeKind.REGRESSIONS if metric.is_exact else ChangeKind.UNCONFIRMED
            kind = worse if b > a or metric.two_sided else ChangeKind.IMPROVEMENTS
            what = f"{metric.label} {describe_change(metric, a, b)}"
            yield Difference(kind, what, where, new, is_apart)


def _lengths_are_apart(old: Result, new: Result) -> bool:
    def interval(result: Result) -> tuple[float, float]:
        return interval_of(*(number(result.metrics, name) for name in (LENGTH.name, LOW, HIGH)))

    return are_apart(interval(old), interval(new))


def _noise(metric: Metric, result: Result) -> float:
    """Half the width of the value's interval, or its spread, or 0 if it has neither."""
    if metric.two_sided:
        noise = (number(result.metrics, HIGH) - number(result.metrics, LOW)) / 2
    else:
        noise = number(result.metrics, "spread") * number(result.metrics, metric.name)
    return 0 if metric.is_exact or math.isnan(noise) else noise
