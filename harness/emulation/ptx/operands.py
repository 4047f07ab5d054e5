"""An instruction with its names resolved, and the kinds of operand that it can have."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.emulation.ptx.syntax import SourcePlace, Symbol


class Lacking(Exception):
    """The interpreter lacks this form of an instruction. That matters only if it is executed."""


@dataclass(eq=False, slots=True)
class Register:
    bits: int
    offset: int = -1  # among a warp's registers, once it has a place there


@dataclass(eq=False)
class Variable:
    declaration: Symbol
    space: str  # Those of a call are in `local` memory, though they are declared as `param`.
    address: int = 0  # within its space, once that is laid out


@dataclass(eq=False)
class Label:
    index: int = 0  # of the instruction that follows it


class Negated(NamedTuple):
    predicate: Register


class Address(NamedTuple):
    base: Any  # a register, a variable or a number
    offset: int = 0
    coordinates: tuple[Any, ...] = ()  # within a tensor map


class Vector(tuple[Any, ...]):
    """`{a, b}`, `a|b` or `(a, b)`."""


# An int is a number or a float's bits. A string is a special register, `_`, or an unknown name.
Operand = Register | Variable | Label | Negated | Address | Vector | int | float | str


class Operation(NamedTuple):
    guard: Register | Negated | None
    opcode: str
    operands: list[Any]
    location: SourcePlace | None


def registers_in(operand: object) -> list[Register]:
    if isinstance(operand, Register):
        return [operand]
    if isinstance(operand, tuple | list):
        return [register for part in operand for register in registers_in(part)]
    return []


class Opcode:
    """The parts of a name such as `add.rn.f32`. A part that no decoder takes is lacking."""

    _TYPE = re.compile(r"pred|[bsuf](8|16|32|64)|[suf]16x2|bf16(x2)?|tf32|e(4m3|5m2)(x2)?")

    def __init__(self, text: str) -> None:
        self.name, *parts = text.replace("shared::cta", "shared").split(".")
        self.types = [part for part in parts if self._TYPE.fullmatch(part)]
        self.modifiers = [part for part in parts if part not in self.types]

    @property
    def type(self) -> str:
        if len(self.types) != 1:
            raise Lacking
        return self.types[0]

    def take(self, *patterns: str) -> str:
        """Remove and return the first modifier that matches, or return ""."""
        for part in self.modifiers:
            if re.fullmatch("|".join(patterns), part):
                self.modifiers.remove(part)
                return part
        return ""

    def need(self, *patterns: str) -> str:
        if not (part := self.take(*patterns)):
            raise Lacking
        return part

    def ignore(self, *patterns: str) -> None:
        while self.take(*patterns):
            pass

    def finish(self) -> None:
        if self.modifiers:
            raise Lacking
