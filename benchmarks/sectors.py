"""Put our Triton kernels beside the vendors', by the sectors that they move in each `speed` case.

    harness run --platform cuda --compiled --check speed --backend triton --backend vllm ...
    python -m benchmarks.sectors results/

It prints a Markdown table of each backend's latest result. Figures are multiples of the least
sectors: the kernels' own, and after a plus the least that the call's torch operators move.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from reports.formats.discovery import find_files
from reports.formats.metrics import sector_ratios
from reports.formats.results import Result, Status
from reports.history.archive import Archive

OURS = "triton"


def table(paths: list[Path]) -> Iterator[str]:
    cases: dict[tuple[str, str], dict[str, Result]] = defaultdict(dict)
    tests = Archive(find_files(paths)).tests
    for machine, result in zip(tests.machine, tests.result, strict=True):
        if machine.compiled and result.status is Status.PASS and "sectors" in result.metrics:
            cases[result.op, result.case][result.backend] = result
    yield "| Operation | Case | Ours | The best other | Ours ÷ the best | The rest |"
    yield "|---|---|---|---|---|---|"
    for (op, case), results in sorted(cases.items()):
        ours = results.pop(OURS, None)
        if ours and results:
            best, *rest = sorted(results.values(), key=_in_all)
            cells = [f"`{op}`", f"`{case}`", _figure(ours), _named(best)]
            cells += [f"{_in_all(ours) / _in_all(best):.2f}", ", ".join(map(_named, rest))]
            yield f"| {' | '.join(cells)} |"


def _in_all(result: Result) -> float:
    return sum(sector_ratios(result.metrics))


def _figure(result: Result) -> str:
    in_kernels, in_torch = sector_ratios(result.metrics)
    return f"{in_kernels:.2f}" + f" + {in_torch:.2f}" * (in_torch >= 0.005)


def _named(result: Result) -> str:
    return f"`{result.backend}` {_figure(result)}"


if __name__ == "__main__":
    print("\n".join(table([Path(word) for word in sys.argv[1:] or ["results"]])))
