"""The steps, their shares of the time, and the folder that they leave."""

import os
import signal
import tarfile
import time
from argparse import Namespace
from pathlib import Path

import msgspec

from benchmarks.device import instructions
from benchmarks.device.report import DeviceReport
from benchmarks.device.steps import Step, run_lanes
from benchmarks.device.survey import Survey
from benchmarks.device.wheels import CannotPrepare, is_installed
from harness.core.chips import accelerator
from harness.core.errors import BadInput, require_one_of
from harness.core.suites import CHECKS, TIMED
from harness.emulation.building import CACHE, host_compiler

# When each phase must end, as a share of the whole time. The rest is for the archive.
SURVEY_ENDS, SUITES_END, SPEED_ENDS, PAGE_ENDS = 0.3, 0.62, 0.93, 0.98
FIRST_CHECKS = ("values", "padding", "replay")  # which say the most, if time runs out
NEED_SCIPY = ("acceptance", "distribution")
SECONDS_PER_CALL = 120  # so that a hang costs one result, and not the step
MOST_NATIVE_WORKERS = 12  # Each has a context on the device.
ARCHIVE, ARCHIVE_BYTES = "device.tar.gz", 16 * 2**20
NO_DEVICE = dict.fromkeys(
    ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"), ""
)


class Visit:
    def __init__(self, options: Namespace, began: float, notes: list[str]) -> None:
        self.options, self.began, self.notes = options, began, notes
        self.folder: Path = options.folder
        self.runs, self.logs = self.folder / "runs", self.folder / "logs"
        self.steps: list[Step] = []
        self.is_cancelled = False
        for name in options.check:
            require_one_of(CHECKS, name, "check")
        self.checks = [name for name in CHECKS if name in (options.check or CHECKS)]
        self.ignored: list[str] = []
        if not is_installed("scipy"):
            self.checks = [name for name in self.checks if name not in NEED_SCIPY]
            self.ignored = [f"--ignore={CHECKS[name]}" for name in NEED_SCIPY]
            notes.append(f"There is no scipy here, so {' and '.join(NEED_SCIPY)} were left out.")
            if not self.checks:
                raise CannotPrepare("the chosen checks need scipy, which this Python lacks.")

    def run(self, scratch: Path) -> DeviceReport:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "is_cancelled", True))
        self.logs.mkdir(parents=True)
        survey = self._survey(scratch / "survey.json")
        suites = [self._native(survey), self._emulated(survey), self._instructions(survey, scratch)]
        speed = self._speed(survey)
        self.steps += [step for lane in (*suites, speed) for step in lane]
        for lanes, end in [(suites, SUITES_END), ([speed], SPEED_ENDS)]:
            self._report(survey)  # in case this process is killed
            self._run(lanes, end)
        self._page()
        if self.is_cancelled:
            self.notes.append("The run was interrupted.")
        report = self._report(survey)
        archive(self.folder)
        return report

    def _survey(self, file: Path) -> Survey:
        start = "from benchmarks.device.survey import command; command()"
        words = ["-c", start, str(file), *self._selection(self.checks, self.options.backend)]
        words += ["--platform", self.options.platform] if self.options.platform else []
        self.steps.append(step := Step("survey", words, good_codes=(0,)))
        self._run([[step]], SURVEY_ENDS)
        if not file.exists():
            reason = step.last_words or "it was stopped before torch had found the device."
            raise CannotPrepare(f"nothing could run, since the survey failed: {reason}")
        return msgspec.json.decode(file.read_bytes(), type=Survey)

    def _native(self, survey: Survey) -> list[Step]:
        specs = [backend.spec for backend in survey.backends if backend.tests]
        checks = {test[2] for backend in survey.backends for test in backend.tests} - {TIMED}
        parts = {"first": checks & set(FIRST_CHECKS), "rest": checks - set(FIRST_CHECKS)}
        how = "--require-device", f"-n={min(max(_cores() * 3 // 4, 1), MOST_NATIVE_WORKERS)}"
        return [
            Step(f"native-{name}", self._suites(survey, sorted(part), specs, *how))
            for name, part in parts.items()
            if part
        ]

    def _emulated(self, survey: Survey) -> list[Step]:
        """A step for each backend, since one may load on the device and not under the emulator."""
        archs = accelerator(survey.run.platform).archs
        arch = next((each for each in archs if survey.run.arch.startswith(each)), archs[0])
        if not survey.run.arch.startswith(arch):
            self.notes.append(f"{survey.run.arch} cannot be emulated, so {arch} was.")
        how = "--emulate", f"--arch={arch}", f"-n={max(_cores() // 4, 1)}"
        steps = []
        for number, backend in enumerate(survey.backends):
            checks = sorted({test[2] for test in backend.tests} - {TIMED})
            if checks and backend.can_emulate:
                words = self._suites(survey, checks, [backend.spec], *how)
                steps.append(Step(_name("emulated", number, backend.name), words, NO_DEVICE))
        return steps

    def _instructions(self, survey: Survey, scratch: Path) -> list[Step]:
        if survey.run.platform != "cuda" or not self.options.instructions:
            return []
        try:
            host_compiler()
        except BadInput as error:
            self.notes.append(f"PTX instructions were not compared, since {error}")
            return []
        words = ["-m", "tests.ptx.compare", str(self.folder / instructions.FILE)]
        return [Step("instructions", words, {CACHE: str(scratch / "cache")}, good_codes=(0,))]

    def _speed(self, survey: Survey) -> list[Step]:
        return [
            Step(
                _name(TIMED, number, backend.name),
                self._suites(survey, [TIMED], [backend.spec], "--require-device"),
            )
            for number, backend in enumerate(survey.backends)
            if any(test[2] == TIMED for test in backend.tests)
        ]

    def _page(self) -> None:
        if not (is_installed("pandas") and is_installed("matplotlib")):
            self.notes.append(
                "There is no report.html, since pandas or matplotlib is missing here. "
                "`harness report runs` makes it on another machine."
            )
            return
        words = ["-m", "harness", "report", str(self.runs), f"--out={self.folder / 'report.html'}"]
        self.steps.append(step := Step("page", words, good_codes=(0,)))
        self._run([[step]], PAGE_ENDS)

    def _suites(self, survey: Survey, checks: list[str], specs: list[str], *how: str) -> list[str]:
        words = ["-m", "harness", "run", f"--platform={survey.run.platform}", *how, "-q"]
        words += [f"--results={self.runs}", f"--timeout={SECONDS_PER_CALL}", *self.ignored]
        return words + self._selection(checks, specs)

    def _selection(self, checks: list[str], specs: list[str]) -> list[str]:
        chosen = {"check": checks, "backend": specs, "op": self.options.op}
        return [f"--{option}={name}" for option, names in chosen.items() for name in names]

    def _run(self, lanes: list[list[Step]], end: float) -> None:
        deadline = self.began + end * self.options.seconds
        run_lanes(lanes, self.logs, deadline, lambda: self.is_cancelled)

    def _report(self, survey: Survey) -> DeviceReport:
        spent = (
            f"{time.monotonic() - self.began:.0f} of {self.options.seconds:g} seconds were used."
        )
        compared = instructions.read(self.folder / instructions.FILE)
        report = DeviceReport(survey, self.runs, self.steps, [spent, *self.notes], compared)
        (self.folder / "report.md").write_text(report.markdown(), "utf-8", errors="replace")
        return report


def archive(folder: Path, limit: int = ARCHIVE_BYTES) -> None:
    """Pack the folder into a file in it. To fit, the page goes first, and the report last."""
    target = folder / ARCHIVE
    files = sorted(
        (path for path in folder.rglob("*") if path.is_file() and path != target),
        key=lambda x: (x.name != "report.md", x.name == "report.html", x.stat().st_size),
    )
    while True:
        with tarfile.open(target, "w:gz", compresslevel=6) as tar:
            for path in files:
                tar.add(path, f"{folder.name}/{path.relative_to(folder)}")
        if target.stat().st_size < limit:
            return
        with (folder / "report.md").open("a", encoding="utf-8") as report:
            report.write(f"\nThe archive had no room for {files.pop().relative_to(folder)}.\n")


def _name(kind: str, number: int, backend: str) -> str:
    """It is a file's name too, and a backend's may have any character."""
    return f"{kind}-{backend if backend.replace('-', '_').isidentifier() else number}"


def _cores() -> int:
    return len(os.sched_getaffinity(0))
