"""In the main process: write the run file, account for dead workers, and sum up."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import pytest

from harness.plan import Plan
from harness.plugin.provenance import describe_run
from harness.plugin.runner import attach, result_on
from harness.plugin.watchdog import last_words
from reports.results import Status
from reports.runfile import RunWriter

# pytest's own letters serve for the rest.
_LETTERS = {Status.KNOWN: "k", Status.UNSUPPORTED: "u", Status.INCONCLUSIVE: "?"}
MAX_FALSE_STARTS = 3


class Recorder:
    def __init__(self, config: pytest.Config, plan: Plan, scratch: Path) -> None:
        self.config = config
        self.plan = plan
        self.scratch = scratch
        self.counts: dict[str, Counter[Status]] = defaultdict(Counter)
        self.reasons: Counter[str] = Counter()
        self.warned = 0
        self.compared = False  # whether any result was of more than an empty batch
        self.false_starts = 0
        self.messages: list[str] = []
        self.emulated = plan.platform.emulated
        self.last_line = ""
        folder = config.invocation_params.dir / config.option.results
        try:
            self.writer = RunWriter(folder, describe_run(config, plan))
        except OSError as error:
            raise pytest.UsageError(
                f"cannot write a run file in {folder}: {error.strerror}. Choose another --results."
            ) from None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        self._say(
            f"{self._where()}; backends: {', '.join(self.plan.backends)}; seed {self.plan.seed}"
        )
        for reason in self.plan.left_out:
            self._say(f"Left out: {reason}")

    def pytest_configure_node(self, node: Any) -> None:
        note = self.scratch / node.gateway.id
        note.touch()
        node.workerinput["note"] = str(note)

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        """A worker is replaced however often tests kill it, but not if it never gets to one."""
        self.false_starts += bool(error) and not Path(node.workerinput["note"]).stat().st_size
        if self.false_starts >= MAX_FALSE_STARTS:
            pytest.exit(
                "workers die before their first test, probably as they import the backend. "
                "Run with -n 0 to see why.",
                pytest.ExitCode.USAGE_ERROR,
            )

    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        if result := last_words(Path(vars(report)["node"].workerinput["note"]), crashitem):
            report.when = "call"
            attach(result, report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (result := result_on(report)) is None:
            return
        try:
            self.writer.add(result)
        except OSError as error:
            pytest.exit(
                f"cannot write {self.writer.path}: {error.strerror}", pytest.ExitCode.USAGE_ERROR
            )
        self.counts[result.backend][result.status] += 1
        self.compared |= result.status is Status.KNOWN or bool(result.metrics.get("compared"))
        self.emulated |= result.emulated
        self.warned += result.status is Status.PASS and "Warning: " in result.message
        if self.plan.case and result.message and not result.status.fails_run:
            self.messages.append(
                f"[{result.status}] {result.message}"
            )  # A repro shows its finding.
        elif result.status is Status.UNSUPPORTED:
            self.reasons[result.message] += 1

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        result = result_on(report)
        if result is None or result.status not in _LETTERS:
            return None
        return result.status.value, _LETTERS[result.status], result.status.upper()

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        ran_to_the_end = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self.writer.close(
            finished=ran_to_the_end and not (session.shouldfail or session.shouldstop)
        )
        if session.testsfailed:
            verdict = "FAILED"
            if 0 < (self.config.option.maxfail or 0) <= session.testsfailed:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED  # xdist calls -x an interruption.
        elif not ran_to_the_end and exitstatus != pytest.ExitCode.NO_TESTS_COLLECTED:
            verdict = "stopped early"
        elif not self.compared:
            verdict = "FAILED, since no backend computed anything"
            session.exitstatus = exitstatus or pytest.ExitCode.TESTS_FAILED
        else:
            verdict = "ok"
        self.last_line = f"{self._where()}: {verdict}. Results are in {self.writer.path}"

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("conformance")
        for message in dict.fromkeys(self.messages):
            terminalreporter.line(message)
        for backend, counts in sorted(self.counts.items()):
            tally = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
            terminalreporter.line(f"{backend}: {tally}")
        for reason, count in self.reasons.most_common(5):
            terminalreporter.line(f"Unsupported in {count}: {reason}")
        if self.warned:
            terminalreporter.line(
                f"{self.warned} passed with a warning. `harness report` shows them."
            )

    def pytest_unconfigure(self) -> None:
        if self.last_line:
            self._say(self.last_line)

    def _where(self) -> str:
        platform = self.plan.platform
        if platform.emulated:
            return f"{platform.name} {platform.arch}, emulated on the CPU"
        if self.emulated:
            return "cpu, with Triton kernels emulated"
        return f"{platform.name} {platform.arch}, native on {platform.device_name}"

    def _say(self, line: str) -> None:
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(line, bold=True)
