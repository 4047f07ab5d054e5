"""Group a run's failures by their causes, each with its simplest case."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from textwrap import indent

from reports.formats.results import Result, check_order

IN_FULL = 8  # Later causes get only the first two lines of their message.


def causes(results: Sequence[Result]) -> Iterator[str]:
    groups = defaultdict(list)
    for result in results:
        if result.status.fails_run:
            groups[_cause(result)].append(result)
    ordered = sorted(groups.values(), key=lambda group: (min(map(_simplicity, group)), -len(group)))
    for number, group in enumerate(ordered):
        first = min(group, key=_simplicity)
        yield f"{_heading(group)}. The simplest:" if len(group) > 1 else _heading(group)
        yield indent(with_repro(first, is_brief=number >= IN_FULL), "    ") + "\n"


def with_repro(result: Result, is_brief: bool = False) -> str:
    label = f"{result.status}, {result.how_emulated}" if result.emulated else result.status
    brief = "\n".join(result.message.splitlines()[:2])
    how = f"Repro: {result.repro}" if result.repro else f"Case: {result.case}"
    return f"[{label}] {brief if is_brief else result.message}\n{how}"


def _heading(group: list[Result]) -> str:
    counts = Counter(result.check for result in sorted(group, key=_simplicity))
    where = ", ".join(f"{count} in {check}" for check, count in counts.items())
    return f"{group[0].backend} {group[0].op}: {where}".lstrip()


def _simplicity(result: Result) -> tuple[object, ...]:
    return check_order(result.check), len(result.case), result.case


def _cause(result: Result) -> tuple[object, ...]:
    """Failures have one cause if they share a source line, or else a wrong argument."""
    lines = ((x.line.file, x.line.number) for x in result.findings if x.line)
    arguments = ((x.rule, x.argument) for x in result.findings if x.element is not None)
    errors = (x.symptom for x in result.findings if x.rule == "exception")
    where = next(chain(lines, arguments, errors), result.check)
    return result.backend, result.op, result.status, result.kind, where
