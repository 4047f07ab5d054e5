"""Branches, divergence, calls, special registers and constants."""

import itertools

import numpy as np

from tests.ptx.case import Case, recipes
from tests.ptx.cases.numbers import random_bits
from tests.ptx.cases.snippets import load_row, store_row

THREADS = 64


def random_program(rng, depth):
    """Nested branches and loops over `%r0` to `%r3`: its PTX, and a function that runs it."""
    parts = [statement(rng, depth) for _ in range(3)]

    def run(r):
        for _, step in parts:
            step(r)

    return "\n".join(text for text, _ in parts), run


def statement(rng, depth):
    d, a, b = rng.integers(4, size=3).tolist()
    kind, bit = rng.integers(4) if depth else 0, 1 << int(rng.integers(8))
    test = f"and.b32 %r9, %r{a}, {bit}; setp.ne.u32 %p0, %r9, 0;"
    if kind <= 1:  # through a register whose place others will share
        factor, guard = int(rng.integers(3, 99)), "@%p0" * int(kind)

        def assign(r):
            if r[a] & bit or not guard:
                r[d] = ((r[a] * factor + r[b]) % 2**32 ^ r[d] >> 3) % 2**32

        return (
            f"""{{ .reg .b32 x, y; {test}
            mad.lo.u32 x, %r{a}, {factor}, %r{b}; shr.u32 y, %r{d}, 3;
            {guard} xor.b32 %r{d}, x, y; }}""",
            assign,
        )
    text, first = random_program(rng, depth - 1)
    if kind == 2:
        other, second = random_program(rng, depth - 1)
        # The second branch comes after the join, as compilers place a cold one.
        return (
            f"""{{ {test} @!%p0 bra cold;
            {text}
            join: bra done;
            cold: {other}
            bra join;
            done: }}""",
            lambda r: (first if r[a] & bit else second)(r),
        )

    def loop(r):
        for _ in range(1 + r[a] % 4):
            first(r)

    return (
        f"""{{ .reg .b32 left; and.b32 left, %r{a}, 3;
        again: {text}
        setp.ne.u32 %p0, left, 0; sub.u32 left, left, 1;
        @%p0 bra again; }}""",
        loop,
    )


def divergence(rng, number):
    """Each lane takes its own path, and all meet again for a shuffle."""
    (text, run), x = random_program(rng, 3), random_bits(rng, "u4", THREADS, 4)
    rows = x.tolist()
    for row in rows:
        run(row)
    out = np.array([[*row, rows[n ^ 1][0]] for n, row in enumerate(rows)], "u4")
    body = f"""{load_row("x", 0, 4)}
        {text}
        shfl.sync.bfly.b32 %r4, %r0, 1, 31, -1;
        {store_row("out", 0, 5)}"""
    return Case(body, {"x": x}, {"out": out}, THREADS)


def branch_table(rng):
    x = rng.integers(3, size=THREADS).astype("u4")
    body = f"""{load_row("x", 0, 1)}
        targets: .branchtargets first, second, third;
        mov.u32 %r1, 0;
        brx.idx %r0, targets;
        first: add.u32 %r1, %r1, 1;
        second: add.u32 %r1, %r1, 10;
        bra done;
        third: add.u32 %r1, %r1, 100;
        done: {store_row("out", 1, 1)}"""
    return Case(body, {"x": x}, {"out": np.array([11, 10, 100], "u4")[x]}, THREADS)


def call(function, result, argument, guard=""):
    return f"""{{ .param .b32 given; .param .b32 returned;
        st.param.b32 [given], {argument};
        {guard} call (returned), {function}, (given);
        .reg .b32 got; ld.param.b32 got, [returned];
        {guard} mov.b32 {result}, got; }}"""


