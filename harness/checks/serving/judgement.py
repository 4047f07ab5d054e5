"""Serve one case with a whole engine, and apply every rule to its trace."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from harness.checks.acceptance.rate_test import RateTest
from harness.checks.serving import decisions, draws
from harness.checks.serving.stages import DRAFT_LOGITS, Comparison, Stage, in_order
from harness.checks.serving.transcript import PlacedRound, transcript
from harness.core.case import Case
from harness.core.errors import Inconclusive
from harness.core.findings import Failure, Finding, finding
from harness.engines.serving.cases import ServingParams
from harness.engines.serving.checkpoints import ServedPair
from harness.engines.serving.subject import ServerSubject
from harness.engines.serving.trace import Trace
from harness.engines.serving.workload import ScheduledRequest, requests_of

WEAKEST = 0.1  # the largest bias that a case with many copies may be unable to show


@dataclass(frozen=True)
class Served:
    params: ServingParams
    trace: Trace
    rounds: list[PlacedRound]
    stages: dict[str, Stage]
    rate_tests: dict[tuple[str, str], RateTest]

    def findings(self) -> list[Finding]:
        p, stages = self.params, self.stages
        drafts = decisions.wrong_drafts(stages[DRAFT_LOGITS], p) if DRAFT_LOGITS in stages else []
        kept = decisions.before_the_end(self.rounds, p.longest)
        decided = (x for x in kept if x.round.committed and x.round.logits[0].isfinite().all())
        verdicts = (found for x in decided for found in decisions.wrong_verdicts(x, p))
        by_step = [*in_order(stages), *_first_of_each(drafts), *_first_of_each(verdicts)]
        return [
            *sorted(by_step, key=lambda found: found.details["step"]),
            *_first_of_each(decisions.wrong_outputs(self.rounds, self.trace, p.longest)),
            *decisions.wrong_counters(self.rounds, self.trace, p),
            *draws.biased_draws(self.rate_tests),
        ]

    def events(self) -> Counter[str]:
        """How often each thing that a scenario may be about really happened."""
        rounds = [x.round for x in self.rounds]
        drafted, kinds = [r for r in rounds if r.draft_states is not None], defaultdict(set)
        for r in rounds:
            kinds[r.step].add(bool(r.drafts))
        counts = {
            "drafted round": len(drafted),
            "round with all accepted": sum(r.accepted == len(r.drafts) for r in drafted),
            "round with none accepted": sum(r.accepted == 0 for r in drafted),
            "mixed batch": sum(len(each) == 2 for each in kinds.values()),
            "chunked prompt": sum(not r.committed for r in rounds),
        }
        return self.trace.events + Counter(counts)

    def require_scenario_happened(self) -> None:
        """A pass must not rest on a preemption, say, that never came."""
        p, events = self.params, self.events()
        wanted = {
            "drafted round": True,
            "chunked prompt": p.chunk,
            "prefix hit": p.shared,
            "preemption": p.pool,
            "graph replay": p.graphs,
        }
        if missing := [
            name for name, is_wanted in wanted.items() if is_wanted and not events[name]
        ]:
            raise Inconclusive(f"Nothing was wrong, but there was no {' and no '.join(missing)}.")
        test = self.rate_tests.get(draws.LIKELIEST)
        if p.copies > 1 and test and test.shift_shown > WEAKEST:
            needed = test.rounds_to_show(WEAKEST)
            raise Inconclusive(f"To show a bias of {WEAKEST} would take {needed} tokens.")


def serve_and_compare(
    subject: ServerSubject, case: Case, requests: list[ScheduledRequest]
) -> Served:
    """Raises `Failure` only if the engine cannot finish, or if its trace makes no sense."""
    params = case.params
    assert isinstance(params, ServingParams)
    pair = ServedPair.of(params, subject.platform)
    trace, *others = subject.serve(case, pair, requests)
    if any(other.outputs != trace.outputs for other in others):
        outputs = [each.outputs for each in (trace, *others)]
        raise Failure(finding("ranks/differ", "outputs", values=str(outputs)))
    return compare(trace, pair, requests, subject.platform.arch)


def compare(trace: Trace, pair: ServedPair, requests: list[ScheduledRequest], arch: str) -> Served:
    rounds, params = transcript(trace.rounds, requests), pair.params
    stages = Comparison(pair, rounds, arch).stages() if rounds else {}
    kept = decisions.before_the_end(rounds, params.longest)
    return Served(params, trace, rounds, stages, draws.rate_tests(kept, params))


def judge(subject: ServerSubject, case: Case) -> Served:
    """Raises `Failure`."""
    served = serve_and_compare(subject, case, requests_of(case))
    subject.metrics.update(_metrics(served))
    if findings := served.findings():
        # Dozens of an engine's loads leave lanes undefined, which can only explain a NaN.
        has_nan = any(each.symptom == "nan" for each in findings)
        clues = [x for x in served.trace.remarks if has_nan or x.symptom != "undefined-lanes"]
        raise Failure(*findings, *clues)
    happened = ", ".join(f"{count} × {name}" for name, count in served.events().items())
    subject.remark(finding("engine/events", events=happened or "nothing"))
    return served


def _metrics(served: Served) -> Iterator[tuple[str, float]]:
    stages = served.stages.values()
    yield "compared", sum(stage.got[stage.is_seen].numel() for stage in stages)
    yield "error", min(max((float(stage.errors.max()) for stage in stages), default=0), 1e9)
    if drafted := [x.round for x in served.rounds if x.round.draft_states is not None]:
        yield "paired_rounds", len(drafted)
        yield "committed_per_round", sum(len(r.committed) for r in drafted) / len(drafted)
    if test := served.rate_tests.get(draws.LIKELIEST):
        yield from {"draws": test.drafts, "bias_shown": test.shift_shown}.items()


def _first_of_each(findings: Iterable[Finding]) -> Sequence[Finding]:
    first: dict[str, Finding] = {}
    for found in findings:
        first.setdefault(found.symptom, found)
    return list(first.values())
