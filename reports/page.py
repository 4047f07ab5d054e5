"""The report as one HTML page that needs no network and no script."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import jinja2

from reports.acceptance import INGEST, SWEEP, Acceptance
from reports.latest import Matrix, tally
from reports.results import Result, Status, check_order
from reports.runfile import RunFile
from reports.sweeps import rate_charts, sweeps_in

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


def render(matrices: list[Matrix], notices: list[str], runs: Iterable[RunFile] = ()) -> str:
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
        checks=sorted(checks, key=check_order),
        measured=_measured(runs),
        acceptance_of=Acceptance.of,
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


def _measured(runs: Iterable[RunFile]) -> list[dict[str, Any]]:
    latest: dict[tuple[str, bool], dict[tuple[str, ...], Result]] = defaultdict(dict)
    for stored in runs:
        run = stored.run
        how = "emulated" if run.emulated else f"on {run.device}"
        for r in stored.results:
            if r.check in (SWEEP, INGEST):
                place = latest[f"{run.platform} {run.arch}".strip() + f", {how}", run.emulated]
                place[r.check, r.backend, r.case] = r
    return [
        {
            "title": title,
            "sweeps": sweeps_in((r for r in found.values() if r.check == SWEEP), emulated),
            "served": [
                (r, a, rate_charts({r.backend: a}, emulated))
                for r in found.values()
                if r.check == INGEST and (a := Acceptance.of(r.metrics))
            ],
        }
        for (title, emulated), found in latest.items()
    ]
