"""From any number of run files to the latest result of each test."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from reports.acceptance import INGEST, SWEEP
from reports.faults import is_planted
from reports.results import Result, Status
from reports.runfile import RunFile, read_run
from reports.textfile import UnreadableFile

Cell = dict[str, tuple[Result, RunFile]]  # by case


def find_runs(paths: Iterable[Path]) -> tuple[list[RunFile], list[str]]:
    """The runs, oldest first, and a notice for each file that is skipped or not whole."""
    files = (
        file
        for path in paths
        for file in (sorted(path.rglob("*.jsonl")) if path.is_dir() else [path])
    )
    runs, notices = [], []
    for file in {file.resolve(): file for file in files}.values():
        try:
            stored = read_run(file)
        except UnreadableFile as error:
            notices.append(f"Skipped {error}")
            continue
        runs.append(stored)
        if stored.damage:
            notices.append(
                f"{file}: passed over {len(stored.damage)} bad line(s), first {stored.damage[0]}"
            )
        if not stored.finished:
            notices.append(f"{file}: the run is incomplete. Its results so far are kept.")
    return sorted(runs, key=lambda stored: stored.started), notices


def tally(results: Iterable[Result]) -> dict[Status, int]:
    """Worst first."""
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in Status if counts[status]}


@dataclass
class Matrix:
    """One backend on one device, by operation and check."""

    title: str
    emulated: bool
    cells: dict[tuple[str, str], Cell] = field(default_factory=dict)

    def results(self, op: str, check: str) -> list[Result]:
        return [result for result, _ in self.cells.get((op, check), {}).values()]

    def counts(self) -> dict[Status, int]:
        return tally(result for key in self.cells for result in self.results(*key))

    def runs(self) -> list[RunFile]:
        sources = {id(run): run for cell in self.cells.values() for _, run in cell.values()}
        return sorted(sources.values(), key=lambda stored: stored.started, reverse=True)


def latest_results(runs: Iterable[RunFile]) -> list[Matrix]:
    """A whole run replaces each cell that it has, and a shard or a repro only its own cases."""
    matrices: dict[tuple[str, ...], Matrix] = {}
    for stored in runs:
        run, replaced = stored.run, set()
        is_whole = stored.finished and not run.partial and not stored.damage
        # On the cpu platform, a backend is emulated if any of its kernels had to be.
        interpreted = {result.backend for result in stored.results if result.emulated}
        for result in stored.results:
            if result.check in (SWEEP, INGEST) or is_planted(result):
                continue
            emulated = run.emulated or result.backend in interpreted
            how = "emulated" if emulated else f"native on {run.device or 'a device'}"
            key = (run.platform, run.arch, how, result.backend)
            title = f"{result.backend} on {run.platform} {run.arch}".strip() + f", {how}"
            cells = matrices.setdefault(key, Matrix(title, emulated)).cells
            place = (result.op, result.check)
            if is_whole and (key, place) not in replaced:
                replaced.add((key, place))
                cells[place] = {}
            cells.setdefault(place, {})[result.case] = (result, stored)
    return [matrices[key] for key in sorted(matrices)]
