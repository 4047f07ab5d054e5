"""Integer arithmetic, logic, bit operations, comparisons of integers, and moves."""

import operator
from functools import partial

from tests.ptx.cases.forms import UNDEFINED, Form, on_both_halves, spellings
from tests.ptx.cases.numbers import clamped, width, wrapped

SIGNED, UNSIGNED, BITS = ([f"{kind}{n}" for n in (16, 32, 64)] for kind in "sub")
INTEGERS = SIGNED + UNSIGNED
LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def forms():
    for type_ in INTEGERS:
        yield from arithmetic(type_)
    for type_ in ("s32", "u32", "s64", "u64"):
        yield from with_carry(type_)
        yield from fields(type_)
    for type_ in BITS:
        yield from logic(type_)
    for type_ in INTEGERS + BITS:
        yield from comparisons(type_)
    yield from of_32_bits()
    yield from permutations()
    yield from moves()


def of_type(type_, name, signature, define, **rest):
    """In the signature, T is the type and W is one that is twice as wide."""
    wide = f"{type_[0]}{2 * width(type_)}"
    signature = signature.replace("T", type_).replace("W", wide)
    return Form(f"{name}.{type_}", signature, on_both_halves(define, type_), **rest)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def arithmetic(type_):
    form, n = partial(of_type, type_), width(type_)

    def can_divide(a, b):
        return b and wrapped(quotient(a, b), type_) == quotient(a, b)

    for name, define in {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: a * b >> n,
        "div": lambda a, b: quotient(a, b) if can_divide(a, b) else UNDEFINED,
        "rem": lambda a, b: a - b * quotient(a, b) if can_divide(a, b) else UNDEFINED,
        "min": min,
        "max": max,
    }.items():
        yield form(name, "T <- T T", define)
    yield form("mad.lo", "T <- T T T", lambda a, b, c: a * b + c)
    yield form("mad.hi", "T <- T T T", lambda a, b, c: (a * b >> n) + c)
    yield form("sad", "T <- T T T", lambda a, b, c: abs(a - b) + c)
    yield form("shr", "T <- T shift", lambda a, b: a >> min(b, n))
    if n < 64:
        yield form("mul.wide", "W <- T T", operator.mul)
        yield form("mad.wide", "W <- T T W", lambda a, b, c: a * b + c)
    if type_ in SIGNED:
        yield form("abs", "T <- T", abs)
        yield form("neg", "T <- T", operator.neg)
    if n == 16:
        for name, define in {"add": operator.add, "min": min, "max": max}.items():
            yield of_type(f"{type_}x2", name, "T <- T T", define, arch="sm_90")


def with_carry(type_):
    """Instructions before and after it turn a predicate into the flag, and the flag into a word."""
    n = width(type_)

    def low(x):
        return x % 2**n

    totals = {
        "add": lambda a, b: low(a) + low(b),
        "sub": lambda a, b: low(a) - low(b),
        "mad.lo": lambda a, b, c: low(a * b) + low(c),
        "mad.hi": lambda a, b, c: low(a * b >> n) + low(c),
    }

    def form(name, total, takes, gives):
        count, sign = 2 + ("mad" in name), -1 if name == "sub" else 1
        family = "sub" if name == "sub" else "add"

        def define(*operands):
            exact = total(*operands[:count]) + sign * takes * operands[-1]
            return [exact, sign * gives * (exact != low(exact))]

        before = f"selp.u32 %r9, 1, 0, {{{count + 2}}}; "
        before += "sub.cc.u32 %r9, 0, %r9;" if name == "sub" else "add.cc.u32 %r9, %r9, -1;"
        return of_type(
            type_,
            name[:3] + "c" * takes + name[3:] + ".cc" * gives,
            f"T u32 <- {'T ' * count} pred",
            define,
            operands=", ".join(f"{{{x}}}" for x in (0, *range(2, 2 + count))),
            before=before,
            after=f"{family}c.u32 {{1}}, 0, 0;" if gives else "mov.u32 {1}, 0;",
        )

    for name, total in totals.items():
        for takes, gives in [(False, True), (True, False), (True, True)]:
            yield form(name, total, takes, gives)


