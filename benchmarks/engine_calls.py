"""Does each adapter call a kernel as its engine does? And which views does an engine really send?

`python -m benchmarks.engine_calls vllm rocm`. It serves a few scenarios, runs the adapters'
`values` check, and prints what the engine passed to a kernel that the adapters never did.
"""

import sys
from contextlib import suppress
from dataclasses import replace

from harness.checks.serving import scenarios
from harness.core.case import Case
from harness.core.errors import Unsupported
from harness.core.findings import Failure
from harness.core.suites import PROJECT
from harness.engines.serving.calls import Calls, recording_calls
from harness.engines.serving.cases import SERVER
from harness.engines.serving.checkpoints import ServedPair
from harness.engines.serving.subject import ServerSubject
from harness.engines.serving.workload import requests_of
from harness.faults.detection import plan_of
from harness.judging.check import load_check
from harness.judging.job import jobs_of

ADAPTERS = {"vllm": ["vllm", "vllm-v2"], "sglang": ["sglang", "sglang-fp8"]}
SCENARIOS = [
    *(scenarios.TRAFFIC, scenarios.MASKED, scenarios.IN_FP8),
    *(replace(each, pair="kimi", dtype="bf16") for each in (scenarios.CHUNKED, scenarios.BUCKETS)),
    replace(scenarios.SHORT, **scenarios.V4),
]


def by_the_engine(engine: str, platform: str) -> Calls:
    plan, calls = plan_of([f"--platform={platform}", "--emulate", f"--engine={engine}"]), Calls()
    (loaded,) = plan.backends.values()
    for params in SCENARIOS:
        subject, case = ServerSubject(SERVER, loaded.backend, plan.platform), Case(params)
        with suppress(Unsupported, Failure):  # The suites report those.
            (trace,) = subject.serve(
                case, ServedPair.of(params, subject.platform), requests_of(case)
            )
            calls = {
                k: calls.get(k, set()) | trace.calls.get(k, set()) for k in calls | trace.calls
            }
    return calls


def by_the_adapters(engine: str, platform: str) -> Calls:
    backends = [*ADAPTERS[engine], PROJECT / "examples" / "vendors" / f"more_{engine}.py"]
    plan = plan_of([f"--platform={platform}", "--emulate", *(f"--backend={x}" for x in backends)])
    calls = Calls()
    with recording_calls(calls):
        for job in jobs_of(plan, load_check("values")):
            job.run()
    return calls


def main(engine: str, platform: str) -> None:
    sent, tested = by_the_engine(engine, platform), by_the_adapters(engine, platform)
    for kernel in sorted(sent.keys() & tested.keys()):
        print(kernel, *(f"\n    {trait}" for trait in sorted(sent[kernel] - tested[kernel])))
    print("Only in the engine:", *(x.rpartition(".")[2] for x in sorted(sent.keys() - tested)))
    print("Only in the adapters:", *(x.rpartition(".")[2] for x in sorted(tested.keys() - sent)))
    both = len(sent.keys() & tested.keys())
    print(f"The engine launched {len(sent)} kernels, and the adapters reach {both}. Emulated.")


if __name__ == "__main__":
    main(*sys.argv[1:])
