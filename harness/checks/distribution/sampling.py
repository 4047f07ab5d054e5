"""Run an experiment in growing batches, until it has its draws or has used its share of work."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness.checks.distribution.tally import Tally, draws_to_show, smallest_bias
from harness.core.errors import BadInput
from harness.core.experiment import Experiment
from harness.core.findings import Failure, Finding, finding
from harness.core.op import Draw, Problem
from harness.runtime.call import Call
from harness.runtime.session import Session

# Under 1e-6 for a run of up to 1,000 such results. One result divides it among its tallies, and
# among the batches after which it could have stopped.
FALSE_ALARM, MOST_TALLIES, MOST_BATCHES = 1e-9, 64, 256
PER_TALLY = FALSE_ALARM / MOST_TALLIES / MOST_BATCHES
CONCLUSIVE = 0.1  # A result that could not have shown this total variation is inconclusive.
MOST_SHARE = 1.5  # of the experiment's budget, for a case that needs it to be conclusive
# The PTX interpreter is fast enough to insist on these, for small requests and for large ones.
COMPILED_BIASES, COMPILED_MOST_SHARE, SMALL_REQUEST = (0.01, 0.05), 30, 1000  # elements
FIRST_BATCH, LARGEST_BATCH = 8, 2**22  # requests of each kind, and elements
LONGEST_CALL = 3  # estimated seconds, so that a busy machine stays far inside the timeout
# Each element of the first batches is judged as in `values`. Later ones are only counted.
JUDGED_BATCHES = 3
BATCH_AXES = ("request", "sequence")
# What torch takes on the host, in the units of `Checker.effort`.
SECONDS_PER_OPERATOR, SECONDS_PER_ELEMENT = 3e-5, 2e-8


@dataclass
class Sampling:
    bias: float  # the total variation that it aims to detect
    share: float  # of the experiment's budget
    tallies: dict[str, Tally] = field(default_factory=dict)

    @property
    def draws_wanted(self) -> int:
        return draws_to_show(self.bias, PER_TALLY)

    @property
    def draws(self) -> int:
        return min(tally.draws for tally in self.tallies.values() if tally.first.headline)

    @property
    def bias_shown(self) -> float:
        return smallest_bias(self.draws, PER_TALLY)

    def findings(self) -> list[Finding]:
        assert len(self.tallies) <= MOST_TALLIES
        return [found for tally in self.tallies.values() if (found := tally.bias(PER_TALLY))]

    def script(self, session: Session) -> Iterator[Call]:
        if session.op.experiment is None:
            raise BadInput(f"{session.op.name} samples nothing.")
        draw = Draw(session.case.generator(), first_slot=0)
        experiment = session.op.experiment(session.case.params, draw)
        self.tallies.clear()
        must_show, most_share = CONCLUSIVE, MOST_SHARE
        if session.platform.compiled:
            must_show = COMPILED_BIASES[experiment.size > SMALL_REQUEST]
            most_share = COMPILED_MOST_SHARE
        # Consecutive, as engines often make them, and with high bits in use.
        first_seed, each, done, spent = 2**40 + draw.below(2**30), FIRST_BATCH, 0, 0.0
        for batch in range(MOST_BATCHES):
            seeds = first_seed + done * experiment.kinds + torch.arange(each * experiment.kinds)
            before = session.effort
            call = _call(session, experiment, seeds, judged=batch < JUDGED_BATCHES)
            if batch < JUDGED_BATCHES:
                yield call
            if batch == 0:
                _require_repeats(session, experiment, call)
            self._count(experiment, call)
            cost = session.effort - before + SECONDS_PER_OPERATOR * call.traffic.operators
            cost += SECONDS_PER_ELEMENT * experiment.size * len(seeds)
            done, spent = done + each, spent + cost
            affordable = int(each * (self.share * experiment.seconds - spent) / cost)
            # An inconclusive result is worth little, so a case may overspend to avoid one.
            lacking = draws_to_show(must_show, PER_TALLY) - done
            if spent + lacking * cost / each <= max(self.share, most_share) * experiment.seconds:
                affordable = max(affordable, lacking)
            largest = LARGEST_BATCH // (experiment.size * experiment.kinds)
            largest = min(largest, int(each * LONGEST_CALL / cost))
            each = min(8 * each, affordable, max(largest, 1), self.draws_wanted - done)
            if each <= 0:
                return

    def _count(self, experiment: Experiment, call: Call) -> None:
        for observation in experiment.observe(call.problem.args, call.after.views()):
            self.tallies.setdefault(observation.name, Tally(observation)).add(observation)


def _call(session: Session, experiment: Experiment, seeds: Tensor, judged: bool) -> Call:
    problem = experiment.problem(
        seeds, lambda op, args: session.consult(op, args, f"In {op.name}:")
    )
    if not judged:
        problem.defined = {}
    return next(session.call(session.step_of(problem), f"In a batch of {len(seeds)}:"))


def _require_repeats(session: Session, experiment: Experiment, call: Call) -> None:
    """A request's draws depend on its seed, and not on its position in the batch."""
    args = call.problem.args
    per_request = [name for name, a in session.op.tensors(args).items() if a.axes[0] in BATCH_AXES]
    reversed_ = Problem(args | {name: args[name].flip(0) for name in per_request})
    again = next(session.call(session.step_of(reversed_))).after.views()
    restored = again | {name: again[name].flip(0) for name in per_request}
    both = (experiment.observe(args, got) for got in (call.after.views(), restored))
    for first, second in zip(*both, strict=True):
        if not torch.equal(first.cells, second.cells):
            raise Failure(finding("distribution/not-repeatable", statistic=first.name))
