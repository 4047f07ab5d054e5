"""From an instruction's name to its decoder."""

from collections.abc import Callable
from functools import cache
from typing import Any

from harness.emulation.ptx.instructions import (
    across_lanes,
    arithmetic,
    control,
    conversions,
    copies,
    matrices,
    transfers,
)
from harness.emulation.ptx.instructions.decoding import Decoded, Encoder, parts_of
from harness.emulation.ptx.lanes import Formula
from harness.emulation.ptx.operands import Lacking, Opcode, Operation, Register

DECODERS: dict[str, Callable[[Encoder, Opcode, list[Any]], Decoded]] = {
    **control.DECODERS,
    **transfers.DECODERS,
    **copies.DECODERS,
    **matrices.DECODERS,
}
FORMULAS: dict[str, Callable[[Opcode], Formula]] = {
    **dict.fromkeys(arithmetic.NAMES, arithmetic.arithmetic),
    "copysign": arithmetic.copysign,
    "testp": arithmetic.testp,
    "dp4a": arithmetic.dp4a,
    "dp2a": arithmetic.dp2a,
    "selp": arithmetic.selp,
    "slct": arithmetic.slct,
    "set": arithmetic.set_,
    "cvt": conversions.cvt,
    "cvta": conversions.cvta,
    "isspacep": conversions.isspacep,
    "activemask": lambda opcode: Formula(("b32",), (), "d = lanes"),
}
_WITH_CARRY = ("addc", "subc", "madc")
NAMES = {*DECODERS, *FORMULAS, *across_lanes.FORMULAS, *_WITH_CARRY, "mov", "setp"}


def decode(encode: Encoder, operation: Operation) -> Decoded:
    try:
        return _decode(encode, operation.opcode, operation.operands)
    except Lacking:
        return Decoded("lacking", moves_lanes=True)


def _decode(encode: Encoder, text: str, operands: list[Any]) -> Decoded:
    name = text.partition(".")[0]
    if name in DECODERS:
        decoded = DECODERS[name](encode, opcode := Opcode(text), operands)
        opcode.finish()
        return decoded
    if text == "mov.u64" and operands[1] == "%globaltimer":
        return Decoded("read_timer", [encode.register(operands[0])])
    formula = _formula(text, *(len(parts_of(each)) for each in operands[:2]))
    if _uses_carry(text):
        flag = Register(1, encode.registers.scratch("carry"))
        operands = [operands[0], flag, *operands[1:], flag]
    # With its lanes known, a shuffle is a few of the host's own.
    decoded = encode.apply(formula, operands, slice(-3, None) if name == "shfl" else slice(0))
    if name in across_lanes.FORMULAS:
        decoded.members = decoded.operands[-1]
    return decoded


def _uses_carry(text: str) -> bool:
    return text.startswith(_WITH_CARRY) or ".cc." in text


@cache
def _formula(text: str, results: int = 1, sources: int = 1) -> Formula:
    opcode = Opcode(text)
    if opcode.name not in NAMES:
        raise Lacking
    if _uses_carry(text):
        formula = arithmetic.with_carry(opcode)
    elif opcode.name in across_lanes.FORMULAS and opcode.need("sync"):
        formula = across_lanes.FORMULAS[opcode.name](opcode, results)
    elif opcode.name == "mov":
        formula = arithmetic.move(opcode.type, results, sources)
    elif opcode.name == "setp":
        formula = arithmetic.setp(opcode, results)
    else:
        formula = FORMULAS[opcode.name](opcode)
    opcode.finish()
    return formula
