"""Shuffles, votes and reductions within a warp. The last input is the mask of member lanes."""

from harness.emulation.ptx.lanes import Formula
from harness.emulation.ptx.operands import Lacking, Opcode

# The lane to read, and whether it is in range. `c` has the segments' mask and their last lane.
_SOURCES = {
    "up": ("lane - delta", "from >= bound"),
    "down": ("lane + delta", "from <= bound"),
    "bfly": ("lane ^ delta", "from <= bound"),
    "idx": ("(lane & segment) | (delta & ~segment)", "from <= bound"),
}
_VOTES = {
    "all": "ayes == voters",
    "any": "ayes != 0",
    "uni": "ayes == 0 || ayes == voters",
    "ballot": "ayes",
}
_REDUCTIONS = {
    **{"add": "total + x", "min": "MIN(total, x)", "max": "MAX(total, x)"},
    **{"and": "total & x", "or": "total | x", "xor": "total ^ x"},
}


def shfl(opcode: Opcode, results: int) -> Formula:
    """What is read from a lane that is idle, or is not in its own mask, is undefined."""
    source, in_range = _SOURCES[opcode.need(*_SOURCES)]
    find = (
        "s32 delta = b & 31, segment = c >> 8 & 31, bound = (lane & segment) | (c & 31 & ~segment);"
        f" s32 from = {source}, chosen = {in_range} ? from : lane;"
    )
    before = (
        "u32 offered[WARP], patched[WARP], offering = 0;"
        " FOR_LANES(lane) offering |= E[lane] & 1u << lane;"
        " if (__builtin_expect((offering &= lanes) != ALL_LANES, 0)) {"
        " FOR_LANES(lane) patched[lane] = A[lane];"
        f" FOR_EACH(lane, lanes) {{ u32 b = B[lane], c = C[lane]; {find}"
        " if (~offering >> chosen & 1) patched[chosen] = read_idle_lane(warp, operands); }"
        " A = patched; }"
        ' FOR_LANES(lane) offered[lane] = A[lane]; _Pragma("GCC unroll 32")'
    )
    code = f"{find} d = offered[chosen]"
    code += f"; p = {in_range}" * (results - 1)
    return Formula(("b32", "pred")[:results], ("b32",) * 4, code, before=before)


def vote(opcode: Opcode, results: int) -> Formula:
    before = "u32 votes = mask_of(A);"
    code = f"u32 voters = b & lanes, ayes = votes & voters; d = {_VOTES[opcode.need(*_VOTES)]}"
    return Formula((opcode.type,), ("pred", "b32"), code, before=before)


def match(opcode: Opcode, results: int) -> Formula:
    code = "u32 same = 0; FOR_EACH(n, b & lanes) same |= (u32)(A[n] == a) << n; "
    if opcode.need("any", "all") == "any":
        code += "d = same"
    else:
        code += "d = same == (b & lanes) ? same : 0" + "; p = same == (b & lanes)" * (results - 1)
    return Formula(("b32", "pred")[:results], (opcode.type, "b32"), code)


def redux(opcode: Opcode, results: int) -> Formula:
    type_, step = opcode.type, _REDUCTIONS[opcode.need(*_REDUCTIONS)]
    if type_ == "f32":
        raise Lacking
    code = (
        "u32 members = b & lanes; if (members && members != reduced) {"
        " total = A[__builtin_ctz(members)], reduced = members;"
        f" FOR_EACH(n, members & (members - 1)) {{ {type_} x = A[n]; total = {step}; }} }}"
        " d = total"
    )
    return Formula((type_,), (type_, "b32"), code, before=f"{type_} total = 0; u32 reduced = 0;")


def elect(opcode: Opcode, results: int) -> Formula:
    return Formula(
        ("b32", "pred"), ("b32",), "d = __builtin_ctz((a & lanes) | 1u << 31), p = d == lane"
    )


FORMULAS = {each.__name__: each for each in (shfl, vote, match, redux, elect)}