def fields(type_):
    form, n = partial(of_type, type_), width(type_)

    def extract(a, start, length):
        sign = a >> min(start + length - 1, n - 1) & 1 if type_ in SIGNED and length else 0
        bits = (a >> start + i & 1 if i < length and start + i < n else sign for i in range(n))
        return sum(bit << i for i, bit in enumerate(bits))

    def highest(a):
        return (~a if a < 0 else a).bit_length() - 1

    yield form("bfe", "T <- T field field", extract)
    yield form("bfind", "u32 <- T", highest)
    yield form("bfind.shiftamt", "u32 <- T", lambda a: -1 if a in (0, -1) else n - 1 - highest(a))


def logic(type_):
    form, n = partial(of_type, type_), width(type_)

    def insert(a, b, start, length):
        for i in range(min(length, n - start)):
            b = b & ~(1 << start + i) | (a >> i & 1) << start + i
        return b

    for name, define in LOGIC.items():
        yield form(name, "T <- T T", define)
    yield form("not", "T <- T", operator.invert)
    yield form("cnot", "T <- T", operator.not_)
    yield form("shl", "T <- T shift", lambda a, b: a << min(b, n))
    yield form("shr", "T <- T shift", lambda a, b: a >> min(b, n))
    if n > 16:
        yield form("popc", "u32 <- T", int.bit_count)
        yield form("clz", "u32 <- T", lambda a: n - a.bit_length())
        yield form("brev", "T <- T", lambda a: int(f"{a:0{n}b}"[::-1], 2))
        yield form("bfi", "T <- T T field field", insert)


