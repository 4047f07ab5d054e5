"""Every planted fault is caught by the check that is meant for it, for the expected reason."""

import importlib
from dataclasses import replace
from functools import partial

import pytest

from harness.checks import CHECKS
from harness.faults import FAULTS
from harness.judge import Job, judge
from harness.ops import TESTED

pytest.importorskip("triton")


def test_every_check_has_a_fault():
    assert {fault.check for fault in FAULTS.values()} == set(CHECKS)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_fault_is_caught(fault, plan, request):
    run = plan("--platform=rocm", "--emulate", f"--backend=harness.faults:{fault.name}")
    check = getattr(importlib.import_module(f"suites.test_{fault.check}"), f"test_{fault.check}")
    op = TESTED["worker" if fault.check == "acceptance" else fault.shows_in or fault.op]
    cases = check.cases(op, "quick")
    if fault.check == "speed":  # Emulation times nothing.
        check = partial(check, benchmark=None)
    for case in cases:
        seeded = replace(case, seed=request.config.option.seed)
        result = judge(Job(run, fault.name, op, fault.check, seeded), check)
        # An exception would mean that the edit broke the code, not that the check saw the fault.
        assert result.status in ("pass", "fail", "unsupported"), result.message
        assert result.kind != "exception", result.message
        if result.status == "fail" and fault.symptom in result.message:
            return
    pytest.fail(f"{fault.check} did not fail with {fault.symptom!r}")
