"""`harness report`: from run files to one HTML page."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli.exits import refuse
from reports.latest import find_runs, latest_results
from reports.page import render


def report(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Run files, or folders of them. Default: results", show_default=False),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Default: report.html in the first folder.")
    ] = None,
) -> None:
    """Write one self-contained HTML page with the latest results."""
    paths = paths or [Path("results")]
    for path in paths:
        if not path.exists():
            refuse(f"{path} does not exist. Make a run with `harness run`, or name its folder.")
    runs, notices = find_runs(paths)
    for notice in notices:
        typer.echo(notice, err=True)
    if not runs:
        refuse(f"no run files in {', '.join(map(str, paths))}. Make one with `harness run`.")
    out = out or (paths[0] if paths[0].is_dir() else paths[0].parent) / "report.html"
    if out.suffix == ".jsonl" or any(out.resolve() == run.path.resolve() for run in runs):
        refuse(f"--out {out} would be taken for a run file, or replace one. Name an .html file.")
    matrices = latest_results(runs)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(render(matrices, notices, runs), encoding="utf-8", errors="replace")
    except OSError as error:
        refuse(f"cannot write {out}: {error.strerror}. Choose another --out.")
    for matrix in matrices:
        tally = ", ".join(f"{count} {status}" for status, count in matrix.counts().items())
        typer.echo(f"{matrix.title}: {tally}".encode(errors="replace").decode())
    typer.echo(f"Wrote {out}")
