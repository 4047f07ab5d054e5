"""Every planted fault is caught by the check that is meant for it, for the expected reason."""

import pytest

from harness.checks import CHECKS
from harness.faults import FAULTS

pytest.importorskip("triton")


@pytest.mark.parametrize("check", CHECKS)
def test_check_catches_its_faults(check, pytest_suites, request):
    faults = [fault for fault in FAULTS.values() if fault.check == check]
    assert faults
    run = pytest_suites(
        *("--platform=rocm", "--emulate", f"--check={check}", f"--seed={request.config.option.seed}"),
        *(f"--backend=harness.faults:{fault.name}" for fault in faults),
    )
    assert run.code == 1
    assert {result["status"] for result in run.results} <= {"pass", "fail"}
    failures = [result for result in run.results if result["status"] == "fail"]
    # An exception would mean that the edit broke the code, not that the check saw the fault.
    assert not [result for result in failures if result["kind"] == "exception"]
    escaped = [
        fault.name
        for fault in faults
        if not any(r["backend"] == fault.name and fault.symptom in r["message"] for r in failures)
    ]
    assert not escaped
