"""Say where the two interpreters differ, on the same tests of the same Triton kernels.

    harness run --platform cuda --results source [OPTIONS]
    harness run --platform cuda --results compiled --compiled [OPTIONS]
    python -m benchmarks.compare_interpreters source compiled

It groups the differences by backend and operation. docs/emulation.md explains each.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from reports.formats.results import Result
from reports.formats.runfile import read_run

MUCH = 0.25  # of the bound, as a difference between two errors


def results_in(folder: str) -> dict[tuple[str, ...], Result]:
    runs = map(read_run, sorted(Path(folder).glob("*.jsonl")))
    return {(x.backend, x.op, x.check, x.case): x for run in runs for x in run.results}


def differences(source: Result, compiled: Result) -> Iterator[str]:
    errors = [each.metrics.get("error") or 0 for each in (source, compiled)]
    if source.status != compiled.status:
        yield f"{source.status} as source, and {compiled.status} as compiled"
    elif source.status == "pass" and abs(errors[0] - errors[1]) > MUCH:
        yield f"its error is {'smaller' if errors[1] < errors[0] else 'larger'} as compiled"
    if only := set(source.kernels) ^ set(compiled.kernels):
        yield f"only one launches {', '.join(sorted(only))}"


def main(source_folder: str, compiled_folder: str) -> None:
    source, compiled = results_in(source_folder), results_in(compiled_folder)
    shared = [test for test in source if test in compiled and source[test].kernels]
    kernels = {(test[0], kernel) for test in shared for kernel in source[test].kernels}
    groups = defaultdict(list)
    for test in shared:
        for difference in differences(source[test], compiled[test]):
            groups[*test[:2], difference].append(" ".join(test[2:]))
    print(f"{len(shared)} emulated tests of {len(kernels)} kernels ran on both interpreters.")
    for (backend, op, difference), tests in sorted(groups.items()):
        print(f"{backend} {op}: {difference}. In {len(tests)}, such as {min(tests, key=len)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
