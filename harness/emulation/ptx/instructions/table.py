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
from harness.emulation.ptx.operands import Lacking, Opcode, Operation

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
    "selp": arithmetic.selp,
    "slct": arithmetic.slct,
    "set": arithmetic.set_,
    "cvt": conversions.cvt,
    "cvta": conversions.cvta,
    "isspacep": conversions.isspacep,
    "activemask": lambda opcode: Formula(("b32",), (), "d = lanes"),
}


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
    formula = _formula(text, *(len(parts_of(each)) for each in operands[:2]))
    # With its lanes known, a shuffle is a few of the host's own.
    decoded = encode.apply(formula, operands, slice(-3, -1) if name == "shfl" else slice(0))
    if name in across_lanes.FORMULAS:
        decoded.members = decoded.operands[-1]
    return decoded


@cache
def _formula(text: str, results: int = 1, sources: int = 1) -> Formula:
    opcode = Opcode(text)
    if opcode.name in across_lanes.FORMULAS and opcode.need("sync"):
        formula = across_lanes.FORMULAS[opcode.name](opcode, results)
    elif opcode.name == "mov":
        formula = arithmetic.move(opcode.type, results, sources)
    elif opcode.name == "setp":
        formula = arithmetic.setp(opcode, results)
    elif opcode.name in FORMULAS:
        formula = FORMULAS[opcode.name](opcode)
    else:
        raise Lacking
    opcode.finish()
    return formula
