"""vLLM as a whole. CI serves a part, and `make soak` every scenario."""

from copy import deepcopy
from dataclasses import replace
from importlib.util import find_spec

import pytest

from harness.checks.serving.judgement import compare, serve_and_compare
from harness.checks.serving.scenarios import SHORT
from harness.core.case import Case
from harness.core.findings import Failure
from harness.engines.serving.checkpoints import ServedPair
from harness.engines.serving.process import stop_engines
from harness.engines.serving.workload import requests_of
from harness.judging.check import load_check
from harness.judging.job import jobs_of

pytestmark = [
    pytest.mark.vendor,
    pytest.mark.skipif(not find_spec("vllm"), reason="needs `make vendors`"),
]


def with_round(trace, **changes):
    """Change the last round of request 0, which is greedy."""
    n = max(n for n, each in enumerate(trace.rounds) if each.request == 0)
    old = trace.rounds[n]
    trace.rounds[n] = replace(old, **{key: change(old) for key, change in changes.items()})


def other(token):
    return (token + 1) % 31


TAMPERING = {
    "round/wrong": lambda t: with_round(t, draft_states=lambda r: 1.01 * r.draft_states),
    "round/nan": lambda t: with_round(t, states=lambda r: r.states * float("nan")),
    "round/input": lambda t: with_round(t, start=lambda r: r.start + 1),
    "round/not-greedy": lambda t: with_round(
        t, committed=lambda r: [*r.committed[:-1], other(r.committed[-1])]
    ),
    "round/committed": lambda t: with_round(t, committed=lambda r: [other(r.drafts[0]), 0]),
    "round/draft": lambda t: with_round(t, tokens=lambda r: [*r.tokens[:-1], other(r.tokens[-1])]),
    "engine/output": lambda t: t.outputs[0].pop(),
    "engine/counter": lambda t: setattr(t, "counters", replace(t.counters, rounds=0)),
}


def test_a_right_trace_passes_and_each_change_to_it_is_named(plan):
    case = Case(replace(SHORT, pair="kimi"))
    options = plan("--platform=rocm", "--emulate", "--engine=vllm", f"--case={case.id}")
    (job,) = jobs_of(options, load_check("serving"))
    subject, requests = job.start(), requests_of(case)
    served = serve_and_compare(subject, case, requests)
    stop_engines()
    assert served.findings() == []
    assert "concat_and_cache_mla_grouped" in subject.replaced
    assert any("kda" in kernel for kernel in served.trace.calls)
    pair = ServedPair.of(case.params, subject.platform)
    for name, tamper in TAMPERING.items():
        tamper(trace := deepcopy(served.trace))
        try:
            findings = compare(trace, pair, requests, "gfx942").findings()
        except Failure as failure:
            findings = failure.findings
        assert name in [f"{each.rule}/{each.symptom}" for each in findings]


@pytest.mark.soak
def test_a_sweep_sets_the_engine_beside_the_oracle(shell):
    options = ["--draft-length", "1,7", "--sequences", 8, "--new-tokens", 24]
    done = shell(
        "harness", "sweep", "--platform", "rocm", "--emulate", "--engine", "vllm", *options
    )
    assert done.code == 0, done.output
    short, short_oracle, long, long_oracle = (result["metrics"] for result in done.results)
    assert short["accepted_length.high"] < long["accepted_length.low"]
    for own, oracle in [(short, short_oracle), (long, long_oracle)]:
        assert own["accepted_length.low"] < oracle["accepted_length.high"]
        assert oracle["accepted_length.low"] < own["accepted_length.high"]
