"""Search shapes, layouts and padding together, and shrink a failure to its smallest case."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import hypothesis
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from harness.case import ALL, Case
from harness.errors import Failure, Unsupported
from harness.op import Op
from harness.probes.layouts import LAYOUTS
from harness.probes.poison import POISONS
from harness.subject import Subject

# Shrinking stops after about this many. A count, not a time, so that a seed gives one answer.
SHRINKS = 120


def any_case(op: Op[Any]) -> st.SearchStrategy[Case]:
    views = [
        (name, key)
        for key, layout in LAYOUTS.items()
        for name, argument in op.arguments.items()
        if layout.fits(argument) and not layout.fused
    ]
    view = st.sampled_from([*views, *((ALL, key) for key in LAYOUTS)])
    return st.builds(
        Case,
        op.cases.strategy,
        views=st.lists(view, max_size=3, unique_by=lambda pair: pair[0]).map(tuple),
        poison=st.sampled_from([None, *POISONS]),
        guards=st.booleans(),
    )


@dataclass(frozen=True)
class Search:
    """Stands in a check's list of cases for all those that Hypothesis will draw."""

    examples: int
    seed: int = 0
    id = "search"

    def run(
        self,
        subject: Subject,
        check: Callable[[Case], None],
        is_known: Callable[[Case, Failure], bool],
    ) -> tuple[Case | None, Failure | None]:
        """The smallest new failure, or else the first known one. Raises if all are declined."""
        tried: dict[Case, Failure | Unsupported | None] = {}
        new: dict[Case, Case] = {}  # from a drawn case to the one that was run, and failed

        def attempt(case: Case) -> Failure | Unsupported | None:
            # A device that has faulted fails whatever comes next.
            if (
                case not in tried
                and len(tried) < 2 * self.examples + SHRINKS
                and subject.platform.answers()
            ):
                tried[case] = _attempt(subject, check, case)
            return tried.get(case)

        def fails(drawn: Case) -> bool:
            case = replace(drawn, seed=self.seed)
            if isinstance(attempt(case), Unsupported):
                case = case.at_model_sizes(subject.op)
            if isinstance(outcome := attempt(case), Failure) and not is_known(case, outcome):
                new[drawn] = case
            return drawn in new

        settings = hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=self.examples,
            phases=[Phase.generate, Phase.shrink],
            database=None,
            deadline=None,
            derandomize=False,
        )
        try:
            found = hypothesis.find(
                any_case(subject.op), fails, settings=settings, random=Random(self.seed)
            )
            worst: Case | None = new[found]
        except NoSuchExample:
            worst = next((case for case in tried if isinstance(tried[case], Failure)), None)
        declined = [outcome for outcome in tried.values() if isinstance(outcome, Unsupported)]
        subject.metrics.update(examples=len(tried), declined=len(declined))
        if len(declined) == len(tried):
            raise declined[0]
        failure = tried[worst] if worst else None
        return worst, failure if isinstance(failure, Failure) else None


def _attempt(
    subject: Subject, check: Callable[[Case], None], case: Case
) -> Failure | Unsupported | None:
    subject.fresh()  # Otherwise a failure could depend on earlier cases, and its repro would pass.
    try:
        check(case)
    except (Failure, Unsupported) as outcome:
        return outcome
    return None
