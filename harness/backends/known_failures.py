"""Known-failures files. docs/formats.md describes them."""

import tomllib
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import msgspec

from harness.core.case import Case, trait_names
from harness.core.chips import PLATFORMS
from harness.core.errors import BadInput, require_one_of, suggestion
from harness.core.findings import WORDING, Failure, FailureKind, Finding, Severity, in_words
from harness.core.op import Contract
from harness.core.platform import Platform
from harness.core.suites import CHECKS
from reports.formats.textfile import UnreadableFile, read_text

FORMAT = 1
MAX_BYTES = 1 << 20
Strings = str | list[str]

# An entry's `message` may quote a sentence as it was when format 1 was released.
_FORMAT_1_WORDING = WORDING | {
    "refusal/*": "Refusal of a view ({views}) whose contiguous twin is accepted: {error}{at}",
    **dict.fromkeys(["value/zero", "value/infinite"], WORDING["value/*"]),
    "compile/autotuned": "No configuration fits. In the last, ",
    "memory/undefined-lanes": (
        "A masked load with no `other` has undefined lanes, here {poison}{at}"
    ),
    "memory/far": (
        "Rows of `{argument}` from 1 on were sent {rows} rows higher than they are numbered here."
    ),
    "acceptance/distribution": WORDING["acceptance/distribution"].replace("differs", "parts"),
}


class Pattern(msgspec.Struct, forbid_unknown_fields=True):
    """Matches a finding. Each value may use a shell's wildcards, and `a | b` for either."""

    rule: str
    symptom: str = "*"
    argument: str = "*"
    function: str = "*"
    source: str = "*"  # the text of the finding's line
    details: dict[str, str] = {}

    def matches(self, found: Finding) -> bool:
        function, source = (found.line.function, found.line.text) if found.line else ("", "")
        pairs = [(self.rule, found.rule), (self.symptom, found.symptom)]
        pairs += [(self.argument, found.argument), (self.function, function), (self.source, source)]
        pairs += [(text, str(found.details.get(key, ""))) for key, text in self.details.items()]
        return all(_matches(pattern, [value]) for pattern, value in pairs)


class Entry(msgspec.Struct):
    op: Strings
    reason: Annotated[str, msgspec.Meta(pattern=r"\S")]
    checks: Strings = msgspec.field(default_factory=lambda: list(CHECKS))
    platforms: Strings = msgspec.field(default_factory=lambda: list(PLATFORMS))
    emulated: bool | None = None  # only in emulation, only on a device, or both
    compiled: bool | None = None  # only where Triton's kernels run as compiled, as source, or both
    when: Strings = []
    unless: Strings = []
    kind: str = FailureKind.WRONG.value
    findings: list[Pattern] = []  # Every finding of the failure must match one of them.
    clues: list[Pattern] = []  # Each must match some clue or warning.
    message: str = ""
    sometimes: bool = False  # It depends on the values, so a pass does not make the entry stale.
    reachable: bool = False  # A server can meet it, so the report makes it stand out.
    source: str = ""  # the file, and the entry's number in it

    def covers(self, contract: Contract, check: str, platform: Platform, case: Case) -> bool:
        if self.emulated not in (None, platform.on_host):
            return False
        if self.compiled not in (None, platform.runs_compiled_code):
            return False
        pairs = [(contract.name, self.op), (check, self.checks), (platform.name, self.platforms)]
        if not all(name in _listed(names) for name, names in pairs):
            return False
        traits = case.traits(contract)
        wanted = all(_matches(condition, traits) for condition in _listed(self.when))
        return wanted and not any(_matches(condition, traits) for condition in _listed(self.unless))

    def explains(self, failure: Failure) -> bool:
        """Whether it failed as listed. A listed refusal does not excuse a wrong answer."""
        wrong, others = _split(failure)
        return (
            failure.kind == self.kind
            and (not self.findings or all(any(p.matches(x) for p in self.findings) for x in wrong))
            and all(any(map(pattern.matches, others)) for pattern in self.clues)
            and (not self.message or _quotes(self.message, failure))
        )


