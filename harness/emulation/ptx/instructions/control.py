"""Branches, exits, barriers, and what does nothing here. Their handlers are in core/control.h."""

from typing import Any

from harness.emulation.ptx.instructions.decoding import Decoded, Encoder
from harness.emulation.ptx.operands import Lacking, Negated, Opcode

# Instructions run one at a time, in order, and with no caches.
_NEEDLESS = (
    *("prefetch", "prefetchu", "createpolicy", "applypriority"),
    *("griddepcontrol", "setmaxnreg", "pmevent"),
)
_REDUCTIONS = ("", "popc", "and", "or")


def nothing(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    opcode.ignore(".*")
    return Decoded("nothing")


def fence(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    orders_threads = not opcode.take("proxy", "mbarrier_init")
    opcode.ignore(".*")
    return Decoded("fence" if orders_threads else "nothing")


def nanosleep(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    return Decoded("sleep_briefly")


def branch(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    opcode.ignore("uni")
    return Decoded("branch", [operands[0].index], moves_lanes=True)


def branch_by_table(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    opcode.ignore("idx", "uni")
    index, labels = operands
    fields = [encode.register(index), len(labels), *(label.index for label in labels)]
    return Decoded("branch_by_table", fields, moves_lanes=True)


def end(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    opcode.ignore("uni")
    return Decoded("trap" if opcode.name == "trap" else "exit_lanes", moves_lanes=True)


def barrier(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    opcode.ignore("cta", "aligned")
    if opcode.take("warp") and opcode.need("sync"):
        return Decoded("warp_barrier", members=encode.register(operands[0]))
    kind, vote = opcode.need("sync", "arrive", "red"), [0, 0, 0, 0]
    if kind == "red":
        result, *operands, given = operands
        predicate = given.predicate if isinstance(given, Negated) else given
        vote = [_REDUCTIONS.index(opcode.need(*_REDUCTIONS)), encode.register(result)]
        vote += [encode.register(predicate, "pred"), -isinstance(given, Negated)]
    if len(operands) > 2:
        raise Lacking
    fields = [*map(encode.register, [*operands, 0][:2]), *vote]
    if kind == "arrive":
        return Decoded("barrier_arrive", fields, encode.all_lanes)
    return Decoded("barrier_sync", fields, moves_lanes=True)


DECODERS = {
    **dict.fromkeys(_NEEDLESS, nothing),
    **dict.fromkeys(["ret", "exit", "trap"], end),
    **dict.fromkeys(["bar", "barrier"], barrier),
    **dict.fromkeys(["fence", "membar"], fence),
    "nanosleep": nanosleep,
    "bra": branch,
    "brx": branch_by_table,
}
