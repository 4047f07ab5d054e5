"""Set the native results beside the emulated ones, in Markdown."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.device.instructions import Comparison
from benchmarks.device.steps import Outcome, Step
from benchmarks.device.survey import Candidate, Survey, Test
from harness.checks.speed.table import speed_table
from harness.core.suites import TIMED
from harness.judging.causes import causes
from harness.plugin.matrix import matrix
from reports.formats.results import Result, check_order, tally
from reports.formats.runfile import read_run
from reports.formats.textfile import UnreadableFile

Verdicts = dict[Test, list[Result]]  # A case that is also another's fallback has two results.


class DeviceReport:
    def __init__(
        self,
        survey: Survey,
        runs: Path,
        steps: list[Step],
        notes: list[str],
        instructions: Sequence[Comparison] = (),
    ) -> None:
        self.survey, self.steps, self.notes = survey, steps, notes
        self.instructions = instructions
        self.native: Verdicts = defaultdict(list)
        self.emulated: Verdicts = defaultdict(list)
        for path in sorted(runs.glob("*.jsonl")):
            with suppress(UnreadableFile):  # It was killed before it had written a line.
                stored = read_run(path)
                side = self.emulated if stored.run.emulated else self.native
                for r in stored.results:
                    side[r.backend, r.op, r.check, r.case].append(r)

    @property
    def differences(self) -> list[Test]:
        both = self.native.keys() & self.emulated.keys()
        return sorted(x for x in both if _verdict(self.native[x]) != _verdict(self.emulated[x]))

    @property
    def unfinished(self) -> Counter[tuple[str, str, str]]:
        """The tests that have no result, by side, backend and check."""
        missing: Counter[tuple[str, str, str]] = Counter()
        for backend in self.survey.backends:
            for test in backend.tests:
                check = test[2]
                missing["native", backend.name, check] += test not in self.native
                if backend.can_emulate and check != TIMED:
                    missing["emulated", backend.name, check] += test not in self.emulated
        return +missing

    @property
    def broken(self) -> list[Candidate]:
        return [each for each in self.survey.backends if each.why_not and not each.is_absent]

    @property
    def is_green(self) -> bool:
        results = _results(self.native) + _results(self.emulated)
        return (
            any(result.metrics.get("compared") for result in _results(self.native))
            and not any(result.status.fails_run for result in results)
            and all(step.outcome is Outcome.FINISHED for step in self.steps)
            and not (self.unfinished or self.broken)
            and not any(each.details for each in self.instructions)
        )

    def headline(self) -> str:
        native, emulated = _results(self.native), _results(self.emulated)
        compared = len(self.native.keys() & self.emulated.keys())
        unfinished = sum(step.outcome is not Outcome.FINISHED for step in self.steps)
        agreements = Counter(each.agreement for each in self.instructions)
        cases = ", ".join(f"{n} {agreement}" for agreement, n in agreements.items())
        return "\n".join(
            [
                f"- Native, on {self.survey.run.device}: {_counts(native)}",
                f"- Emulated: {_counts(emulated)}",
                f"- Verdicts that differ: {len(self.differences)} of {compared}",
                f"- Cases of PTX, on the chip and the interpreter: {cases or 'none'}",
                f"- Timed: {sum('seconds' in result.metrics for result in native)}",
                f"- Unfinished: {self.unfinished.total()} tests, {unfinished} steps",
                f"- Backends that did not load: {len(self.broken)}",
            ]
        )

    def markdown(self) -> str:
        run, native = self.survey.run, _results(self.native)
        versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
        left_out = [(x.spec, x.why_not) for x in self.survey.backends if x.why_not]
        steps = [(x.name, x.outcome, f"{x.seconds:.0f}", x.last_words) for x in self.steps]
        unfinished = sorted(self.unfinished.items(), key=lambda x: (x[0][:2], check_order(x[0][2])))
        sections = {
            "Verdicts that differ": _table(
                ("Backend", "Operation", "Check", "Case", "Native", "Emulated", "Why", "Repro"),
                map(self._difference, self.differences),
            ),
            "PTX instructions that differ": _table(
                ("Case", "Outcome", "What"),
                ((x.case, x.agreement, text) for x in self.instructions for text in x.details),
            ),
            "Native failures, by cause": _code(causes(native)),
            "Emulated failures, by cause": _code(causes(_results(self.emulated))),
            "Native results": _code(matrix(native)),
            "Times": _code(speed_table(native)),
            "Unfinished tests": _table(
                ("Side", "Backend", "Check", "Tests"), ((*key, n) for key, n in unfinished)
            ),
            "Steps": _table(("Step", "Outcome", "Seconds", "Error"), steps),
            "Backends that were left out": _table(("Backend", "Why"), left_out),
        }
        parts = [
            f"# {run.device}: {'ok' if self.is_green else 'FAILED or unfinished'}",
            f"{run.platform} {run.arch}, at {run.time}, commit {run.commit}. {versions}.",
            self.headline(),
            *self.notes,
            *(f"## {title}\n\n{body or 'None.'}" for title, body in sections.items()),
        ]
        return "\n\n".join(parts) + "\n"

    def _difference(self, test: Test) -> Sequence[str]:
        native, emulated = self.native[test], self.emulated[test]
        worst = min(native + emulated, key=lambda r: (r.status.is_sound, r.status == "pass"))
        why = " ".join(worst.message.split())[:300]
        return *test, _verdict(native), _verdict(emulated), why, f"`{native[0].repro}`"


def _results(verdicts: Verdicts) -> list[Result]:
    return [result for results in verdicts.values() for result in results]


def _verdict(results: list[Result]) -> str:
    return " and ".join(sorted({f"{r.status} ({r.kind})" if r.kind else r.status for r in results}))


def _counts(results: list[Result]) -> str:
    return ", ".join(f"{n} {status}" for status, n in tally(results).items()) or "no results"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        texts = (" ".join(str(cell).split()).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(texts)} |"

    body = list(map(line, rows))
    return "\n".join([line(header), line(["---"] * len(header)), *body]) if body else ""


def _code(lines: Iterator[str]) -> str:
    text = "\n".join(lines)
    return text and f"````\n{text}\n````"
