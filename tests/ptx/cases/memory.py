"""Loads, stores and atomics in each space, and the conversions between spaces."""

import operator

import numpy as np

from tests.ptx.case import Case, Expected, recipes
from tests.ptx.cases.floats import compute
from tests.ptx.cases.forms import on_both_halves, spellings
from tests.ptx.cases.integers import LOGIC
from tests.ptx.cases.numbers import FLOATS, dtype, element, random_bits, samples, width, wrapped
from tests.ptx.cases.snippets import load_row, store_row, vector

THREADS = 64
SPACES = ["global", "shared", "local"]
TYPES = [*(f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64)), "f32", "f64"]


def own_place(space, is_generic=False):
    """Point `%d0` to 16 bytes that are this thread's alone. Also return the space's modifier."""
    text = {
        "global": "mov.u64 %d0, %my_place;",
        "shared": "mov.u64 %d0, tile; mad.wide.u32 %d0, %thread, 16, %d0;",
        "local": ".local .align 16 .b8 own[16]; mov.u64 %d0, own;",
    }[space]
    return (f"{text} cvta.{space}.u64 %d0, %d0;", "") if is_generic else (text, f".{space}")


def at_own_places(lines, inputs, expected, arch="sm_80"):
    inputs = inputs | {"place": np.zeros((THREADS, 16), "u1")}
    return Case("\n".join(lines), inputs, expected, THREADS, shared=16 * THREADS, arch=arch)


def loads(rng, space, address):
    """Each type and vector, into 64-bit registers, and into 32-bit ones where it fits."""
    x, (start, modifier) = (
        random_bits(rng, "u1", THREADS, 16),
        own_place(space, address == "generic"),
    )
    lines = [start, load_row("x", 0, 4), f"st{modifier}.v4.b32 [%d0], {vector('r', 0, 4)};"]
    expected = {}
    for type_, count, bits in transfers():
        size, name = count * width(type_) // 8, f"out{len(expected)}"
        registers = vector("d" if bits == 64 else "r", 4, count)
        opcode = f"ld{modifier}{f'.v{count}' * (count > 1)}.{type_}"
        lines += [f"{opcode} {registers}, [%d0+{16 - size}];", store_row(name, 4, count, bits)]
        values = x[:, 16 - size :].copy().view(dtype(type_.replace("f", "b")))
        expected[name] = Expected(values.astype(f"u{bits // 8}"), label=opcode)
    return at_own_places(lines, {"x": x}, expected)


def stores(rng, space, address):
    """A wider register gives its low bits, and the bytes beside the target stay as they were."""
    x, (start, modifier) = (
        random_bits(rng, "u8", THREADS, 4),
        own_place(space, address == "generic"),
    )
    lines = [start, load_row("x", 4, 4, 64), *(f"cvt.u32.u64 %r{n}, %d{n};" for n in range(4, 8))]
    expected = {}
    for type_, count, bits in transfers():
        size, name = count * width(type_) // 8, f"out{len(expected)}"
        opcode = f"st{modifier}{f'.v{count}' * (count > 1)}.{type_}"
        lines += [f"st{modifier}.v2.b64 [%d0], {{-1, -1}};"]
        lines += [f"{opcode} [%d0+{16 - size}], {vector('d' if bits == 64 else 'r', 4, count)};"]
        lines += [f"ld{modifier}.v4.b32 {vector('r', 0, 4)}, [%d0];", store_row(name, 0, 4)]
        after = np.full((THREADS, 16), 255, "u1")
        after[:, 16 - size :] = x[:, :count].astype(f"u{width(type_) // 8}").view("u1")
        expected[name] = Expected(after, label=opcode)
    return at_own_places(lines, {"x": x}, expected)


def transfers():
    """Each type, number of elements, and width of register."""
    return [
        (type_, count, bits)
        for type_ in TYPES
        for count in (1, 2, 4)
        for bits in (32, 64)
        if count * width(type_) <= 128
        and (bits == width(type_) or (bits > width(type_) and type_ != "f32"))
    ]


def hints_and_orders(rng):
    """None of them changes a value."""
    x, scopes = random_bits(rng, "u4", THREADS), "cta|cluster|gpu|sys"
    evictions = "L1::evict_first|L1::evict_last|L1::no_allocate|L2::cache_hint"
    reads = [
        *spellings("ld", "weak|volatile", "global"),
        *spellings("ld", "relaxed|acquire", scopes, "global"),
        *spellings("ld.global", f"ca|cg|cs|lu|cv|nc|L2::128B|{evictions}"),
        "ldu.global",
    ]
    writes = [
        *spellings("st", "weak|volatile", "global"),
        *spellings("st", "relaxed|release", scopes, "global"),
        *spellings("st.global", f"wb|cg|cs|wt|{evictions}"),
    ]
    lines = [
        """createpolicy.fractional.L2::evict_last.b64 %d0, 1.0;
        prefetch.global.L2 [%my_x]; prefetchu.L1 [%x];
        applypriority.global.L2::evict_normal [%x], 128;
        pmevent 0; nanosleep.u32 1; griddepcontrol.wait; griddepcontrol.launch_dependents;"""
    ]
    expected = {}
    for n, read in enumerate(reads):
        write, is_uniform = writes[n % len(writes)], read.startswith("ldu")
        policies = [", %d0" * ("cache_hint" in each) for each in (read, write)]
        lines += [f"{read}.b32 %r0, [{'%x' if is_uniform else '%my_x'}]{policies[0]};"]
        lines += [f"{write}.b32 [%my_out{n}], %r0{policies[1]};"]
        values = np.full_like(x, x[0]) if is_uniform else x
        expected[f"out{n}"] = Expected(values, label=f"{read} and {write}")
    return Case("\n".join(lines), {"x": x}, expected, THREADS, arch="sm_90")


