"""Find the device, the backends that load on it, and the tests that each should run.

The file is written again after each backend, so that one that hangs loses only those after it.
"""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from harness.core.errors import BadInput, require_one_of
from harness.core.findings import Failure
from harness.judging.options import add_options
from harness.runtime.isolation import Isolated
from harness.runtime.watchdog import SECONDS_ON_HOST
from reports.formats.results import Run

Test = tuple[str, str, str, str]  # backend, operation, check and case


@dataclass
class Candidate:
    spec: str
    name: str = ""
    why_not: str = "the survey was stopped before it had loaded"  # empty if it runs
    is_absent: bool = False  # it is not installed, or is for another platform
    can_emulate: bool = True
    tests: list[Test] = field(default_factory=list)


@dataclass
class Survey:
    run: Run
    backends: list[Candidate]


def main(file: Path, options: Namespace) -> None:
    with Isolated(SECONDS_ON_HOST) as process:
        survey = process.call(_machine, options)
        for number, candidate in enumerate(survey.backends):
            _write(file, survey)
            try:
                survey.backends[number] = process.call(_load, candidate.spec, options)
            except (BadInput, Failure) as error:
                candidate.why_not = str(error)
        _write(file, survey)


def _write(file: Path, survey: Survey) -> None:
    (partial := file.with_suffix(".new")).write_bytes(msgspec.json.encode(survey))
    partial.replace(file)


def _machine(options: Namespace) -> Survey:
    # Imported late, so that only the isolated process pays for torch.
    from harness.backends.loader import BUILT_IN, named_backends
    from harness.core.platform import choose
    from harness.judging.plan import CONTRACTS
    from harness.judging.provenance import describe_run

    # Any other backend may declare operations of its own.
    for name in options.op if BUILT_IN.keys() >= set(options.backend) else ():
        require_one_of(CONTRACTS, name, "operation")
    if (platform := choose(options.platform, None)).on_host:
        raise BadInput(f"{sys.executable} finds no device. Is its torch a build for this one?")
    specs = dict.fromkeys(options.backend or named_backends())
    return Survey(describe_run(platform, options.seed), list(map(Candidate, specs)))


def _load(spec: str, options: Namespace) -> Candidate:
    from harness.backends.loader import BUILT_IN, load
    from harness.core.errors import Unavailable
    from harness.core.platform import choose
    from harness.judging.check import load_check
    from harness.judging.job import jobs_of
    from harness.judging.plan import contracts_of, make_plan

    platform = choose(options.platform, None, require_device=True).name
    try:
        loaded = load(spec, platform)
    except Unavailable as error:
        return Candidate(spec, why_not=str(error), is_absent=not options.backend)
    implemented = loaded.backend.implementations
    has = {name for name, x in contracts_of(loaded).items() if x.is_run_by(implemented)}
    if options.op and has.isdisjoint(options.op):
        return Candidate(spec, why_not="it has none of the chosen operations", is_absent=True)
    plan = make_plan(Namespace(**vars(options) | {"backend": [spec], "require_device": True}))
    jobs = (job for check in plan.checks for job in jobs_of(plan, load_check(check)))
    return Candidate(
        loaded.spec,
        loaded.backend.name,
        why_not="",
        can_emulate=not (spec in BUILT_IN and platform in BUILT_IN[spec].needs_device_on),
        tests=[(job.backend, job.contract.name, job.check.name, job.case.id) for job in jobs],
    )


def command() -> None:
    parser = ArgumentParser()
    parser.add_argument("file", type=Path)
    add_options(parser.add_argument)
    options = parser.parse_args()
    try:
        main(options.file, options)
    except (BadInput, Failure) as error:
        sys.exit(f"ERROR: {error}")
