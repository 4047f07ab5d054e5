"""The `harness` command. It exits 0 when all is well, 1 on a finding and 2 on bad input."""

import typer

from harness.cli import (
    comparing,
    diffing,
    faults,
    history,
    ingest,
    inspecting,
    listing,
    report,
    repro,
    run,
    starting,
    sweeping,
    training,
)

app = typer.Typer(
    help="Judge speculative-decoding kernels against a PyTorch reference, with or without a GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
with_own_parser = app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
with_own_parser(run.run)
with_own_parser(repro.repro)
app.command()(starting.new)
app.command("list")(listing.list_all)
app.command()(report.report)
app.command()(comparing.compare)
app.add_typer(history.app, name="history")
app.command()(inspecting.inspect)
app.command()(diffing.diff)
app.command()(sweeping.sweep)
app.command()(training.train)
app.command()(ingest.ingest)
app.command()(faults.faults)