def gather_and_scatter(rng):
    """Lanes go to unrelated places, some are switched off, and the offset is negative."""
    x, order = random_bits(rng, "u4", THREADS), rng.permutation(THREADS).astype("u4")
    body = """
        ld.global.u32 %r0, [%my_order];
        add.u32 %r1, %r0, 2;
        mad.wide.u32 %d0, %r1, 4, %x;
        mad.wide.u32 %d1, %r1, 4, %scattered;
        setp.lt.u32 %p0, %r0, 40;
        mov.u32 %r2, 7;
        @%p0 ld.global.u32 %r2, [%d0+-8];
        st.global.u32 [%my_gathered], %r2;
        @!%p0 st.global.u32 [%d1+-8], %thread;"""
    scattered = np.where(np.arange(THREADS) < 40, 0, np.argsort(order)).astype("u4")
    expected = {"gathered": np.where(order < 40, x[order], 7), "scattered": scattered}
    return Case(body, {"x": x, "order": order, "scattered": 0 * x}, expected, THREADS)


def spaces_within_a_warp(rng):
    """One generic instruction goes to three spaces at once."""
    x = random_bits(rng, "u4", THREADS)
    lines = [
        f"{own_place(space, True)[0]} mov.u64 %d{n + 1}, %d0;" for n, space in enumerate(SPACES)
    ]
    lines.append(f"""
        rem.u32 %r0, %thread, 3;
        setp.eq.u32 %p0, %r0, 0; setp.eq.u32 %p1, %r0, 1; setp.eq.u32 %p2, %r0, 2;
        @%p0 mov.u64 %d0, %d1;
        @%p1 mov.u64 %d0, %d2;
        {load_row("x", 1, 1)}
        st.b32 [%d0], %r1;""")
    for n, space in enumerate(SPACES):
        lines += [f"isspacep.{space} %p3, %d0; selp.u32 %r{3 + n}, 1, 0, %p3;"]
        lines += [f"@%p{n} cvta.to.{space}.u64 %d4, %d0; @%p{n} ld.{space}.b32 %r2, [%d4];"]
    out = np.column_stack([x, np.eye(3, dtype="u4")[np.arange(THREADS) % 3]])
    return at_own_places([*lines, store_row("out", 2, 4)], {"x": x}, {"out": out})


def variables(rng):
    module = """
        .const .align 4 .u32 table[4] = {10, 0x20, 030, -4};
        .global .align 4 .f32 scales[3] = {1.5, 0fC0000000};
        .extern .shared .align 16 .b8 dynamic[];"""
    body = f"""
        and.b32 %r9, %thread, 3;
        mov.u64 %d0, table; mad.wide.u32 %d0, %r9, 4, %d0;
        ld.const.u32 %r0, [%d0];
        cvta.const.u64 %d0, %d0; ld.u32 %r1, [%d0];
        ld.global.b32 %r2, [scales]; ld.global.b32 %r3, [scales+4]; ld.global.b32 %r4, [scales+8];
        st.shared.u32 [tile], 5; st.shared.u32 [dynamic+60], 6;
        ld.shared.u32 %r5, [tile]; ld.shared.u32 %r6, [dynamic+60];
        mov.u32 %r7, %dynamic_smem_size;
        mov.u64 %d1, out_pointer; ld.param.u64 %d1, [%d1]; cvta.to.global.u64 %d1, %d1;
        setp.eq.u64 %p0, %d1, %out; selp.u32 %r8, 1, 0, %p0;
        {store_row("out", 0, 9)}"""
    rest = [*np.array([1.5, -2, 0], "f4").view("u4"), 5, 6, 64, 1]
    out = np.array([[x, x, *rest] for x in [10, 32, 24, 2**32 - 4] * 8], "u4")
    return Case(body, {}, {"out": out}, module=module, dynamic_shared=64)


STEPS = {
    **{"add": operator.add, "min": min, "max": max, **LOGIC, "exch": lambda old, b: b},
    "inc": lambda old, b: 0 if old >= b else old + 1,
    "dec": lambda old, b: b if old == 0 or old > b else old - 1,
    "cas": lambda old, b, c: c if old == b else old,
}
ATOMICS = [
    *spellings("add", "u32|s32|u64|f32|f64"),
    *spellings("add.noftz", "f16|f16x2|bf16|bf16x2"),
    *spellings("min|max", "u32|s32|u64|s64"),
    *spellings("and|or|xor|exch|cas", "b32|b64"),
    *["cas.b16", "inc.u32", "dec.u32"],
]
VECTOR_ATOMICS = [
    *spellings("add", "v2|v4", "f32"),
    *spellings("add|min|max", "noftz", "v2|v4|v8", "f16|bf16"),
    *spellings("add|min|max", "noftz", "v2|v4", "f16x2|bf16x2"),
]