def comparisons(type_):
    names = {"eq": "eq", "ne": "ne"}
    if type_ not in BITS:
        names |= {name: name for name in ("lt", "le", "gt", "ge")}
    if type_ in UNSIGNED:
        names |= {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
    form = partial(of_type, type_)
    for name, meaning in names.items():
        test = getattr(operator, meaning)
        yield form(f"setp.{name}", "pred <- T T", test)
        yield form(f"set.{name}.u32", "u32 <- T T", lambda a, b, test=test: -test(a, b))
    yield form("set.ne.f32", "f32 <- T T", lambda a, b: float(a != b))
    for name, join in LOGIC.items():
        yield form(
            f"setp.eq.{name}",
            "pred pred <- T T pred",
            lambda a, b, c, join=join: [join(a == b, not c), join(a != b, not c)],
            operands="{0}|{1}, {2}, {3}, !{4}",
        )
        yield form(
            f"set.ne.{name}.s32", "s32 <- T T pred", lambda a, b, c, join=join: -join(a != b, c)
        )
    yield form("selp", "T <- T T pred", lambda a, b, c: a if c else b)
    yield Form(
        f"slct.{type_}.s32", f"{type_} <- {type_} {type_} s32", lambda a, b, c: a if c >= 0 else b
    )


def pieces(word, bits, kind):
    return [wrapped(word >> n, f"{kind}{bits}") for n in range(0, 32, bits)]


def extended(a, bits, type_):
    """Its low bits, as a signed or an unsigned number."""
    a %= 2**bits
    return a - 2**bits if type_ in SIGNED and bits and a >> bits - 1 else a


def of_32_bits():
    def saturating(define):
        return lambda *operands: clamped(define(*operands), "s32")

    form = partial(of_type, "s32")
    yield form("add.sat", "T <- T T", saturating(operator.add))
    yield form("sub.sat", "T <- T T", saturating(operator.sub))
    yield form("mad.hi.sat", "T <- T T T", saturating(lambda a, b, c: (a * b >> 32) + c))
    for type_ in ("s32", "s16x2"):
        form = partial(of_type, type_, arch="sm_90")
        yield form("min.relu", "T <- T T", lambda a, b: max(min(a, b), 0))
        yield form("max.relu", "T <- T T", lambda a, b: max(a, b, 0))
    for type_ in ("s32", "u32"):
        for half, shift in {"lo": 0, "hi": 16}.items():

            def product(a, b, c=0, type_=type_, shift=shift):
                return (extended(a, 24, type_) * extended(b, 24, type_) >> shift) + c

            yield of_type(type_, f"mul24.{half}", "T <- T T", product)
            yield of_type(type_, f"mad24.{half}", "T <- T T T", product)
    for opcode in spellings("dp4a|dp2a.lo|dp2a.hi", "u32|s32", "u32|s32"):
        yield Form(opcode, "u32 <- u32 u32 u32", partial(dot_product, opcode))


def dot_product(opcode, a, b, c):
    first, second = (type_[0] for type_ in opcode.split(".")[-2:])
    xs, ys = pieces(a, 8 if "dp4a" in opcode else 16, first), pieces(b, 8, second)
    return c + sum(map(operator.mul, xs, ys[2:] if ".hi" in opcode else ys))


def permutations():
    form = partial(of_type, "b32")
    for mode, limit in {"clamp": lambda x: min(x, 32), "wrap": lambda x: x % 32}.items():
        for name, signature, define in [
            ("shf.l", "T T shift", lambda n, a, b, c: b << n(c) | a >> 32 - n(c)),
            ("shf.r", "T T shift", lambda n, a, b, c: b << 32 - n(c) | a >> n(c)),
            ("bmsk", "shift shift", lambda n, a, b: sum(1 << n(a) + i for i in range(n(b)))),
        ]:
            yield form(f"{name}.{mode}", f"T <- {signature}", partial(define, limit))
        for type_ in ("s32", "u32"):
            yield of_type(
                type_,
                f"szext.{mode}",
                "T <- T shift",
                lambda a, b, n=limit, type_=type_: extended(a, n(b), type_),
            )

    def permute(a, b, c):
        source = pieces(a, 8, "s") + pieces(b, 8, "s")
        picks = [c >> n & 15 for n in range(0, 16, 4)]
        chosen = (-(source[x % 8] < 0) if x >= 8 else source[x] for x in picks)
        return int.from_bytes(bytes(x % 256 for x in chosen), "little")

    yield form("prmt", "T <- T T T", permute)
    for define in [
        lambda a, b, c: a & b | c,
        lambda a, b, c: a ^ b ^ c,
        lambda a, b, c: (a & ~b | c) ^ b,
    ]:
        table = define(0xF0, 0xCC, 0xAA) & 0xFF
        yield form("lop3", "T <- T T T", define, operands=f"{{0}}, {{1}}, {{2}}, {{3}}, {table}")


def moves():
    for name, define in LOGIC.items():
        yield Form(f"{name}.pred", "pred <- pred pred", define)
    yield Form("not.pred", "pred <- pred", operator.not_)
    for type_ in [*INTEGERS, *BITS, "pred"]:
        yield Form(f"mov.{type_}", f"{type_} <- {type_}", lambda a: a)
    for whole, count in [(32, 2), (64, 2), (64, 4)]:
        bits, names = whole // count, [f"{{{n}}}" for n in range(count + 1)]
        yield Form(
            f"mov.b{whole}",
            f"b{whole} <- {f'b{bits} ' * count}",
            lambda *parts, bits=bits: sum(x << n * bits for n, x in enumerate(parts)),
            operands="{0}, {{" + ", ".join(names[1:]) + "}}",
        )
        yield Form(
            f"mov.b{whole}",
            f"{f'b{bits} ' * count} <- b{whole}",
            lambda a, bits=bits, whole=whole: [a >> n for n in range(0, whole, bits)],
            operands="{{" + ", ".join(names[:-1]) + "}}, " + names[-1],
        )
