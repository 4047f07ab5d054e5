"""Integer and floating-point arithmetic, logic, comparisons and selection."""

import re

from harness.emulation.ptx.lanes import FLOATS, INPUTS, Formula
from harness.emulation.ptx.operands import Lacking, Opcode
from harness.emulation.ptx.syntax import bits_of

# In a signature, the result comes first. T is the instruction's type, and W one of twice its BITS.
_INTEGER = {
    "add": ("T T T", "d = a + b"),
    "add.sat": ("T T T", "d = CLAMP((s64)a + b, INT32_MIN, INT32_MAX)"),
    "sub": ("T T T", "d = a - b"),
    "sub.sat": ("T T T", "d = CLAMP((s64)a - b, INT32_MIN, INT32_MAX)"),
    "mul.lo": ("T T T", "d = a * b"),
    "mul.hi": ("T T T", "d = (W)a * b >> BITS"),
    "mul.wide": ("W T T", "d = (W)a * b"),
    "mad.lo": ("T T T T", "d = a * b + c"),
    "mad.hi": ("T T T T", "d = ((W)a * b >> BITS) + c"),
    "mad.wide": ("W T T W", "d = (W)a * b + c"),
    "mad.hi.sat": ("T T T T", "d = CLAMP(((W)a * b >> BITS) + c, INT32_MIN, INT32_MAX)"),
    "mul24.lo": ("T T T", "d = (W)(a << 8 >> 8) * (b << 8 >> 8)"),
    "mul24.hi": ("T T T", "d = (W)(a << 8 >> 8) * (b << 8 >> 8) >> 16"),
    "mad24.lo": ("T T T T", "d = (W)(a << 8 >> 8) * (b << 8 >> 8) + c"),
    "mad24.hi": ("T T T T", "d = ((W)(a << 8 >> 8) * (b << 8 >> 8) >> 16) + c"),
    "sad": ("T T T T", "d = c + (a < b ? b - a : a - b)"),
    # Division by zero is unspecified, and must not stop the host.
    "div": ("T T T", "d = b == 0 ? -1 : b < 0 && b == -1 ? -a : a / b"),
    "rem": ("T T T", "d = b == 0 ? -1 : b < 0 && b == -1 ? 0 : a % b"),
    "abs": ("T T", "d = a < 0 ? -a : a"),
    "neg": ("T T", "d = -a"),
    "min": ("T T T", "d = MIN(a, b)"),
    "max": ("T T T", "d = MAX(a, b)"),
    "min.relu": ("T T T", "d = MAX(MIN(a, b), 0)"),
    "max.relu": ("T T T", "d = MAX(MAX(a, b), 0)"),
    "and": ("T T T", "d = a & b"),
    "or": ("T T T", "d = a | b"),
    "xor": ("T T T", "d = a ^ b"),
    "not": ("T T", "d = BITS == 1 ? !a : ~a"),
    "cnot": ("T T", "d = !a"),
    "lop3": (
        "T T T T u32",
        "d = 0; for (int n = 0; n < 8; n++)"
        " d |= -(e >> n & 1) & (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c)",
    ),
    "shl": ("T T u32", "d = b < BITS ? a << b : 0"),
    "shr": ("T T u32", "d = b < BITS ? a >> b : -(a < 0)"),
    "shf.l.wrap": ("T T T u32", "d = ((u64)b << 32 | a) << (c & 31) >> 32"),
    "shf.l.clamp": ("T T T u32", "d = ((u64)b << 32 | a) << MIN(c, 32) >> 32"),
    "shf.r.wrap": ("T T T u32", "d = ((u64)b << 32 | a) >> (c & 31)"),
    "shf.r.clamp": ("T T T u32", "d = ((u64)b << 32 | a) >> MIN(c, 32)"),
    "popc": ("u32 T", "d = __builtin_popcountll(a)"),
    "clz": ("u32 T", "d = a ? __builtin_clzll(a) - (64 - BITS) : BITS"),
    "bfind": ("u32 T", "u64 x = a < 0 ? ~a : a; d = x ? 63 - __builtin_clzll(x) : -1"),
    "bfind.shiftamt": (
        "u32 T",
        "u64 x = a < 0 ? ~a : a; d = x ? __builtin_clzll(x) - (64 - BITS) : -1",
    ),
    "brev": ("T T", "d = 0; for (int n = 0; n < BITS; n++) d = d << 1 | (a >> n & 1)"),
    # The field is moved to the top, and then back down with its sign.
    "bfe": (
        "T T u8 u8",
        "s32 end = MIN(b + c, BITS), width = end - MIN(b, BITS);"
        " T top = c ? a << (BITS - end) : 0; d = width ? top >> (BITS - width) : -(top < 0)",
    ),
    "bfi": (
        "T T T u8 u8",
        "T field = c < BITS ? (e < BITS ? ((T)1 << e) - 1 : -1) << c : 0;"
        " d = (b & ~field) | (a << c % BITS & field)",
    ),
    "bmsk.wrap": ("T u32 u32", "d = ((1ull << b % 32) - 1) << a % 32"),
    "bmsk.clamp": ("T u32 u32", "d = ((1ull << MIN(b, 32)) - 1) << MIN(a, 32)"),
    "szext.wrap": ("T T u32", "d = b % 32 ? a << -b % 32 >> -b % 32 : 0"),
    "szext.clamp": ("T T u32", "d = b >= 32 ? a : b ? a << (32 - b) >> (32 - b) : 0"),
    "prmt": (
        "T T T T",
        'd = 0; _Pragma("GCC unroll 4") for (int n = 0; n < 4; n++) {'
        " u32 pick = c >> 4 * n, byte = (pick & 4 ? b : a) >> 8 * (pick & 3) & 0xff;"
        " d |= (pick & 8 ? (byte >> 7) * 0xff : byte) << 8 * n; }",
    ),
}
# Each with its number of inputs. `.approx` and `.full` are right to about the last bit.
_FLOAT = {
    "add": (2, "d = a + b"),
    "sub": (2, "d = a - b"),
    "mul": (2, "d = a * b"),
    "fma": (3, "d = FMA(a, b, c)"),
    "mad": (3, "d = FMA(a, b, c)"),
    "div": (2, "d = a / b"),
    "div.full": (2, "d = a / b"),
    "div.approx": (2, "d = fabsf(b) > 0x1p126f ? a * copysignf(0, b) * (b == b) : a / b"),
    "rcp": (1, "d = 1 / a"),
    "rcp.approx": (1, "d = 1 / a"),
    "sqrt": (1, "d = SQRT(a)"),
    "sqrt.approx": (1, "d = SQRT(a)"),
    "rsqrt.approx": (1, "d = 1 / SQRT(a)"),
    "ex2.approx": (1, "d = power_of_two(a)"),
    "lg2.approx": (1, "d = log2f(a)"),
    "sin.approx": (1, "d = sinf(a)"),
    "cos.approx": (1, "d = cosf(a)"),
    "tanh.approx": (1, "d = tanhf(a)"),
    "abs": (1, "d = FABS(a)"),
    "neg": (1, "d = -a"),
    # A number wins over NaN, and -0 is less than +0.
    "min": (2, "d = (a < b) | (b != b) | ((a == b) & (COPYSIGN(1, a) < 0)) ? a : b"),
    "max": (2, "d = (a > b) | (b != b) | ((a == b) & (COPYSIGN(1, a) > 0)) ? a : b"),
}
_TESTS = {
    "finite": "isfinite(a)",
    "infinite": "isinf(a)",
    "number": "!isnan(a)",
    "notanumber": "isnan(a)",
    "normal": "isnormal(a) || a == 0",
    "subnormal": "fpclassify(a) == FP_SUBNORMAL",
}
# Those that end in `u` are also true if either side is NaN.
_COMPARISONS = {
    **{"eq": "a == b", "ne": "(a < b) | (a > b)", "lt": "a < b", "le": "a <= b"},
    **{"gt": "a > b", "ge": "a >= b", "lo": "a < b", "ls": "a <= b", "hi": "a > b", "hs": "a >= b"},
    **{"equ": "!((a < b) | (a > b))", "neu": "a != b", "ltu": "!(a >= b)", "leu": "!(a > b)"},
    **{"gtu": "!(a <= b)", "geu": "!(a < b)"},
    **{"num": "(a == a) & (b == b)", "nan": "(a != a) | (b != b)"},
}
_LOGIC = {"and": "&", "or": "|", "xor": "^"}


