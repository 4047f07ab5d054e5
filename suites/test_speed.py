"""A right result is timed against the device's roofline, or in emulation its costs are counted."""

from collections.abc import Iterator
from typing import Any

import pytest

from harness.checks.compiling import greatest_usage
from harness.checks.speed.bench import STOPWATCH, Bench
from harness.core.case import Case
from harness.core.op import Op
from harness.judging.check import for_each
from harness.runtime.call import Calls
from harness.runtime.op_subject import OpSubject
from harness.runtime.rules import stray_changes, wrong_values


def batches(op: Op, level: str) -> Iterator[Case]:
    for params, repeats in (op.cases.timed or {op.cases.production[0]: 1}).items():
        yield Case(params)
        if repeats > 1:
            yield Case(params, repeats=repeats)


@pytest.mark.benchmark(timer=STOPWATCH)
@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
@for_each(batches)
def test_speed(subject: OpSubject, case: Case, benchmark: Any) -> None:
    metrics, subject.counts_costs = subject.metrics, True
    with subject.session(case, count_traffic=True) as session:
        bench = Bench(session)
        with greatest_usage(subject, case) as usage:
            for call in bench.calls():
                Calls([call]).forbid(wrong_values, stray_changes)
        metrics.update(bench.counts() | usage)
        if not subject.is_emulated:
            metrics.update(bench.times(benchmark))
