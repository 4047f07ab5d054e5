"""The report as one HTML page that needs no network and no script."""

from collections import defaultdict
from collections.abc import Iterable

import jinja2

from reports.latest import Matrix, tally
from reports.results import Result, Status

# Each status has a sign as well as a colour.
SIGNS = {
    Status.CRASH: "✕",
    Status.TIMEOUT: "✕",
    Status.FAIL: "✕",
    Status.ERROR: "!",
    Status.KNOWN: "◆",
    Status.INCONCLUSIVE: "?",
    Status.PASS: "✓",
    Status.UNSUPPORTED: "–",
}
# Columns come in this order, and any others after them, by name.
_CHECKS = (
    *("values", "strides", "padding", "guards", "offsets", "steps", "replay", "rebind"),
    *("parallel", "distribution", "acceptance", "copies", "compile", "fuzz"),
)


def render(matrices: list[Matrix], notices: list[str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    checks = {check for matrix in matrices for _, check in matrix.cells}
    return environment.get_template("report.html").render(
        matrices=matrices,
        notices=notices,
        checks=[check for check in _CHECKS if check in checks] + sorted(checks - set(_CHECKS)),
        signs=SIGNS,
        tally=tally,
        remarkable=_remarkable,
    )


def _remarkable(results: Iterable[Result]) -> dict[Status, list[Result]]:
    """All but the passes with nothing to say, worst first."""
    groups = defaultdict(list)
    for result in results:
        if result.status is not Status.PASS or result.passed_with_warning:
            groups[result.status].append(result)
    return {s: sorted(groups[s], key=lambda result: result.case) for s in Status if s in groups}
