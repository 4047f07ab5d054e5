"""How many of the faults in engines would a gate on the accepted length have seen?

`python -m benchmarks.length_gate [FAULT...]`. The engines' nightly tests serve a fixed batch, and
fail if the accepted length falls below a floor. Here the floor is 95% of the unedited engine's.
"""

import sys
from dataclasses import replace
from functools import cache

from harness.checks.serving.transcript import transcript
from harness.core.case import Case
from harness.core.findings import Failure
from harness.engines.serving.cases import SERVER, ServingParams
from harness.engines.serving.checkpoints import ServedPair
from harness.engines.serving.subject import ServerSubject
from harness.engines.serving.workload import requests_of
from harness.faults.detection import IN_ENGINES, edited_engine, plan_of
from harness.faults.engine_fault import EngineFault

FLOOR, REQUESTS, NEW_TOKENS = 0.95, 16, 24


def nightly_batch(fault: EngineFault) -> ServingParams:
    """Greedy requests, on an engine that has the settings in which the fault shows."""
    own = Case.parse(fault.case, SERVER).params if fault.case else SERVER.typical
    assert isinstance(own, ServingParams)
    kept = ("pair", "variant", "dtype", "cache", "ranks", "overlap")
    batch = ServingParams(
        prompts=(12, 16, 21, 27), new=(NEW_TOKENS,), copies=REQUESTS // 4, sampling="greedy",
        batch=REQUESTS, graphs=(REQUESTS,) if own.graphs else (),
    )  # fmt: skip
    return replace(batch, **{name: getattr(own, name) for name in kept})


def accepted_length(options: list[str], params: ServingParams) -> float:
    """0 if the engine fails, which the gate would see too."""
    plan, case = plan_of(options), Case(params)
    (loaded,) = plan.backends.values()
    subject, requests = ServerSubject(SERVER, loaded.backend, plan.platform), requests_of(case)
    try:
        trace = subject.serve(case, ServedPair.of(params, subject.platform), requests)[0]
        drafted = [x.round for x in transcript(trace.rounds, requests) if x.round.drafts]
    except Failure:
        return 0
    return sum(len(r.committed) for r in drafted) / len(drafted)


@cache
def unedited_length(engine: str, platform: str, params: ServingParams) -> float:
    return accepted_length([f"--platform={platform}", "--emulate", f"--engine={engine}"], params)


def main(names: list[str]) -> None:
    faults, seen = [IN_ENGINES[name] for name in names or IN_ENGINES], 0
    batches = {fault.name: nightly_batch(fault) for fault in faults}
    usual = {x.name: unedited_length(x.engine, x.platform, batches[x.name]) for x in faults}
    for fault in faults:
        with edited_engine(fault) as options:
            length = accepted_length(options, batches[fault.name])
        seen += (is_seen := length < FLOOR * usual[fault.name])
        verdict = "seen" if is_seen else "missed"
        print(f"{fault.name:48} {length:.2f} of {usual[fault.name]:.2f}  {verdict}", flush=True)
    print(f"The gate sees {seen} of {len(faults)}, emulated.")


if __name__ == "__main__":
    main(sys.argv[1:])
