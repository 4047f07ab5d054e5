"""What a run records. docs/formats.md describes each field."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from reports.formats.findings import Finding, Severity

_CHECKS = (
    *("values", "strides", "padding", "guards", "offsets", "steps", "replay", "rebind"),
    *("pairs", "promises", "parallel", "distribution", "acceptance"),
    *("copies", "compile", "fuzz", "speed"),
)


def check_order(check: str) -> tuple[int, str]:
    """A sort key: the built-in checks from simplest to most thorough, then any others by name."""
    return _CHECKS.index(check) if check in _CHECKS else len(_CHECKS), check


class Status(StrEnum):
    """The most urgent comes first."""

    CRASH = "crash"
    TIMEOUT = "timeout"
    FAIL = "fail"
    ERROR = "error"
    KNOWN = "known"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"
    UNSUPPORTED = "unsupported"

    @property
    def fails_run(self) -> bool:
        return self in (Status.CRASH, Status.TIMEOUT, Status.FAIL, Status.ERROR)

    @property
    def is_sound(self) -> bool:
        """Whether nothing was found wrong, so that any metrics count."""
        return self in (Status.PASS, Status.INCONCLUSIVE, Status.UNSUPPORTED)


# Each status has a sign, so that a reader need not tell colours apart.
SIGNS = dict(zip(Status, "✕✕✕!◆?✓–", strict=True))


@dataclass(frozen=True)
class Result:
    op: str
    check: str
    backend: str
    case: str
    status: Status
    message: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    repro: str = ""
    kind: str | None = None  # the kind of failure, such as `wrong` or `refusal`
    kernels: list[str] = field(default_factory=list)  # those that were launched
    emulated: bool = False
    findings: list[Finding] = field(default_factory=list)  # the data behind `message`
    reachable: bool = False  # for a known failure: whether its entry says that a server can meet it
    interpreters: list[str] = field(default_factory=list)  # that ran its kernels: `source`, `ptx`

    @property
    def how_emulated(self) -> str:
        """Such as "emulated from PTX", or "" for a native result."""
        names = " and ".join(name.replace("ptx", "PTX") for name in self.interpreters)
        return "emulated" * self.emulated + f" from {names}" * bool(names)

    @property
    def passed_with_warning(self) -> bool:
        warned = any(finding.severity is Severity.WARNING for finding in self.findings)
        return self.status is Status.PASS and warned


def tally(results: Iterable[Result]) -> dict[Status, int]:
    """Count the results by status, worst first."""
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in Status if counts[status]}


def share_run(results: Collection[Result]) -> float:
    """The share of these results whose case the backend ran."""
    return sum(result.status is not Status.UNSUPPORTED for result in results) / len(results)


@dataclass(frozen=True)
class Run:
    time: str  # ISO 8601
    platform: str
    emulated: bool
    arch: str = ""
    device: str = ""
    commit: str | None = None
    versions: dict[str, Any] = field(default_factory=dict)  # by package. Other tools write numbers
    level: str = "quick"
    seed: int = 0
    shard: str | None = None
    partial: bool = False  # whether some cases were left out, other than by the shard
    # The selection that was asked for, to tell a test that is gone from one that was not selected.
    backends: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)  # empty for all
    edits: str = ""  # a checksum of the changes that were not committed, if there were any
    commit_time: int | None = None  # in seconds since 1970
    compiled: bool = False  # whether Triton's kernels were emulated as compiled, and not as source
