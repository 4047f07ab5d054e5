"""Floating-point arithmetic and comparisons. A result is computed exactly, and rounded once."""

import math
import operator
from fractions import Fraction
from functools import partial

import numpy as np

from tests.ptx.cases.forms import EITHER_ZERO, UNDEFINED, Form, Near, on_both_halves, spellings
from tests.ptx.cases.integers import LOGIC
from tests.ptx.cases.numbers import (
    ROUNDINGS,
    element,
    flushed,
    is_negative,
    is_subnormal,
    rounded,
    square_root,
    ulp,
    width,
)

ROUNDED, HALVES, BRAINS = "|".join(ROUNDINGS), "f16|f16x2", "bf16|bf16x2"
SPELLINGS = {
    "sm_80": [
        ("add|sub|mul", f"{ROUNDED}|", "|ftz", "|sat", "f32"),
        ("add|sub|mul", f"{ROUNDED}|", "f64"),
        ("add|sub|mul", "rn|", "|ftz", "|sat", HALVES),
        ("fma|mad", ROUNDED, "|ftz", "|sat", "f32"),
        ("fma|mad|div|rcp|sqrt", ROUNDED, "f64"),
        ("fma.rn", "|ftz", "|sat|relu", HALVES),
        ("fma.rn", "|relu", BRAINS),
        ("div|rcp|sqrt", f"{ROUNDED}|approx", "|ftz", "f32"),
        ("div.full|rsqrt.approx|sin.approx|cos.approx|lg2.approx|ex2.approx", "|ftz", "f32"),
        ("rcp.approx.ftz|rsqrt.approx|rsqrt.approx.ftz", "f64"),
        ("tanh.approx", f"f32|{HALVES}"),
        ("ex2.approx", HALVES),
        ("abs|neg", "|ftz", f"f32|{HALVES}"),
        ("abs|neg", f"f64|{BRAINS}"),
        ("min|max", "|ftz", "|NaN", f"f32|{HALVES}"),
        ("min|max", "|NaN", BRAINS),
        ("min|max", "f64"),
    ],
    "sm_90": [
        ("add|sub|mul", "rn|", BRAINS),
        ("tanh.approx|ex2.approx.ftz", BRAINS),
        ("min|max", "|ftz", "|NaN", "xorsign.abs", f"f32|{HALVES}"),
        ("min|max", "|NaN", "xorsign.abs", BRAINS),
    ],
}
INPUTS = {**dict.fromkeys(["add", "sub", "mul", "div", "min", "max"], 2), "fma": 3, "mad": 3}


def forms():
    for arch, lines in SPELLINGS.items():
        for opcode in (each for parts in lines for each in spellings(*parts)):
            name, *modifiers, type_ = opcode.split(".")
            define = on_both_halves(partial(compute, name, modifiers, element(type_)), type_)
            yield Form(opcode, f"{type_} <- {f'{type_} ' * INPUTS.get(name, 1)}", define, arch=arch)
    yield from comparisons()
    for type_ in ("f32", "f64"):
        yield from classes_and_choices(type_)


def compute(name, modifiers, type_, *operands):
    if "ftz" in modifiers:
        operands = [flushed(x, type_) for x in operands]
    if "approx" in modifiers or "full" in modifiers:
        return approximately(name, modifiers, type_, *operands)
    if name in ("min", "max"):
        return extreme(name, modifiers, *operands)
    mode = next((each for each in modifiers if each in ROUNDINGS), "rn")
    result = rounded(EXACT[name](mode, *operands), type_, mode)
    return limited(flushed(result, type_) if "ftz" in modifiers else result, modifiers)


def limited(x, modifiers):
    """The manual does not say whether a clamp to 0 keeps the sign of a zero."""
    if "sat" not in modifiers and "relu" not in modifiers:
        return x
    if math.isnan(x):
        return 0.0 if "sat" in modifiers else x
    if x == 0:
        return EITHER_ZERO
    return min(max(x, 0.0), 1.0 if "sat" in modifiers else math.inf)


def are_ordinary(*numbers):
    """If they are not, the host's own result is exact."""
    return all(x and math.isfinite(x) for x in numbers)


def product(mode, a, b):
    return Fraction(a) * Fraction(b) if are_ordinary(a, b) else a * b


def total(mode, a, b):
    """`a` may be a `Fraction`. A sum of opposites is +0, unless it is rounded down."""
    if special := [x for x in (a, b) if isinstance(x, float) and not math.isfinite(x)]:
        return sum(special)
    if a == b == 0 and is_negative(a) == is_negative(b):
        return a
    return Fraction(a) + Fraction(b) or (-0.0 if mode == "rm" else 0.0)


def on_host(function, *operands):
    with np.errstate(all="ignore"):
        return float(function(*operands))


def ratio(mode, a, b):
    return Fraction(a) / Fraction(b) if are_ordinary(a, b) else on_host(np.divide, a, b)


def root(mode, a):
    return square_root(a) if 0 < a < math.inf else on_host(np.sqrt, a)


EXACT = {
    "add": total,
    "sub": lambda mode, a, b: total(mode, a, -b),
    "mul": product,
    **dict.fromkeys(["fma", "mad"], lambda mode, a, b, c: total(mode, product(mode, a, b), c)),
    "div": ratio,
    "rcp": lambda mode, a: ratio(mode, 1.0, a),
    "sqrt": root,
    "abs": lambda mode, a: abs(a),
    "neg": lambda mode, a: -a,
}


