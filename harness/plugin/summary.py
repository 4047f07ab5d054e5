"""What the terminal says of a run as a whole, and the run's exit code."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import pytest

from harness.checks.speed.table import speed_table
from harness.core.findings import FailureKind
from harness.judging.causes import causes
from harness.judging.outline import Outline
from harness.plugin.matrix import matrix
from harness.plugin.results import results_on, shown_result
from harness.plugin.run_file import RunFilePlugin
from reports.formats.results import Result, Status, tally

BAR = 24  # characters
# The other statuses keep pytest's own letters.
_LETTERS = {Status.KNOWN: "k", Status.UNSUPPORTED: "u", Status.INCONCLUSIVE: "?"}


class Summary:
    def __init__(self, config: pytest.Config, outline: Outline, run_file: RunFilePlugin) -> None:
        self.config, self.outline, self.is_repro = config, outline, bool(config.option.case)
        self.run_file, self.results = run_file.writer.path, run_file.results
        self.done, self.failures = 0, 0
        self.verdict = ""
        # The list of causes replaces pytest's reports of failures, unless the user asks for those.
        self.is_brief = config.option.tbstyle == "auto" and not self.is_repro
        if self.is_brief:
            config.option.tbstyle = "no"

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.session, self.started = session, time.monotonic()
        self.terminal: Any = self.config.pluginmanager.get_plugin("terminalreporter")
        self.is_live = (
            bool(self.terminal and self.terminal.isatty) and self.config.option.verbose <= 0
        )
        if self.terminal and self.is_brief and self.config.option.reportchars == "fE":
            self.terminal.reportchars = self.terminal.reportchars.replace("f", "")
        backends = ", ".join(self.outline.backends)
        self._say(f"{self._where()}; backends: {backends}; seed {self.outline.run.seed}")
        for reason in self.outline.left_out:
            self._say(f"Left out: {reason}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := shown_result(report):
            self.done += 1
            self.failures += result.status.fails_run
            if self.is_live:
                self._show_progress(result)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        result = shown_result(report)
        if [each.status for each in results_on(report)] == [Status.UNSUPPORTED, Status.PASS]:
            letter, word = ("", "") if self.is_live else ("a", "ANOTHER FORM")
            return "passed in another form", letter, word
        if result and self.is_live:  # One line shows progress, in place of a letter for each test.
            return result.status.value if result.status in _LETTERS else report.outcome, "", ""
        if result is None or result.status not in _LETTERS:
            return None
        return result.status.value, _LETTERS[result.status], result.status.upper()

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if session.testsfailed:
            self.verdict = "FAILED"
            if 0 < (self.config.option.maxfail or 0) <= session.testsfailed:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED  # xdist calls -x an interruption.
        elif exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            self.verdict = "stopped early"
        elif reason := _nothing_computed(self.results, self.is_repro):
            self.verdict = f"FAILED, since {reason}"
            session.exitstatus = exitstatus or pytest.ExitCode.TESTS_FAILED
        else:
            self.verdict = "ok"

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if figures := list(speed_table(self.results)):
            emulated = any(result.emulated for result in self.results)
            terminalreporter.section("speed, emulated" if emulated else "speed")
            terminalreporter.line("\n".join(figures))
        if self.is_brief and self.failures:
            terminalreporter.section("failures, by cause", red=True)
            terminalreporter.line("\n".join(causes(self.results)))
        terminalreporter.section("conformance")
        table = [] if self.is_repro else matrix(self.results)
        for line in [*table, *self._counts(), *self._remarks()]:
            terminalreporter.line(line)

    def pytest_unconfigure(self) -> None:
        if self.verdict:
            self._say(f"{self._where()}: {self.verdict}. Results are in {self.run_file}")

    def _show_progress(self, last: Result) -> None:
        done, total = self.done, max(self.session.testscollected, self.done)
        minutes, seconds = divmod(int(time.monotonic() - self.started), 60)
        bar = "#" * (BAR * done // total)
        line = f"[{bar:{BAR}}] {done}/{total}  {minutes}:{seconds:02}  {self.failures} failed"
        self.terminal.rewrite(f"{line}  {last.check}", erase=True, red=bool(self.failures))
        self.terminal.flush()

    def _counts(self) -> list[str]:
        by_backend = defaultdict(list)
        for result in self.results:
            by_backend[result.backend].append(result)
        return [
            f"{backend}: " + ", ".join(f"{n} {status}" for status, n in tally(results).items())
            for backend, results in sorted(by_backend.items())
        ]

    def _remarks(self) -> list[str]:
        """pytest has shown the failures. These are the messages of the other results."""
        others = [r for r in self.results if r.message and not r.status.fails_run]
        if self.is_repro:  # A repro shows its finding, even a known one.
            return list(dict.fromkeys(f"[{r.status}] {r.message}" for r in others))
        declined = (r.message for r in others if r.status is Status.UNSUPPORTED)
        reasons = Counter(message.partition("\n")[0] for message in declined)
        lines = [f"Unsupported in {count}: {reason}" for reason, count in reasons.most_common(5)]
        lines += _fallback_kernels(self.results)
        lines += _sensitivity(self.results)
        if warned := sum(result.passed_with_warning for result in others):
            lines.append(f"{warned} passed with a warning. `harness report` shows them.")
        return lines

    def _where(self) -> str:
        run = self.outline.run
        if run.emulated:
            used = {name for result in self.results for name in result.interpreters}
            how = " from PTX" if run.compiled else ", with CUDA from PTX" * ("ptx" in used)
            return f"{run.platform} {run.arch}, emulated on the CPU{how}"
        if any(result.emulated for result in self.results):
            return "cpu, with Triton kernels emulated"
        return f"{run.platform} {run.arch}, native on {run.device}"

    def _say(self, line: str) -> None:
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(line, bold=True)


def _fallback_kernels(results: list[Result]) -> Iterator[str]:
    notes = Counter(
        (result.backend, each.details["op"], each.details["usual"])
        for result in results
        for each in result.findings
        if (each.rule, each.symptom) == ("fallback", "kernel")
    )
    for (backend, op, usual), count in sorted(notes.items()):
        yield f"{backend} {op}: {count} ran a fallback. A server runs {usual}."


def _sensitivity(results: list[Result]) -> Iterator[str]:
    """For each backend, the least bias that its sampled results could have shown."""
    shown = defaultdict(list)
    for r in results:
        if r.check == "distribution" and "bias_shown" in r.metrics and r.status.is_sound:
            shown[r.backend, r.status].append(r.metrics["bias_shown"])
    for (backend, status), biases in sorted(shown.items()):
        span = " to ".join(dict.fromkeys(f"{bias:.2g}" for bias in (min(biases), max(biases))))
        yield f"{backend} distribution: {len(biases)} {status}, which could show a bias of {span}"


def _nothing_computed(results: list[Result], is_repro: bool) -> str | None:
    """Why a run with no failure is still not green."""
    raising = {(r.backend, r.op) for r in results if r.kind == FailureKind.EXCEPTION}
    computing = {(r.backend, r.op) for r in results if _computed_something(r)}
    if excused := sorted(raising - computing):
        names = ", ".join(" ".join(pair) for pair in excused)
        return None if is_repro else f"{names} only ever raised, which no entry can excuse"
    return None if computing else "no backend computed anything"


def _computed_something(result: Result) -> bool:
    if result.status is Status.KNOWN:
        return result.kind != FailureKind.EXCEPTION
    is_empty = any(each.symptom == "empty" for each in result.findings)
    return not is_empty and any(map(result.metrics.get, ["compared", "compiled"]))