def explanation(entries: Collection[Entry], failure: Failure) -> list[Entry]:
    """The entries that excuse a failure, or none. A case may meet several listed bugs at once, and
    then each of its findings needs an entry."""
    if whole := next((entry for entry in entries if entry.explains(failure)), None):
        return [whole]
    wrong, others = _split(failure)
    parts = [Failure(each, *others, kind=failure.kind) for each in wrong]
    found = [[entry for entry in entries if entry.explains(part)][:1] for part in parts]
    return [entry for entry in entries if [entry] in found] if all(found) else []


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    format: Any = FORMAT
    failure: list[dict[str, Any]] = []


def read_known_failures(path: Path, contracts: Mapping[str, Contract]) -> list[Entry]:
    try:
        document = msgspec.convert(tomllib.loads(read_text(path, MAX_BYTES)), _Document)
    except UnreadableFile as error:
        raise BadInput(f"known failures: {error}") from None
    except msgspec.ValidationError as error:
        raise BadInput(f"{path}: {error}. Start each entry with [[failure]].") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from None
    if document.format != FORMAT:
        raise BadInput(f"{path}: this release reads format {FORMAT}, not {document.format!r}.")
    tables = enumerate(document.failure, start=1)
    return [_entry(table, f"{path}, entry {number}", contracts) for number, table in tables]


def _entry(table: dict[str, Any], source: str, contracts: Mapping[str, Contract]) -> Entry:
    try:
        for key in table:
            require_one_of([key for key in Entry.__struct_fields__ if key != "source"], key, "key")
        entry = msgspec.convert(table, Entry)
        _require_names_exist(entry, contracts)
    except (BadInput, msgspec.ValidationError) as error:
        raise BadInput(f"{source}: {error}") from None
    return msgspec.structs.replace(entry, reason=" ".join(entry.reason.split()), source=source)


def _require_names_exist(entry: Entry, contracts: Mapping[str, Contract]) -> None:
    """A misspelt name would make the entry match nothing, in silence."""
    rules = dict.fromkeys(name.partition("/")[0] for name in WORDING)
    for names, choices, what in [
        (entry.op, contracts, "operation"),
        (entry.checks, CHECKS, "check"),
        (entry.platforms, PLATFORMS, "platform"),
        (entry.kind, [kind.value for kind in FailureKind], "kind"),
        ([x for p in entry.findings + entry.clues for x in _alternatives(p.rule)], rules, "rule"),
    ]:
        for name in _listed(names):
            require_one_of(choices, name, what)
    ops = _listed(entry.op)
    traits = [name for op in ops for name in trait_names(contracts[op])]
    for condition in _listed(entry.when) + _listed(entry.unless):
        for pattern in _alternatives(condition):
            without_value = "".join(pattern.partition("=")[:2])
            if not _matches(without_value, traits):
                guess = suggestion(without_value, traits)
                raise BadInput(f"no case of {' or '.join(ops)} can match {pattern!r}.{guess}")


def _split(failure: Failure) -> tuple[list[Finding], list[Finding]]:
    """What is wrong, and the clues and warnings beside it."""
    wrong = [each for each in failure.findings if each.severity is Severity.FAILURE]
    return wrong, [each for each in failure.findings if each not in wrong]


def _quotes(text: str, failure: Failure) -> bool:
    return text in str(failure) or text in in_words(failure.findings, _FORMAT_1_WORDING)


def _listed(value: Strings) -> list[str]:
    return [value] if isinstance(value, str) else value


def _alternatives(pattern: str) -> list[str]:
    return [each.strip() for each in pattern.split("|")]


def _matches(pattern: str, values: Collection[str]) -> bool:
    return any(fnmatchcase(value, each) for each in _alternatives(pattern) for value in values)