def is_float(type_: str) -> bool:
    return type_.removesuffix("x2") in FLOATS


def as_bits(type_: str) -> str:
    """For an instruction that only moves a value, and so leaves a NaN as it is."""
    return f"b{bits_of(type_)}" if is_float(type_) or "x" in type_ else type_


def arithmetic(opcode: Opcode) -> Formula:
    return _float(opcode) if is_float(opcode.type) else _integer(opcode)


def _entry(opcode: Opcode) -> str:
    name, opcode.modifiers = ".".join([opcode.name, *opcode.modifiers]), []
    return name


def _integer(opcode: Opcode) -> Formula:
    if (name := _entry(opcode)) not in _INTEGER:
        raise Lacking
    (signature, code), element = _INTEGER[name], opcode.type.removesuffix("x2")
    bits = bits_of(element)
    words = {"T": element, "W": f"{element[0]}{2 * bits}", "BITS": str(bits)}
    result, *inputs = ((words | {"T": opcode.type}).get(x, x) for x in signature.split())
    return Formula((result,), tuple(inputs), _spelled(code, words))


def _float(opcode: Opcode) -> Formula:
    type_, flushes, rounding = opcode.type, bool(opcode.take("ftz")), opcode.take("r[nzmp]")
    before, after = "", ""
    if opcode.take("xorsign") and opcode.need("abs"):
        before = "f32 sign = COPYSIGN(1, a) * COPYSIGN(1, b); a = FABS(a), b = FABS(b); "
        after = "; d = COPYSIGN(d, sign)"
    if opcode.take("NaN"):
        after += "; d = (a != a) | (b != b) ? NAN : d"
    after += clamping(opcode)
    if (name := _entry(opcode)) not in _FLOAT:
        raise Lacking
    count, code = _FLOAT[name]
    words = {x.upper(): x + "f" * (type_ != "f64") for x in ("fma", "sqrt", "fabs", "copysign")}
    words |= {"FMA": "fma_to_odd"} if "16" in type_ else {}
    code = _spelled(before + code + after, words)
    return Formula((type_,), (type_,) * count, code, flushes, rounding or "rn")