def extreme(name, modifiers, a, b):
    numbers = [abs(x) if "abs" in modifiers else x for x in (a, b) if not math.isnan(x)]
    if len(numbers) < (2 if "NaN" in modifiers else 1):
        return math.nan
    result = (min if name == "min" else max)(numbers, key=lambda x: (x, not is_negative(x)))
    return -result if "xorsign" in modifiers and is_negative(a) != is_negative(b) else result


FUNCTIONS = {
    **{"div": np.divide, "rcp": np.reciprocal, "sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a)},
    **{"sin": np.sin, "cos": np.cos, "lg2": np.log2, "ex2": np.exp2, "tanh": np.tanh},
}


def approximately(name, modifiers, type_, *operands):
    a, b = operands[0], operands[-1]
    if name == "div" and "approx" in modifiers and 2.0**126 < abs(b) < math.inf:
        return EITHER_ZERO if math.isfinite(a) else math.nan
    if name == "div" and "approx" in modifiers and is_subnormal(b, type_):
        return UNDEFINED
    exact = on_host(FUNCTIONS[name], *operands)
    result = rounded(exact, type_)
    result = flushed(result, type_) if "ftz" in modifiers else result
    if not (are_ordinary(*operands) and math.isfinite(result)):
        return result
    return Near(result, stated_error(name, type_, a, exact) + ulp(result, type_))


def stated_error(name, type_, a, result):
    if type_ == "f64":  # These work on the upper 32 bits, of which 20 are the fraction.
        return 2**-19 * abs(result)
    if name in ("sin", "cos"):
        turns = abs(a) / (2 * math.pi)
        return 2**-20.5 if turns <= 1 else 2**-14.7 if turns <= 50 else math.inf
    if name == "lg2":
        return 2**-22 * max(abs(result), 1)
    if name == "tanh":
        return {"f32": 2**-11 * abs(result), "f16": 2**-10.987, "bf16": 2**-8}[type_]
    if type_ != "f32":
        return {"f16": 2**-9.9, "bf16": 2**-7}[type_] * result
    if name in ("sqrt", "rsqrt"):
        return {"sqrt": 2**-23, "rsqrt": 2**-22.9}[name] * result
    return {"div": 2, "rcp": 1, "ex2": 2}[name] * ulp(result, type_)


def compare(name, type_, flushes, a, b):
    if math.isnan(a) or math.isnan(b):
        return name.endswith("u") or name == "nan"
    if name in ("num", "nan"):
        return name == "num"
    if flushes:
        a, b = flushed(a, type_), flushed(b, type_)
    return getattr(operator, name[:2])(a, b)


def comparisons():
    names = "eq|ne|lt|le|gt|ge|equ|neu|ltu|leu|gtu|geu|num|nan"
    for opcode in spellings(names, f"f32|ftz.f32|f64|{HALVES}|ftz.f16|ftz.f16x2|{BRAINS}"):
        name, *flushes, type_ = opcode.split(".")
        test = partial(compare, name, element(type_), bool(flushes))
        form = partial(Form, arch="sm_90" if "bf16" in type_ else "sm_80")
        both, stem = f"{type_} {type_}", opcode.removesuffix(type_)
        if type_.endswith("x2"):
            pair = on_both_halves(test, type_)
            yield form(f"setp.{opcode}", f"pred pred <- {both}", pair, "{0}|{1}, {2}, {3}")
        else:
            yield form(f"setp.{opcode}", f"pred <- {both}", test)
        if name not in ("lt", "neu"):
            continue
        as_mask = on_both_halves(lambda a, b, test=test: -test(a, b), type_)
        as_number = on_both_halves(lambda a, b, test=test: float(test(a, b)), type_)
        mask, number = "u16x2" if type_.endswith("x2") else "u32", type_.replace("64", "32")
        yield form(f"set.{stem}u32.{type_}", f"{mask} <- {both}", as_mask)
        if type_ != "bf16":
            yield form(f"set.{stem}{number}.{type_}", f"{number} <- {both}", as_number)
    for name, join in LOGIC.items():
        yield Form(
            f"setp.ltu.{name}.f32",
            "pred pred <- f32 f32 pred",
            lambda a, b, c, join=join: [join(not a >= b, c), join(a >= b, c)],
            "{0}|{1}, {2}, {3}, {4}",
        )


def classes_and_choices(type_):
    for name, test in {
        "finite": math.isfinite,
        "infinite": math.isinf,
        "number": lambda a: not math.isnan(a),
        "notanumber": math.isnan,
        "normal": lambda a: math.isfinite(a) and not is_subnormal(a, type_),
        "subnormal": lambda a: is_subnormal(a, type_),
    }.items():
        yield Form(f"testp.{name}.{type_}", f"pred <- {type_}", test)
    yield Form(f"copysign.{type_}", f"{type_} <- {type_} {type_}", lambda a, b: math.copysign(b, a))
    bits = f"b{width(type_)}"  # A move keeps even a NaN's bits.
    yield Form(f"mov.{type_}", f"{bits} <- {bits}", lambda a: a)
    yield Form(f"selp.{type_}", f"{bits} <- {bits} {bits} pred", lambda a, b, c: a if c else b)
    signature = f"{bits} <- {bits} {bits} f32"
    yield Form(f"slct.{type_}.f32", signature, lambda a, b, c: a if c >= 0 else b)
    yield Form(
        f"slct.ftz.{type_}.f32", signature, lambda a, b, c: a if flushed(c, "f32") >= 0 else b
    )
