"""After a cache is replaced, the new one is used, and the old one is never touched again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from harness.call import Call
from harness.case import ALL, Case
from harness.op import Draw, Op
from harness.plugin.collector import for_each
from harness.rules import stray_changes, wrong_values
from harness.session import Session
from harness.subject import Subject


def replacements(op: Op[Any], level: str) -> Iterator[Case]:
    params = replace(op.cases.graphs[0], steps=3)
    pools = op.pools(next(op.problems(params, Draw(torch.Generator(), first_slot=0))).args)
    return (Case(params, rebind=name) for name in [ALL] * (len(pools) > 1) + pools)


def rebound(session: Session) -> Iterator[Call]:
    replaced = session.case.rebind or ALL
    for step in session.steps():
        if step.number == 2:
            session.replace(replaced)
        when = f"At step {step.number}, with {replaced} replaced:" if step.number > 1 else ""
        if not session.implementation.capturable:
            yield from session.call(step, when)
            continue
        if not session.fits_graph(step):
            yield from session.capture(step, when)
        yield session.replay(step, f"{when} In a replay:".strip())


@for_each(replacements)
def test_rebind(subject: Subject, case: Case) -> None:
    subject.run(case, rebound).forbid(stray_changes, wrong_values)
