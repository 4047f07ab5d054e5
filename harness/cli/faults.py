"""`harness faults`: which check catches which planted fault, beside the test that engines have."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from pathlib import Path
from textwrap import indent
from typing import Annotated

import typer

from harness.cli.output.exits import FINDING, refuse
from harness.cli.output.progress import progress_bar
from harness.cli.output.run_file import run_file
from harness.core.errors import BadInput, require_one_of
from reports.formats.faults import BASELINE, FaultRow, FaultTable
from reports.formats.results import Result, Status

Reports = Mapping[str, Sequence[str]]  # the public bugs of each fault
SIGNS = {True: "X", False: ".", None: " "}


def faults(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all of them.")] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Only those that stand for public bugs.")
    ] = False,
    engines: Annotated[
        bool, typer.Option("--engines", help="Those in vLLM's and SGLang's own source instead.")
    ] = False,
    compiled: Annotated[
        bool, typer.Option("--compiled", help="Those that only compiled code shows instead.")
    ] = False,
    every_check: Annotated[
        bool, typer.Option("--every-check", help="Not just the one meant for each. It is slow.")
    ] = False,
    seed: int = 0,
    workers: Annotated[int | None, typer.Option("-n", min=1, help="Default: all cores.")] = None,
    results: Annotated[Path, typer.Option(metavar="DIR")] = Path("results"),
) -> None:
    """Run the checks on backends that are wrong on purpose, and print which caught which."""
    # Imported late, so that `harness --help` starts without torch.
    from harness.core.platform import choose
    from harness.faults import COMPILED
    from harness.faults.detection import IN_ENGINES, PLANTED
    from harness.judging.provenance import describe_run

    reports = {name: fault.reports for name, fault in (PLANTED | IN_ENGINES | COMPILED).items()}
    try:
        for name in names or []:
            require_one_of(reports, name, "planted fault")
        asked = dict.fromkeys(names or [*IN_ENGINES] * engines + [*COMPILED] * compiled or PLANTED)
        chosen = [name for name in asked if reports[name] or not public]
        if not chosen:
            raise BadInput("none of those faults stands for a public bug. Drop --public.")
        platform, found = choose("rocm", None, emulate=True), []
        if any(name in COMPILED for name in chosen):
            if not all(name in COMPILED for name in chosen):
                raise BadInput("the faults in compiled code need a run of their own.")
            platform = choose("cuda", None, emulate=True).as_compiled()
        with run_file(results, describe_run(platform, seed)) as writer:
            for result in _tried(chosen, seed, every_check, workers):
                writer.add(result)
                found.append(result)
            writer.close(finished=True)
    except BadInput as error:
        refuse(error)
    table = FaultTable.of(found)
    typer.echo("\n".join([*_matrix(table, reports), "", *_totals(table, reports)]))
    missed = [row for row in table.escaped if _was_tried(row)]
    for row in missed:
        typer.echo(f"\n{row.name} was not caught.")
        for result in row.results.values():
            if result.status is Status.ERROR:
                typer.echo(indent(result.message, "  "))
    typer.echo(f"Wrote {writer.path}. `harness report` shows each catch, with its repro.")
    if missed or len(table.escaped) == len(table.rows):
        raise typer.Exit(FINDING)


def _tried(
    names: Sequence[str], seed: int, every_check: bool, workers: int | None
) -> Iterator[Result]:
    from harness.faults.detection import try_fault
    from harness.runtime.processes import process_pool

    count = min(workers or os.cpu_count() or 1, len(names))
    try:
        # One thread each, since the workers already fill the cores.
        with process_pool(count, OMP_NUM_THREADS="1") as pool:
            tried = [pool.submit(try_fault, name, seed, every_check) for name in names]
            with progress_bar("Planted faults", len(names)) as advance:
                for each in tried:
                    yield from each.result()
                    advance()
    except BrokenExecutor:
        raise BadInput("a worker was killed, perhaps for lack of memory. Lower -n.") from None


def _was_tried(row: FaultRow) -> bool:
    return any(result.status is not Status.UNSUPPORTED for result in row.results.values())


def _matrix(table: FaultTable, reports: Reports) -> Iterator[str]:
    """The names of the checks are staggered, so that a column is three characters wide."""
    columns = [*table.checks, BASELINE]
    labels = [f"{row.ops[0]} {row.name}{' *' * bool(reports[row.name])}" for row in table.rows]
    width = max(map(len, labels)) + 2
    for number, check in enumerate(columns):
        yield " " * width + "|  " * number + check
    for label, row in zip(labels, table.rows, strict=True):
        yield f"{label:{width}}{'  '.join(SIGNS[row.caught(check)] for check in columns)}".rstrip()
    yield "X caught   . missed   blank: not run   * a public bug   All are emulated."


def _totals(table: FaultTable, reports: Reports) -> Iterator[str]:
    tried = [row for row in table.rows if _was_tried(row)]
    public = [row for row in tried if reports[row.name]]
    yield f"All: {replace(table, rows=tried).summary()}"
    if public:
        count = sum(len(reports[row.name]) for row in public)
        yield f"From {count} public reports: {replace(table, rows=public).summary()}"
    untried = [row for row in table.rows if not _was_tried(row)]
    for reason in {result.message for row in untried for result in row.results.values()}:
        count = sum(reason in (r.message for r in row.results.values()) for row in untried)
        yield f"{count} were not run. {reason}"