def clamping(opcode: Opcode, variables: str = "d") -> str:
    """`.sat` turns NaN into 0, and `.relu` keeps it."""
    clamps = {"sat": "; {0} = {0} > 0 ? MIN({0}, 1) : 0", "relu": "; {0} = {0} <= 0 ? 0 : {0}"}
    return "".join(map(clamps.get(opcode.take(*clamps), "").format, variables))


def _spelled(code: str, words: dict[str, str]) -> str:
    return re.sub(r"\b[A-Z]+\b", lambda word: words.get(word[0], word[0]), code)


def copysign(opcode: Opcode) -> Formula:
    bits, sign = as_bits(opcode.type), f"(1ull << {bits_of(opcode.type) - 1})"
    return Formula((bits,), (bits, bits), f"d = (a & {sign}) | (b & ~{sign})")


def testp(opcode: Opcode) -> Formula:
    return Formula(("pred",), (opcode.type,), f"d = !!({_TESTS[opcode.need(*_TESTS)]})")


def dp4a(opcode: Opcode) -> Formula:
    a, b = (f"{type_[0]}8" for type_ in opcode.types)
    products = " + ".join(f"({a})(a >> {n}) * ({b})(b >> {n})" for n in range(0, 32, 8))
    return Formula(("b32",), ("b32",) * 3, f"d = c + {products}")


def dp2a(opcode: Opcode) -> Formula:
    a, b = (f"{type_[0]}{bits}" for type_, bits in zip(opcode.types, (16, 8), strict=True))
    start = 16 * (opcode.need("lo", "hi") == "hi")
    code = f"d = c + ({a})a * ({b})(b >> {start}) + ({a})(a >> 16) * ({b})(b >> {start + 8})"
    return Formula(("b32",), ("b32",) * 3, code)


