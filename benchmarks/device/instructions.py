"""What tests/ptx/compare.py finds, when it runs PTX on both the chip and the interpreter."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import msgspec

FILE = "instructions.ndjson"  # in the visit's folder


class Agreement(StrEnum):
    SAME = "same"
    DIFFERENT = "different"
    ERROR = "error"
    SKIPPED = "not for this chip"


@dataclass
class Comparison:
    case: str
    agreement: Agreement
    details: list[str] = field(default_factory=list)  # one for each difference, or the error


def append(file: Path, comparison: Comparison) -> None:
    with file.open("ab") as lines:
        lines.write(msgspec.json.encode(comparison) + b"\n")


def read(file: Path) -> list[Comparison]:
    """A last line that was cut short is left out."""
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    return [msgspec.json.decode(line, type=Comparison) for line in lines]
