"""`make device`, rehearsed on the mock, and its parts."""

import importlib.util
import os
import sys
import tarfile
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.device import instructions, wheels
from benchmarks.device.instructions import Agreement, Comparison
from benchmarks.device.report import DeviceReport
from benchmarks.device.steps import LOG_BYTES, Outcome, Step, run_lanes
from benchmarks.device.survey import Candidate, Survey
from benchmarks.device.visit import ARCHIVE, archive
from reports.formats.results import Result, Run, Status
from reports.formats.runfile import RunWriter
from tests.environment import ROOT
from tests.plugin.test_interruptions import has_ended, wait_until
from tests.ptx.cases import RECIPES

HANG = (
    "import os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "print(os.getpid(), flush=True); time.sleep(99)"
)


def test_a_rehearsal_lists_what_differs_and_survives_a_backend_that_dies(
    on_mock, backend_file, tmp_path
):
    mine = backend_file("eps = 1.0 if x.is_cuda and len(x) == 33 else eps; assert len(x) < 999")
    (dead := tmp_path / "dead.py").write_text("import os; os._exit(0)")
    folder = tmp_path / "out"
    options = f"--backend {dead} --backend {mine} --check values --check speed --folder {folder}"
    make = "make", "device", f"PYTHON={sys.executable}", f"DEVICE_OPTIONS={options}"
    run = on_mock(*make, cwd=ROOT, PYTHONPYCACHEPREFIX="")
    report = (folder / "report.md").read_text()
    assert (run.code != 0, "Traceback" in run.output) == (True, False), run.output
    assert report.startswith("# mock device (no real chip): FAILED")
    assert "| mine | gated_norm | values | tokens=33 | fail (wrong) | pass |" in report
    assert "Verdicts that differ: 1 of " in report
    assert "Unfinished: 0 tests, 0 steps" in report
    assert "of the roofline" in report
    assert "dead.py fails to import" in report
    with tarfile.open(folder / ARCHIVE) as tar:
        packed = {Path(name).relative_to("out") for name in tar.getnames()}
    assert packed == {x.relative_to(folder) for x in folder.rglob("*.*")} - {Path(ARCHIVE)}
    assert Path("report.html") in packed


@pytest.mark.parametrize(
    ("option", "words"), [("--seconds=1", "--seconds must"), ("--check=valeus", "mean 'values'")]
)
def test_bad_options_are_named(option, words, shell, tmp_path):
    command = "python", "-m", "benchmarks.device", option, "--folder", tmp_path / "out"
    run = shell(*command, "--wheels", tmp_path, cwd=ROOT)
    assert (run.code, words in run.output, "Traceback" in run.output) == (2, True, False)


def test_a_step_that_hangs_or_fails_loses_no_other_and_the_deadline_holds(tmp_path):
    noisy = f"print('x' * {2 * LOG_BYTES}); raise SystemExit('ERROR: no luck')"
    first = [Step("hangs", ["-c", HANG]), Step("fails", ["-c", noisy], good_codes=(0,))]
    first.append(Step("fine", ["-c", "pass"]))
    last, began = Step("last", ["-c", HANG]), time.monotonic()
    run_lanes([first, [last]], tmp_path, began + 10, lambda: False)
    assert time.monotonic() - began < 11
    assert [step.outcome for step in [*first, last]] == ["stopped", "failed", "finished", "stopped"]
    assert first[1].last_words.startswith("no luck")
    assert (tmp_path / "fails.log").stat().st_size < LOG_BYTES + 100
    wait_until(lambda: has_ended(int((tmp_path / "last.log").read_text())))
    run_lanes([[late := Step("late", ["-c", "pass"])]], tmp_path, began, lambda: False)
    assert late.outcome is Outcome.NOT_STARTED