def with_carry(opcode: Opcode) -> Formula:
    """The flag is a further result and a further input, whether or not it is used."""
    type_, bits, name = opcode.type, bits_of(opcode.type), opcode.name.removesuffix("c")
    first, second, flag, sign = "a", "b", "c", "-" if name == "sub" else "+"
    if name == "mad":
        shift = bits * (opcode.need("lo", "hi") == "hi")
        first, second, flag = f"(({type_[0]}128)a * b >> {shift})", "c", "e"
    taken = flag if opcode.name.endswith("c") else 0
    code = (
        f"u128 total = (u128)(u{bits}){first} {sign} (u{bits}){second} {sign} {taken};"
        f" d = total, p = {f'total >> {bits} & 1' if opcode.take('cc') else flag}"
    )
    return Formula((type_, "pred"), (type_,) * INPUTS.index(flag) + ("pred",), code)


def selp(opcode: Opcode) -> Formula:
    bits = as_bits(opcode.type)
    return Formula((bits,), (bits, bits, "pred"), "d = c ? a : b")


def slct(opcode: Opcode) -> Formula:
    bits, test = as_bits(opcode.types[0]), opcode.types[1]
    return Formula((bits,), (bits, bits, test), "d = c >= 0 ? a : b", bool(opcode.take("ftz")))


def _comparison(opcode: Opcode) -> tuple[str, str, tuple[str, ...], bool]:
    test, logic = _COMPARISONS[opcode.need(*_COMPARISONS)], opcode.take(*_LOGIC)
    inputs = (opcode.types[-1],) * 2 + ("pred",) * bool(logic)
    return f"({test})", logic and f" {_LOGIC[logic]} c", inputs, bool(opcode.take("ftz"))


def setp(opcode: Opcode, results: int) -> Formula:
    """A second result has the opposite, or for a pair of halves the upper ones' comparison."""
    test, logic, inputs, flushes = _comparison(opcode)
    if opcode.type.endswith("x2"):
        half = opcode.type.removesuffix("x2")
        read = f"read_{half}({f'flush_{half}' if flushes else ''}"
        each = "{{ f32 a = {0}(x >> {1})), b = {0}(y >> {1})); {2} = {3}; }}"
        halves = (each.format(read, *x, test + logic) for x in [(0, "d"), (16, "p")])
        return Formula(
            ("pred",) * 2, ("b32", "b32", *inputs[2:]), f"u32 x = a, y = b; {' '.join(halves)}"
        )
    code = f"d = {test}{logic}" + f", p = !{test}{logic}" * (results - 1)
    return Formula(("pred",) * results, inputs, code, flushes)


def set_(opcode: Opcode) -> Formula:
    test, logic, inputs, flushes = _comparison(opcode)
    result = opcode.types[0]
    truth = 1 if is_float(result) else -1
    if inputs[0].endswith("x2") and not is_float(result):
        result = "u16x2"
    return Formula((result,), inputs, f"d = {test}{logic} ? {truth} : 0", flushes)


def move(type_: str, results: int, sources: int) -> Formula:
    """`mov`, which also packs a vector into one register, or unpacks it."""
    whole, bits = as_bits(type_), bits_of(type_) // max(results, sources)
    if results > 1:
        parts = (f"{name} = a >> {n * bits}" for n, name in enumerate("dpqr"[:results]))
        return Formula((f"b{bits}",) * results, (whole,), ", ".join(parts))
    if sources > 1:
        parts = (f"({whole}){name} << {n * bits}" for n, name in enumerate(INPUTS[:sources]))
        return Formula((whole,), (f"b{bits}",) * sources, f"d = {' | '.join(parts)}")
    return Formula((whole,), (whole,), "d = a")


def atomic_step(name: str, type_: str, flushes: bool) -> Formula:
    """From the old value `a` to the new one."""
    special = {
        "exch": "d = b",
        "cas": "d = a == b ? c : a",
        "inc": "d = a >= b ? 0 : a + 1",
        "dec": "d = a == 0 || a > b ? b : a - 1",
    }
    if name in special:
        return Formula((type_,), (type_,) * 3, special[name])
    return arithmetic(Opcode(f"{name}{'.ftz' * flushes}.{type_}"))


NAMES = {name.partition(".")[0] for name in (*_INTEGER, *_FLOAT)}
