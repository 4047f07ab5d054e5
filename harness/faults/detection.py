"""Try the checks on one planted fault, at `quick`, on emulated gfx942 or else sm_90."""

import importlib.util
import inspect
import shlex
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from harness.core.errors import BadInput
from harness.core.suites import PROJECT
from harness.engines.serving.cases import SERVER
from harness.engines.serving.process import stop_engines
from harness.faults import COMPILED, FAULTS
from harness.faults.baseline import assert_close, usual_inputs
from harness.faults.engine_fault import EngineFault
from harness.faults.fault import Fault, LoaderFault
from harness.faults.in_sglang import FAULTS as IN_SGLANG
from harness.faults.in_vllm import FAULTS as IN_VLLM
from harness.faults.loader_faults import LOADER_FAULTS
from harness.judging.check import Check, load_check
from harness.judging.job import jobs_of
from harness.judging.options import add_options
from harness.judging.plan import Plan, make_plan
from harness.runtime.processes import die_with_parent
from reports.formats.faults import BASELINE, PREFIX
from reports.formats.results import Result, Status

PLANTED: dict[str, Fault | LoaderFault] = {
    **FAULTS,
    **{fault.name: fault for fault in LOADER_FAULTS},
}
IN_ENGINES = {fault.name: fault for fault in [*IN_VLLM, *IN_SGLANG]}
CASE = "planted"
PYTEST_FAILED = 1
# A check's result is that of the case whose status comes first here.
_ORDER = [Status.ERROR, Status.FAIL, Status.PASS, Status.INCONCLUSIVE, Status.UNSUPPORTED]


def try_fault(
    name: str, seed: int, every_check: bool = False, baseline: bool = True
) -> list[Result]:
    """A result for each check, which is a failure if the check caught the fault.

    A process has one interpreter for Triton, so it cannot try both `COMPILED` and other faults.
    """
    if name in IN_ENGINES:
        return [_in_an_engine(IN_ENGINES[name], seed)]
    fault = (PLANTED | COMPILED)[name]
    if isinstance(fault, LoaderFault):
        return [_in_tests(fault)]
    where = ["--platform=cuda", "--compiled"] if name in COMPILED else ["--platform=rocm"]
    try:
        plan = plan_of([*where, "--emulate", f"--backend=harness.faults:{name}", f"--seed={seed}"])
    except BadInput:
        if (why := fault.why_it_cannot_run()) is None:
            raise
        return [Result(fault.op, fault.check, PREFIX + name, CASE, Status.UNSUPPORTED, why)]
    checks = dict.fromkeys([fault.check, *[BASELINE] * baseline, *plan.checks * every_check])
    results = filter(None, (_first_catch(plan, fault, _check(name)) for name in checks))
    label: dict[str, Any] = {"op": fault.op, "backend": PREFIX + name, "case": CASE, "metrics": {}}
    return [replace(x, **label, repro=x.repro * (x.check != BASELINE)) for x in results]


def plan_of(words: list[str]) -> Plan:
    add_options((parser := ArgumentParser()).add_argument)
    return make_plan(parser.parse_args(words))


@contextmanager
def edited_engine(fault: EngineFault) -> Iterator[list[str]]:
    """The options that choose the engine with that fault."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            fault.lay_over_package(Path(folder))
        except (LookupError, OSError) as error:
            raise BadInput(f"{fault.name} needs the version of `make vendors`: {error}") from None
        words = [f"--platform={fault.platform}", "--emulate", f"--engine={fault.engine}"]
        try:
            yield [*words, f"--engine-source={folder}"]
        finally:
            stop_engines()


def _in_an_engine(fault: EngineFault, seed: int) -> Result:
    name = PREFIX + fault.name
    if importlib.util.find_spec(fault.engine) is None:
        why = "They need `make vendors`."
        return Result(SERVER.name, fault.check, name, CASE, Status.UNSUPPORTED, why)
    chosen = f"--case={fault.case}" if fault.case else "--level=full"
    with edited_engine(fault) as words:
        plan = plan_of([*words, chosen, f"--seed={seed}"])
        (job,) = jobs_of(plan, _check(fault.check))
        result = _as_expected(job.run(), fault.message)
    repro = f"harness faults {fault.name} --seed {seed}"
    return replace(result, backend=name, case=CASE, metrics={}, repro=repro)


def _as_expected(result: Result, message: str) -> Result:
    """An edit that merely breaks the code would fail too, and prove nothing."""
    if result.status is not Status.FAIL or message in result.message:
        return result
    why = f"It fails, but never with {message!r}:\n{result.message}"
    return replace(result, status=Status.ERROR, message=why)


def _first_catch(plan: Plan, fault: Fault, check: Check) -> Result | None:
    """None if the check has no case for the operation."""
    is_meant = check.name == fault.check
    op = (is_meant and fault.shows_in) or fault.op
    plan = replace(
        plan, options=Namespace(**vars(plan.options) | {"op": [op], "check": [check.name]})
    )
    # Emulation times nothing, so it needs none of pytest's fixtures.
    fixtures = dict.fromkeys(list(inspect.signature(check.function).parameters)[2:])
    results = []
    for job in jobs_of(plan, check):
        results.append(result := job.run(**fixtures))
        if result.status is Status.FAIL and (not is_meant or fault.message in result.message):
            return result
    worst = min(results, key=lambda result: _ORDER.index(result.status), default=None)
    if worst and worst.status is Status.FAIL:
        return _as_expected(worst, fault.message)
    return worst if not worst or worst.status.fails_run else replace(worst, message="", findings=[])


@cache
def _check(name: str) -> Check:
    return Check(name, assert_close, usual_inputs) if name == BASELINE else load_check(name)


def _in_tests(fault: LoaderFault) -> Result:
    command = [sys.executable, "-m", "harness.faults", fault.name]
    result = Result(fault.op, "tests", PREFIX + fault.name, CASE, Status.UNSUPPORTED)
    if not (PROJECT / fault.test.partition("::")[0]).exists():
        return replace(result, message="It needs a checkout, which has tests/.")
    done = subprocess.run(
        command, cwd=PROJECT, capture_output=True, text=True, preexec_fn=die_with_parent
    )
    status = {0: Status.PASS, PYTEST_FAILED: Status.FAIL}.get(done.returncode, Status.ERROR)
    if status is Status.FAIL and f"FAILED {fault.test}" not in done.stdout:
        status = Status.ERROR
    output, repro = (
        (done.stdout + done.stderr)[-2000:].strip(),
        shlex.join(["python", *command[1:]]),
    )
    return replace(result, status=status, message=output, repro=repro)
