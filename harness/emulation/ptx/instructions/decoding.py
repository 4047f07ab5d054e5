"""What every decoder is given, and what it returns."""

import struct
from dataclasses import dataclass, field
from typing import Any

from harness.emulation.ptx.interface import ALL_LANES, NONE, SPACES, SPECIAL_REGISTERS, WARP
from harness.emulation.ptx.lanes import Formula, Handler
from harness.emulation.ptx.operands import Address, Lacking, Negated, Register, Variable, Vector
from harness.emulation.ptx.registers import RegisterFile
from harness.emulation.ptx.syntax import bits_of

_LANES = range(WARP)
# The special registers that are the same in every warp. A cluster has one block.
_FIXED: dict[str, int | tuple[int, ...]] = {
    "WARP_SZ": WARP,
    "%laneid": tuple(_LANES),
    "%lanemask_eq": tuple(1 << n for n in _LANES),
    "%lanemask_lt": tuple((1 << n) - 1 for n in _LANES),
    "%lanemask_le": tuple((2 << n) - 1 for n in _LANES),
    "%lanemask_ge": tuple(ALL_LANES >> n << n for n in _LANES),
    "%lanemask_gt": tuple(ALL_LANES >> n + 1 << n + 1 for n in _LANES),
    "%cluster_ctarank": 0,
    "%cluster_nctarank": 1,
}


@dataclass
class Decoded:
    handler: str | Handler  # A string names one of the core's.
    operands: list[Any] = field(default_factory=list)  # numbers, or a `Handler` for its address
    members: int = NONE  # the register with the mask of lanes that must get here together
    moves_lanes: bool = False
    shared_bytes: int = 16  # the least that one lane may touch there
    global_base: object = None  # the register that its address in global memory is based on
    writes_global: bool = False


class Encoder:
    """Turns operands into the numbers that handlers take."""

    def __init__(self, registers: RegisterFile) -> None:
        self.registers = registers
        self.zero = registers.constant(0, is_wide=True)
        self.all_lanes = registers.constant(ALL_LANES)

    def register(self, operand: object, type_: str = "b32") -> int:
        """Where an operand's value is, or goes."""
        if isinstance(operand, Register):
            if operand.bits > 64:
                raise Lacking
            return operand.offset
        if operand == "_":
            return self.registers.scratch()
        if operand in SPECIAL_REGISTERS:
            return SPECIAL_REGISTERS.index(operand) * 4 * WARP
        value = _FIXED.get(operand) if isinstance(operand, str) else operand
        if isinstance(value, Variable):
            value = value.address
        elif isinstance(value, float):
            code = {16: "<e", 32: "<f"}.get(bits_of(type_), "<d")
            value = int.from_bytes(struct.pack(code, value), "little")
        elif type_ == "pred" and isinstance(value, int):
            value &= 1
        if type(value) not in (int, tuple):
            raise Lacking
        assert isinstance(value, int | tuple)
        return self.registers.constant(value, bits_of(type_) > 32)

    def address(self, operand: Address, space: str) -> list[int]:
        """The core's `Address`."""
        base = operand.base
        if isinstance(base, Variable):
            space = base.space.replace("const", "global")
        is_wide = not isinstance(base, Register) or base.bits > 32
        return [SPACES.index(space), self.register(base, "b64"), is_wide, operand.offset]

    def apply(
        self, formula: Formula, operands: list[Any], compiled_in: slice = slice(0)
    ) -> Decoded:
        """`compiled_in`: the operands that are worth a handler of their own if they are numbers."""
        flat = flattened(operands)
        types = formula.outputs + formula.inputs
        if len(flat) != len(types):
            raise Lacking
        kinds: list[str | int] = [_kind(x, type_) for x, type_ in zip(flat, types, strict=True)]
        for n in range(len(flat))[compiled_in]:
            kinds[n] = flat[n] if isinstance(flat[n], int) else kinds[n]
        places = [
            self.register(x.predicate if isinstance(x, Negated) else x, type_)
            for x, type_ in zip(flat, types, strict=True)
        ]
        return Decoded(Handler(formula, tuple(kinds)), places)


def parts_of(operand: object) -> list[Any]:
    return list(operand) if isinstance(operand, Vector) else [operand]


def flattened(operands: list[Any]) -> list[Any]:
    return [part for operand in operands for part in parts_of(operand)]


def _kind(operand: object, type_: str) -> str:
    if isinstance(operand, Negated):
        return "!"
    bits = operand.bits if isinstance(operand, Register) else bits_of(type_)
    return "u64" if bits > 32 and operand not in SPECIAL_REGISTERS else "u32"