def test_a_report_is_green_only_if_every_test_has_a_sound_result(tmp_path):
    run = Run("2026-01-01T00:00:00", "cuda", emulated=False, device="mock")
    result = Result("gated_norm", "values", "mine", "a", Status.PASS, metrics={"compared": 1})
    tests = [("mine", "gated_norm", "values", case) for case in "ab"]
    survey = Survey(run, [Candidate("mine.py", "mine", why_not="", tests=tests)])

    def report_after(emulated, *results):
        writer = RunWriter(tmp_path, replace(run, emulated=emulated))
        for each in results:
            writer.add(each)
        writer.close(finished=False)
        return DeviceReport(survey, tmp_path, [], [])

    report_after(True, result, replace(result, case="b"))
    short = report_after(False, result)
    assert (short.is_green, "| native | mine | values | 1 |" in short.markdown()) == (False, True)
    whole = report_after(False, replace(result, case="b", status=Status.UNSUPPORTED))
    assert (whole.is_green, whole.differences) == (True, tests[1:])
    assert not DeviceReport(survey, tmp_path, [Step("speed", [])], []).is_green
    compared = [Comparison("a", Agreement.SAME), Comparison("b", Agreement.SKIPPED)]
    assert DeviceReport(survey, tmp_path, [], [], compared).is_green
    compared.append(Comparison("c", Agreement.DIFFERENT, ["add.f32: 1 of 2 differ"]))
    differs = DeviceReport(survey, tmp_path, [], [], compared)
    assert (differs.is_green, "| c | different | add.f32" in differs.markdown()) == (False, True)


def test_a_chip_that_differs_or_faults_loses_no_other_case(on_mock, tmp_path):
    file, changes = tmp_path / "found", "brx.idx>trap; brx.idx,bar.red.and>bar.red.or"
    only = "--only=branch_table|barrier_reductions|named_barriers"
    run = on_mock("python", "-m", "tests.ptx.compare", file, only, MOCK_PTX=changes)
    assert run.code == 0, run.output
    faults, differs, same = instructions.read(file)
    assert faults.details == ["On the chip: cuCtxSynchronize returns CUDA_ERROR_LAUNCH_FAILED"]
    assert "the chip gives 1, the interpreter gives 0, the manual gives 0" in differs.details[0]
    assert (differs.agreement, same.agreement) == (Agreement.DIFFERENT, Agreement.SAME)


@pytest.mark.soak
def test_a_rehearsal_compares_every_instruction(on_mock, tmp_path):
    options = f"--backend torch --op gated_norm --check values --instructions --folder {tmp_path}/a"
    make = "make", "device", f"PYTHON={sys.executable}", f"DEVICE_OPTIONS={options}"
    run = on_mock(*make, cwd=ROOT, PYTHONPYCACHEPREFIX="")
    assert run.code == 0, run.output
    assert f"and the interpreter: {len(RECIPES)} same\n" in run.output


def test_an_archive_that_would_be_too_large_says_what_it_lacks(tmp_path):
    (tmp_path / "report.md").write_text("# Report\n")
    (tmp_path / "small.log").write_text("kept")
    (tmp_path / "large.log").write_bytes(os.urandom(50_000))
    archive(tmp_path, limit=20_000)
    with tarfile.open(tmp_path / ARCHIVE) as tar:
        assert [Path(name).name for name in tar.getnames()] == ["report.md", "small.log"]
        assert b"no room for large.log" in tar.extractfile(tar.getmembers()[0]).read()


def write_wheel(folder, name, version, files=()):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
        for file in files:
            wheel.write(file, file.relative_to(files[0].parent.parent))


def test_only_what_is_missing_or_too_old_is_unpacked_and_the_machines_own_stays(tmp_path):
    with pytest.raises(wheels.CannotPrepare, match=r"lacks acme, .* `make device-wheels"):
        wheels.unpack(tmp_path, tmp_path / "site", {"acme": "acme", "rich": "rich"}, 100)
    pip = Path(importlib.util.find_spec("pip").origin)
    write_wheel(tmp_path, "pip", "1", [pip, *set(pip.parent.rglob("*.*")) - {pip}])
    for name in ("acme", "rich", "loky"):
        write_wheel(tmp_path, name, "999")
    wanted = {"acme": "acme", "rich": "rich>=13", "loky": "loky>=999"}
    assert wheels.unpack(tmp_path, tmp_path / "site", wanted, 100) == ["acme-999", "loky-999"]
    assert (tmp_path / "site/acme-999.dist-info").is_dir()
    assert importlib.metadata.version("loky") != "999"


def test_neither_torch_nor_triton_is_ever_carried():
    assert "pytest" in wheels.requirements()
    assert not {"torch", "triton", "numpy"} & wheels.requirements().keys()
