"""`cvt`, between every two types."""

import itertools
import math
from functools import partial

from tests.ptx.cases.floats import ROUNDED, limited
from tests.ptx.cases.forms import Form, on_both_halves, spellings
from tests.ptx.cases.numbers import (
    ROUNDINGS,
    clamped,
    element,
    flushed,
    limits,
    rounded,
    shape_of,
    width,
    wrapped,
)

INTEGERS = [f"{kind}{bits}" for bits in (32, 64, 16, 8) for kind in "su"]
FLOATS = ["f32", "f16", "f64", "bf16"]
TO_WHOLE = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
WHOLE = "|".join(TO_WHOLE)


def forms():
    for target, source in itertools.product(INTEGERS + FLOATS, repeat=2):
        if "bf16" in (target, source) and 8 in (width(target), width(source)):
            continue  # ptxas refuses these in the registers that the cases have.
        arch = "sm_90" if "bf16" in (target, source) else "sm_80"
        for opcode in spellings("cvt", *modifiers_between(target, source), target, source):
            yield form(opcode, arch)
    for opcode in spellings("cvt", "rn|rz", "|relu", "|satfinite", "f16|bf16", "|x2"):
        yield form(f"{opcode.replace('.x2', 'x2')}.f32", "sm_80")
    for opcode in spellings("cvt.rna", "|satfinite", "tf32.f32"):
        yield form(opcode, "sm_80")
    for parts in [
        ("rn|rz", "|relu", "tf32.f32"),
        ("rn.satfinite", "|relu", "e4m3x2|e5m2x2", "f32|f16x2"),
        ("rn", "|relu", "f16x2", "e4m3x2|e5m2x2"),
    ]:
        yield from (form(opcode, "sm_90") for opcode in spellings("cvt", *parts))
    # A wider register gets the result extended, and gives only its low bits.
    yield Form("cvt.s8.s32", "s64 <- s32", lambda a: wrapped(a, "s8"))
    yield Form("cvt.u16.s32", "u32 <- s32", lambda a: wrapped(a, "u16"))
    yield Form("cvt.s32.s8", "s32 <- s64", lambda a: wrapped(a, "s8"))


def modifiers_between(target, source):
    """The legal choices of rounding, flushing and saturation."""
    if target in INTEGERS and source in INTEGERS:
        (low, high), (least, most) = limits(target), limits(source)
        return ["" if low <= least and most <= high else "|sat"]
    flush = "|ftz" if "f32" in (target, source) else ""
    if target in INTEGERS:
        return WHOLE, flush
    saturate = "" if "bf16" in (target, source) else "|sat"
    if target == source:
        return f"|{WHOLE}", flush, saturate
    is_exact = source in FLOATS and width(target) > width(source)
    return "" if is_exact else ROUNDED, flush, saturate


def form(opcode, arch):
    _, *modifiers, target, source = opcode.split(".")
    one = partial(convert, modifiers, element(target), element(source))
    if target.endswith("x2") and source == "f32":
        return Form(opcode, f"{target} <- f32 f32", lambda a, b: [one(b), one(a)], arch=arch)
    return Form(opcode, f"{target} <- {source}", on_both_halves(one, source), arch=arch)


def convert(modifiers, target, source, x):
    if "ftz" in modifiers and source == "f32":
        x = flushed(x, source)
    whole = next((TO_WHOLE[each] for each in modifiers if each in TO_WHOLE), None)
    if whole and math.isfinite(x):
        x = math.copysign(whole(x), x)
    if target in INTEGERS and source in INTEGERS:
        return clamped(x, target) if "sat" in modifiers else x
    if target in INTEGERS:
        if math.isnan(x):
            return 2 ** (width(target) - 1) if 64 in (width(source), width(target)) else 0
        return int(clamped(x, target))
    mode = next((each for each in modifiers if each in (*ROUNDINGS, "rna")), "rn")
    x, largest = rounded(x, target, mode), shape_of(target)[2]
    if "satfinite" in modifiers and abs(x) > largest:
        x = math.copysign(largest, x)
    return limited(flushed(x, target) if "ftz" in modifiers and target == "f32" else x, modifiers)
