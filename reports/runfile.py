"""Run files: JSON Lines, written a line at a time so that a killed run keeps its results."""

import json
import math
import secrets
import typing
from dataclasses import MISSING, asdict, dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar

from reports.results import Result, Run, Status
from reports.textfile import UnreadableFile, read_text

FORMAT = 1
MAX_BYTES = 256 << 20

Record = TypeVar("Record", Run, Result)
# Each field's type, in a form that `isinstance` takes.
_TYPES: dict[type, dict[str, Any]] = {
    kind: {
        name: hint if isinstance(hint, UnionType) else typing.get_origin(hint) or hint
        for name, hint in typing.get_type_hints(kind).items()
    }
    for kind in (Run, Result)
}


class RunWriter:
    def __init__(self, folder: Path, run: Run) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stamp = f"{datetime.fromisoformat(run.time):%Y%m%d-%H%M%S}"
        self.path = folder / f"{stamp}-{run.platform}-{secrets.token_hex(3)}.jsonl"
        self._file = self.path.open("x", encoding="utf-8")
        self._write({"type": "run", "format": FORMAT, **asdict(run)})

    def add(self, result: Result) -> None:
        # JSON has no NaN or infinity.
        metrics = {name: x if math.isfinite(x) else None for name, x in result.metrics.items()}
        self._write({"type": "result", **asdict(result), "metrics": metrics})

    def close(self, finished: bool) -> None:
        if finished:
            self._write({"type": "end"})
        self._file.close()

    def _write(self, record: dict[str, Any]) -> None:
        print(json.dumps(record), file=self._file, flush=True)


@dataclass
class RunFile:
    path: Path
    run: Run
    started: datetime
    results: list[Result] = field(default_factory=list)
    finished: bool = False
    damage: list[str] = field(default_factory=list)  # the lines that could not be read


def read_run(path: Path) -> RunFile:
    """Raises `UnreadableFile` for a bad first line. Later bad lines are listed and passed over."""
    lines = enumerate(read_text(path, MAX_BYTES).split("\n"), start=1)
    filled = [(number, line) for number, line in lines if line.strip()]
    try:
        stored = _read_header(path, filled[0][1] if filled else "")
    except ValueError as error:
        raise UnreadableFile(f"{path}: {error}") from None
    for number, line in filled[1:]:
        try:
            record = _object(line)
            if record.get("type") == "result":
                stored.results.append(_build(Result, record))
            elif record.get("type") == "end":
                stored.finished = True
            elif record.get("type") == "run":
                raise UnreadableFile(f"{path}: line {number} starts a second run. Split the file.")
            else:
                raise ValueError(f"unknown type {record.get('type')!r}")
        except ValueError as error:
            stored.damage.append(f"line {number}: {error}")
    return stored


def _read_header(path: Path, line: str) -> RunFile:
    try:
        header = _object(line)
    except ValueError:
        header = {}
    if header.get("type") != "run":
        raise ValueError('not a run file, which starts with {"type": "run", ...}')
    if header.get("format") != FORMAT:
        raise ValueError(f"format {header.get('format')!r}, and this release reads only {FORMAT}")
    run = _build(Run, header)
    started = datetime.fromisoformat(run.time)
    return RunFile(path, run, started if started.tzinfo else started.replace(tzinfo=UTC))


def _object(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("not JSON") from None
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    return record


def _build(kind: type[Record], record: dict[str, Any]) -> Record:
    """Keys that this release does not know are passed over, so that later ones can add some."""
    values: dict[str, Any] = {}
    for f in fields(kind):
        value, allowed = record.get(f.name), _TYPES[kind][f.name]
        if value is None:
            if f.default is MISSING and f.default_factory is MISSING:
                raise ValueError(f"{f.name} is missing")
        elif allowed is Status:
            values[f.name] = Status(value)
        elif allowed is int and isinstance(value, float) and value.is_integer():
            values[f.name] = int(value)  # as tools that rewrite JSON may leave it
        elif isinstance(value, allowed):
            values[f.name] = value
        else:
            raise ValueError(f"{f.name} cannot be a {type(value).__name__}")
    return kind(**values)