def calls(rng):
    """Nested, guarded, and with an early return."""
    module = f"""
        .func (.param .b32 result) halve_or_triple(.param .b32 n) {{
            .reg .b32 x, odd; .reg .pred p;
            ld.param.b32 x, [n];
            and.b32 odd, x, 1; setp.ne.u32 p, odd, 0;
            shr.u32 odd, x, 1; st.param.b32 [result], odd;
            @!p ret;
            mad.lo.u32 x, x, 3, 1; st.param.b32 [result], x;
            ret;
        }}
        .func (.param .b32 result) twice(.param .b32 n) {{
            .reg .b32 x;
            ld.param.b32 x, [n];
            {call("halve_or_triple", "x", "x") * 2}
            st.param.b32 [result], x;
            ret;
        }}"""
    body = f"""{load_row("x", 0, 1)}
        {call("twice", "%r1", "%r0")}
        setp.lt.u32 %p0, %lane, 5; mov.u32 %r2, 0;
        {call("halve_or_triple", "%r2", "%r0", "@%p0")}
        {store_row("out", 1, 2)}"""

    def step(n):
        return np.where(n % 2, 3 * n + 1, n // 2)

    x = random_bits(rng, "u4", THREADS)
    out = np.stack([step(step(x)), np.where(np.arange(THREADS) % 32 < 5, step(x), 0)], 1)
    return Case(body, {"x": x}, {"out": out}, THREADS, module=module)


def arguments_in_registers(rng):
    """They are passed by value, even when the result goes to one of them."""
    module = """
        .func (.reg .b32 result) mix(.reg .b32 a, .reg .b32 b) {
            mov.u32 result, 1;
            add.u32 b, b, a;
            add.u32 result, result, b;
            ret;
        }"""
    body = f"{load_row('x', 0, 2)} call.uni (%r0), mix, (%r0, %r1); {store_row('out', 0, 2)}"
    x = random_bits(rng, "u4", 32, 2)
    out = np.stack([x[:, 0] + x[:, 1] + 1, x[:, 1]], 1)
    return Case(body, {"x": x}, {"out": out}, module=module)


def shared_variable_of_a_function(rng):
    """Every call sees the same one."""
    module = """
        .func (.param .b32 result) swap(.param .b32 n) {
            .shared .align 4 .b32 kept[32];
            .reg .b32 x, old, place; .reg .pred p;
            mov.u32 x, %laneid; mov.u32 place, kept; mad.lo.u32 place, x, 4, place;
            ld.param.b32 x, [n];
            setp.eq.u32 p, x, 0; mov.u32 old, 0;
            @p ld.shared.b32 old, [place];
            st.shared.b32 [place], x;
            st.param.b32 [result], old;
            ret;
        }"""
    body = f"""add.u32 %r0, %lane, 1;
        {call("swap", "%r1", "%r0")} {call("swap", "%r1", "0")} {store_row("out", 1, 1)}"""
    return Case(body, {}, {"out": np.arange(1, 33, dtype="u4")}, module=module)


def special_registers(rng):
    grid, block = (2, 3, 2), (5, 4, 3)
    names = [f"%{x}.{axis}" for x in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"]
    names += ["%laneid", *(f"%lanemask_{x}" for x in ("eq", "lt", "le", "gt", "ge")), "WARP_SZ"]
    body = "".join(f"mov.u32 %r{n}, {name};" for n, name in enumerate(names)) + "mov.u32 %r30, 0;"
    for n in reversed(range(6)):
        body += f"mad.lo.u32 %r30, %r30, {(*block, *grid)[n]}, %r{n};"
    body += f"mad.wide.u32 %my_out, %r30, {4 * len(names)}, %out; {store_row('out', 0, len(names))}"
    rows = []
    for n, place in enumerate(itertools.product(*map(range, (*block, *grid)[::-1]))):
        lane = n % np.prod(block) % 32
        tests = (lane.__eq__, lane.__gt__, lane.__ge__, lane.__lt__, lane.__le__)
        masks = [sum(1 << other for other in range(32) if test(other)) for test in tests]
        rows.append([*place[::-1], *block, *grid, lane, *masks, 32])
    return Case(body, {}, {"out": np.array(rows, "u4")}, block, grid)


def constants(rng):
    singles = {"1.5": 1.5, "-0.1": -0.1, "2.5e-3": 2.5e-3, "1e2": 100, "0f3FC00000": 1.5}
    singles["0d3FF8000000000000"] = 1.5
    integers = {"-1": 2**32 - 1, "0x1F": 31, "017": 15, "0b101": 5, "7U": 7, "0": 0}
    lines = ["setp.eq.u32 %p0, %block, 0;"]
    for n, text in enumerate(singles):
        lines += [f"mov.f32 %r{3 * n}, {text}; selp.f32 %r{3 * n + 1}, {text}, 0.0, %p0;"]
        lines += [f"add.f32 %r{3 * n + 2}, %block, {text};"]
    lines += [f"mov.u32 %r{20 + n}, {text};" for n, text in enumerate(integers)]
    lines += ["mov.f64 %d0, -0.1; mov.f64 %d1, 0d4008000000000000; mov.s64 %d2, -2;"]
    lines += [store_row("singles", 0, 18), store_row("integers", 20, 6)]
    lines += [store_row("doubles", 0, 2, 64), store_row("long", 2, 1, 64)]
    expected = {
        "singles": np.array([np.repeat([*singles.values()], 3)], "f4"),
        "integers": np.array([[*integers.values()]], "u4"),
        "doubles": np.array([[-0.1, 3]]),
        "long": np.array([-2]),
    }
    return Case("\n".join(lines), {}, expected, threads=1)


def warp_barriers_in_two_branches(rng):
    """Lanes meet at different instructions, and then read what the others have written."""
    x = random_bits(rng, "u4", 32)
    exchange = "st.shared.u32 [%r1], %r0; bar.warp.sync -1; ld.shared.u32 %r3, [%r2];"
    body = f"""{load_row("x", 0, 1)}
        mad.lo.u32 %r1, %lane, 4, %tile; xor.b32 %r2, %r1, 64;
        setp.lt.u32 %p0, %lane, 16;
        @%p0 bra low;
        {exchange} bra done;
        low: {exchange}
        done: {store_row("out", 3, 1)}"""
    return Case(body, {"x": x}, {"out": np.roll(x, 16)}, shared=128)


def fewer_registers(rng):
    body = f"setmaxnreg.dec.sync.aligned.u32 24; mov.u32 %r0, %thread; {store_row('out', 0, 1)}"
    return Case(body, {}, {"out": np.arange(128, dtype="u4")}, threads=128, arch="sm_90a")


RECIPES = [
    *recipes(divergence, number=range(8)),
    *recipes(branch_table),
    *recipes(calls),
    *recipes(arguments_in_registers),
    *recipes(shared_variable_of_a_function),
    *recipes(special_registers),
    *recipes(constants),
    *recipes(fewer_registers),
    *recipes(warp_barriers_in_two_branches),
]