def step_of(name, type_, space):
    if element(type_) not in FLOATS:
        return lambda *operands: wrapped(STEPS[name](*operands), type_)
    modifiers = ["ftz"] * (type_ == "f32" and space == "global")
    return on_both_halves(lambda *x: compute(name, modifiers, element(type_), *x), type_)


def atomics(rng, space, address):
    """Each thread updates a place of its own, so the old value and the new one are both known."""
    start, modifier = own_place(space, address == "generic")
    forms = ATOMICS + VECTOR_ATOMICS * (space == "global")
    lines, inputs, expected = [start], {}, {}
    for n, form in enumerate(forms):
        name, *middle, type_ = form.split(".")
        count, bits = int(middle[-1][1]) if ".v" in form else 1, width(type_)
        old, b, c = (samples(rng, type_, THREADS * count) for _ in range(3))
        b[::3] = old[::3]
        operands = [x.tolist() for x in (old, b, c)[: 2 + (name == "cas")]]
        new = np.array(list(map(step_of(name, type_, space), *operands)), old.dtype)
        old, b, c, new = (x.reshape(THREADS, -1) for x in (old, b, c, new))
        inputs |= {f"old{n}": old, f"b{n}": b, f"c{n}": c}
        letter = {16: "h", 32: "r", 64: "d"}[bits]
        own = vector(letter, 8, count) if count > 1 else f"%{letter}8"

        def move(opcode, place, count=count, bits=bits, letter=letter):
            pairs = [[f"%{letter}{8 + k}", f"[{place}+{k * bits // 8}]"] for k in range(count)]
            order = 1 if opcode.startswith("ld") else -1
            return "".join(f"{opcode}.b{bits} {', '.join(pair[::order])};" for pair in pairs)

        for kind in ["atom"] if name in ("exch", "cas") else ["atom", "red"]:
            lines += [move("ld.global", f"%my_old{n}"), move(f"st{modifier}", "%d0")]
            lines += [move("ld.global", f"%my_b{n}"), f"ld.global.b{bits} %{letter}1, [%my_c{n}];"]
            if kind == "atom":
                third = f", %{letter}1" * (name == "cas")
                lines += [f"atom{modifier}.{form} {own}, [%d0], {own}{third};"]
                lines += [move("st.global", f"%my_result{n}")]
                expected[f"result{n}"] = Expected(old, label=f"the result of atom.{form}")
            else:
                lines += [f"red{modifier}.{form} [%d0], {own};"]
            lines += [move(f"ld{modifier}", "%d0"), move("st.global", f"%my_{kind}{n}")]
            expected[f"{kind}{n}"] = Expected(new, label=f"{kind}.{form}", operands=(old, b))
    return at_own_places(lines, inputs, expected, "sm_90")


def contended_atomics(rng):
    """Every thread draws a different ticket, and a histogram loses no count."""
    keys, blocks = rng.integers(4, size=3 * THREADS).astype("u4"), 3
    body = """
        atom.relaxed.gpu.global.add.u32 %r0, [%counter], 1;
        mad.wide.u32 %d0, %r0, 4, %drawn;
        red.global.add.u32 [%d0], 1;
        setp.lt.u32 %p0, %thread, 4;
        mad.lo.u32 %r1, %thread, 4, %tile;
        @%p0 st.shared.u32 [%r1], 0;
        bar.sync 0;
        ld.global.u32 %r2, [%my_keys];
        mad.lo.u32 %r2, %r2, 4, %tile;
        red.shared.add.u32 [%r2], 1;
        bar.sync 0;
        @!%p0 exit;
        ld.shared.u32 %r3, [%r1];
        mad.wide.u32 %d1, %thread, 4, %counts;
        red.release.gpu.global.add.u32 [%d1], %r3;"""
    expected = {"counter": [len(keys)], "drawn": np.ones_like(keys), "counts": np.bincount(keys)}
    expected = {name: np.array(values, "u4") for name, values in expected.items()}
    inputs = {"keys": keys, **{name: 0 * values for name, values in expected.items()}}
    return Case(body, inputs, expected, THREADS, blocks)


RECIPES = [
    *recipes(loads, space=SPACES, address=["direct", "generic"]),
    *recipes(stores, space=SPACES, address=["direct", "generic"]),
    *recipes(atomics, space=["global"], address=["direct", "generic"]),
    *recipes(atomics, space=["shared"], address=["direct"]),
    *recipes(hints_and_orders),
    *recipes(gather_and_scatter),
    *recipes(spaces_within_a_warp),
    *recipes(variables),
    *recipes(contended_atomics),
]
