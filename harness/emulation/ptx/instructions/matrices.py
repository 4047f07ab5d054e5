"""`mma` and `wgmma`. Their handlers are in core/matrices.h."""

import re
from typing import Any

from harness.emulation.ptx.instructions.decoding import Decoded, Encoder, parts_of
from harness.emulation.ptx.operands import Lacking, Opcode, Vector

_ELEMENTS = ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8", "f32", "s32", "f64")
_EMPTY_MEETING = [0] * 6  # as core/control.h has it, with no reduction


def _shape_and_types(opcode: Opcode) -> tuple[list[int], list[int]]:
    shape = [int(size) for size in re.findall(r"\d+", opcode.need(r"m\d+n\d+k\d+"))]
    opcode.ignore("sync", "aligned")
    if len(opcode.types) < 3 or not set(opcode.types) <= set(_ELEMENTS):
        raise Lacking
    return shape, [_ELEMENTS.index(type_) for type_ in opcode.types[:3]]


def _padded(encode: Encoder, operand: object, length: int, type_: str = "b32") -> list[int]:
    registers = [encode.register(each, type_) for each in parts_of(operand)]
    return registers + [0] * (length - len(registers))


def mma(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    (rows, _, depth), types = _shape_and_types(opcode)
    is_voltas = rows == 8 and opcode.types[1] == "f16"  # It has a layout of its own.
    if is_voltas or opcode.types[0] != opcode.types[-1] or len(operands) != 4:
        raise Lacking
    opcode.ignore("row", "col", "rn")
    fields = [*types, rows, depth, bool(opcode.take("satfinite"))]
    fields += [len(parts_of(each)) for each in operands[1:3]]
    for operand, length in zip(operands, (4, 8, 4, 4), strict=True):
        fields += _padded(encode, operand, length, opcode.types[0])
    return Decoded("mma", fields, encode.all_lanes)


def wgmma(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    """The product is ready at once, so a warp waits only for the rest of its warpgroup."""
    opcode.ignore("sync", "aligned")
    kind = opcode.need("mma_async", "wait_group", "fence", "commit_group")
    if kind == "wait_group":
        return Decoded("wait_for_warpgroup", _EMPTY_MEETING, moves_lanes=True)
    if kind != "mma_async":
        return Decoded("nothing")
    (_, columns, _), types = _shape_and_types(opcode)
    saturates = bool(opcode.take("satfinite"))
    opcode.finish()  # A sparse one has other operands.
    d, a, b, accumulates, *settings = operands
    sign_a, sign_b, *transposes = settings or (1, 1)
    is_in_registers = isinstance(a, Vector)
    fields = [*types, columns, saturates, sign_a * sign_b]
    fields += [*[0, 0, *transposes][-2:], is_in_registers]
    fields += _padded(encode, a, 4, "b32" if is_in_registers else "b64")
    fields += [encode.register(b, "b64"), encode.register(accumulates, "pred"), encode.zero]
    return Decoded("wgmma", [*fields, *map(encode.register, d)], encode.all_lanes)


DECODERS = {"mma": mma, "wgmma": wgmma}
