"""Every finding that a check can report, and its wording. Nothing parses these sentences.

A finding's name is `rule/symptom`. Where the symptoms are open-ended, the name has a `*`.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any

from reports.formats.findings import Finding, Severity, SourceLine

_WRONG = (
    "{argument}{element} is {got}, expected {expected}\n    {count} of {total} elements are wrong"
)
_CHANGED = "{argument}{element} changed from {before} to {after}, but "
_COUNT = "\n    {count} elements changed{only}"
_PROGRAM = "\n    program {program} at {line}"
_WARP = "\n    program {program}, warp {warp} at {line}"
_WARPS = (
    "\n    warp {warp} of program {program} {access} it at {line}"
    "\n    warp {other_warp} {other_access} it at {other_line}"
)
_ROUND = "Request {request}, round {round} (step {step}, anchor at position {anchor}): "
_ROUNDS = "\n    {count} of {total} rounds differ in it"
_FILTERED = "token {token} in row {row}, which has {probability:.3g} among {live} live tokens"
_DIRECT = "Declared direct={direct}, but "

_FAILURES = {
    "value/*": _WRONG + "{only}",
    "value/unwritten": _WRONG + "; never written{only}",
    "value/zero": _WRONG + "; all zero{only}",
    "value/infinite": _WRONG + "; all infinite{only}",
    "value/nan": _WRONG + "; all NaN{only}",
    "value/returned": "The kernel returns {got}, and the reference returns {expected}.",
    "value/not-close": "{count} elements of {argument} are not close.",
    "value/not-repeatable": (
        "{argument}{element} is {got}, but was {first} in an earlier call on the same inputs\n"
        "    {count} of {total} elements differ{only}"
    ),
    "stray-write/input": _CHANGED + "it is an input" + _COUNT,
    "stray-write/state": _CHANGED + "no live sequence writes there" + _COUNT,
    "stray-write/outside": "{count} elements outside `{argument}` changed: {where}",
    "stray-write/replaced": (
        "{count} elements of the old `{argument}` changed after it was replaced"
    ),
    "stray-write/wrapped": (
        "{count} elements changed beside the rows of `{argument}`, or where their offsets wrap "
        "around to in 32 bits: the first is at offset {offset}"
    ),
    "memory/outside": "A kernel {access} outside `{argument}`: {where}" + _PROGRAM,
    "memory/read-only": "A kernel writes to `{argument}`, which is read-only" + _PROGRAM,
    "memory/no-tensor": "A kernel {access} address {address:#x}, where no tensor is" + _PROGRAM,
    "memory/misaligned": (
        "A kernel {access} {size} bytes of `{argument}` at once, from an address that is {excess} "
        "past a multiple of {size}" + _WARP
    ),
    "memory/outside-space": (
        "A kernel {access} outside its {argument}: at byte {offset}, of {size}" + _WARP
    ),
    "shared/race": "Two warps use byte {offset} of shared memory with no barrier between:" + _WARPS,
    "shared/in-flight": (
        "Byte {offset} of shared memory is used with no wait for the copy that fills it:" + _WARPS
    ),
    "shared/no-mbarrier": "Nothing has initialised the mbarrier at byte {offset}" + _WARP,
    "kernel/trap": "A kernel traps, as a failed assertion does" + _WARP,
    "kernel/stuck": "A kernel waits for ever at `{instruction}`, for threads that never come"
    + _WARP,
    "kernel/launch": "The chip refuses to launch {argument}: {reason}{at}",
    "memory/operator": "The operator {argument} is sent an index outside a tensor: {error}",
    "memory/stale-pointer": "The operator {argument} is sent an address where no tensor is.",
    "memory/freed": (
        "The graph points to {tensor} that has been freed or moved since the capture{at}"
    ),
    "exception/*": "{error}{at}",
    "refusal/*": (
        "Raised on a non-contiguous view ({views}). The same data works when contiguous.\n"
        "{error}{at}"
    ),
    "copy/operator": _DIRECT + "it copies `{argument}`, with aten.{operator}.",
    "copy/allocation": _DIRECT + "it allocates {extra} bytes more than for contiguous inputs.",
    "compile/rejected": "For {arch}, the compiler rejects {kernel}{at}\n{error}",
    "compile/shared-memory": (
        "{arch} has {limit} bytes of shared memory, but {needed} are needed by {kernel}{at}"
    ),
    "compile/threads": "{arch} has {limit} threads, but {needed} are needed by {kernel}{at}",
    "compile/crash": "The compiler crashed: {error}",
    "ranks/differ": "The ranks differ in `{argument}`: {values}",
    "ranks/crash": "Another rank died: {error}",
    "distribution/biased": (
        "{statistic} is {outcomes} in {count} of {draws} draws: {rate:.4f}, expected {expected:.4f}"
    ),
    "distribution/not-repeatable": (
        "Equal seeds do not repeat: {statistic} changes when the requests are reversed."
    ),
    "acceptance/distribution": (
        "The {argument}'s distribution first differs from the oracle's in round {round}, at "
        "position {position} (request {request}, {committed} tokens committed)\n"
        "    total variation {variation:.3f}, allowed {allowed:.2g}; "
        "token {token} has {got:.4f}, expected {expected:.4f}"
    ),
    "acceptance/expected-rate": (
        "A draft's expected acceptance is {rate:.3f}, and the oracle's {expected:.3f} on the same "
        "contexts. The margin is {allowed:.2g}."
    ),
    "acceptance/sampled-rate": (
        "{drafts} accepted in {count} of {total} cases: {rate:.3f}, where p and q give "
        "{expected:.3f}."
    ),
    "acceptance/count": "The verifier committed {count} tokens in a round of {drafts} drafts.",
    "acceptance/token": "Token {token} was drawn, from a vocabulary of {vocabulary}.",
    "round/wrong": (
        _ROUND + "row {row} of {argument} is off by {distance:.2g} of its norm, "
        "allowed {allowed:.2g}" + _ROUNDS
    ),
    "round/nan": _ROUND + "row {row} of {argument} has NaN" + _ROUNDS,
    "round/input": (
        _ROUND + "the target reads {got} from position {start} on, where the request has {expected}"
    ),
    "round/draft": _ROUND + "greedy draft {draft} is {got}, expected {expected}",
    "round/committed": _ROUND + "it commits {got}, but the drafts were {drafts}",
    "round/not-greedy": _ROUND + "greedy token {row} is {got}, expected {expected}",
    "round/impossible": _ROUND + "token {row} is {got}, which the target gives no probability",
    "round/dropped": _ROUND + "top-k and top-p drop " + _FILTERED,
    "round/kept": _ROUND + "top-k and top-p keep " + _FILTERED,
    "round/rejected": _ROUND + "draft {draft}, token {token}, had to be accepted and was not",
    "engine/output": "Request {request} gives out {got}, but its rounds give {expected}.",
    "engine/counter": "The engine's count of {argument} is {got}, expected {expected}.",
    "engine/free-page": "The engine writes to page {page} of its cache, which no request owns.",
    "engine/stuck": "After {steps} steps, request {request} still makes no progress.",
    "process/crash": "The process died: {cause}{at}",
    "process/timeout": "No answer within {limit}. If it is only slow, raise --timeout.{at}",
    "process/hang": "No answer within {limit} s. If it is only slow, use a smaller example.{at}",
    "process/device-lost": "The device stopped answering this process.",
    "known-failure/stale": "This passes, so its known failure is stale. Remove or narrow {entry}.",
}
_WARNINGS = {
    "memory/outside-view": "Warning: a kernel loads outside `{argument}`: {where}{at}",
    "ingest/caveat": "{text}",
}
_CLUES = {
    "memory/race": (
        "Two programs share an element of `{argument}`:\n    program {program} {access} it at "
        "{line}\n    program {other_program} {other_access} it at {other_line}"
    ),
    "memory/warp-race": (
        "Two warps share an element of `{argument}` with no barrier between:" + _WARPS
    ),
    "kernel/idle-lane": "A shuffle reads a lane that is not running, or is not in the mask{at}",
    "shared/unwritten": (
        "A kernel {access} byte {offset} of shared memory before anything has written it{at}"
    ),
    "memory/undefined-lanes": (
        "A masked load with no `other` leaves lanes undefined. They were filled with {poison}{at}"
    ),
    "memory/far": (
        "The rows of `{argument}` from 1 on lie past 2³¹ elements: {rows} rows higher than they "
        "are numbered here. A 32-bit offset has probably overflowed."
    ),
    "memory/far-stride": (
        "The last rows of `{argument}` lie past 2³¹ elements. A 32-bit offset has probably "
        "overflowed."
    ),
    "refusal/undeclared": "If it needs that layout, declare so with implements(..., requires=...).",
    "call/returned": "The backend returned a value. Only what it writes in place counts.",
    "compile/autotuned": "None of the autotuner's configurations fits. That was the last one.",
    "ranks/tables": "{op} gave rank {rank} {argument} {got}, not {expected}",
    "acceptance/rounds": "{count} of {total} rounds differ.",
}
_NOTES = {
    "fallback/case": "Run at {changes}, since the backend declined the case: {reason}",
    "fallback/chip": "Run at {changes}, since {reason}.",
    "fallback/missing": "Fell back to the reference's {op}, since the backend has none.",
    "fallback/declined": "Fell back to torch's {op}, since the backend declined it: {reason}",
    "fallback/kernel": "This {op} is a fallback of the engine's. A server runs {usual}.",
    "engine/replaced": "Compiled operators that torch replaced, and that were not tested: {names}.",
    "engine/events": "It came to {events}.",
    "call/empty": "There was nothing to compute. {count} elements were checked for stray writes.",
    "distribution/power": "{draws} draws could have shown a total variation of {bias:.2g}.",
    "acceptance/power": (
        "{rounds} paired rounds agree. {drafts} drafts could have shown a sampled rate {bias:.2g} "
        "from its expectation."
    ),
}
WORDING = _FAILURES | _WARNINGS | _CLUES | _NOTES
_SEVERITIES = {
    name: severity
    for severity, names in zip(Severity, (_FAILURES, _WARNINGS, _CLUES, _NOTES), strict=True)
    for name in names
}


class FailureKind(StrEnum):
    WRONG = "wrong"  # a wrong result or a stray access, with no exception
    REFUSAL = "refusal"  # it raised on a view, and accepts the same values when contiguous
    EXCEPTION = "exception"
    COPY = "copy"  # it copied a layout that it declared direct
    CAPTURE = "capture"  # it runs eagerly, but cannot be captured in a graph
    COMPILE = "compile"  # a kernel does not compile for the chip, or does not fit it


class Failure(Exception):
    """A backend broke a rule. `when` says in which call of the case, if there are several."""

    def __init__(
        self, *findings: Finding, kind: FailureKind = FailureKind.WRONG, when: str = ""
    ) -> None:
        super().__init__(*findings)
        self.findings, self.kind, self.when = findings, kind, when

    def __str__(self) -> str:
        return f"{self.when}\n{in_words(self.findings)}".strip()


def finding(
    name: str,
    argument: str = "",
    *,
    element: tuple[int, ...] | None = None,
    line: SourceLine | None = None,
    **details: Any,
) -> Finding:
    rule, symptom = name.split("/")
    severity = _SEVERITIES.get(name) or _SEVERITIES[f"{rule}/*"]
    return Finding(rule, symptom, argument, element, line, severity, details)


def in_words(findings: Iterable[Finding], wording: Mapping[str, str] = WORDING) -> str:
    return "\n".join(_sentence(each, wording) for each in findings)


def _sentence(found: Finding, wording: Mapping[str, str]) -> str:
    template = wording.get(f"{found.rule}/{found.symptom}") or wording[f"{found.rule}/*"]
    only = found.details.get("only", {})
    fields = {
        "argument": found.argument,
        "element": list(found.element or ()),
        "line": found.line,
        "at": f"\n    at {found.line}" if found.line else "",
        "only": "".join(f"; only {axis} {positions}" for axis, positions in only.items()),
    }
    return template.format_map(found.details | fields)
