"""ldmatrix, stmatrix, movmatrix, mma and wgmma. As in the manual's formulas for fragments, `g` is a
lane's group of four, `t` is its place in the group, and `i` counts its elements."""

import numpy as np

from tests.ptx.case import Case, Expected, recipes
from tests.ptx.cases.forms import spellings
from tests.ptx.cases.numbers import FLOATS, dtype, limits, random_bits, width
from tests.ptx.cases.snippets import copy_out_tile, fill_tile, load_row, store_row, vector

# The row and the column of each element of A, by the bits of an element.
IN_A = {
    8: lambda g, t, i: (g + 8 * (i % 8 >= 4), 4 * t + i % 4 + 16 * (i >= 8)),
    16: lambda g, t, i: (g + 8 * (i % 4 >= 2), 2 * t + i % 2 + 8 * (i >= 4)),
    32: lambda g, t, i: (g + 8 * (i % 2), t + 4 * (i >= 2)),
    64: lambda g, t, i: (g + 8 * (i % 2), t + 2 * (i - i % 2)),
}
IN_B = {
    8: lambda g, t, i: (4 * t + i % 4 + 16 * (i >= 4), g),
    16: lambda g, t, i: (2 * t + i % 2 + 8 * (i >= 2), g),
    32: lambda g, t, i: (t + 4 * i, g),
    64: lambda g, t, i: (t + 4 * i, g),
}


def in_c(g, t, i):
    return g + 8 * (i % 4 >= 2), 2 * t + i % 2 + 8 * (i // 4)


def fragments(matrix, layout):
    """A row for each lane. Each further 16 rows of a tall matrix are a further warp's."""
    if layout not in IN_B.values() and len(matrix) > 16:
        return np.concatenate([fragments(x, layout) for x in np.split(matrix, len(matrix) // 16)])
    lane, i = np.indices((32, matrix.size // 32))
    return matrix[layout(lane // 4, lane % 4, i)]


def shared_matrices(rng, instruction, count, transpose):
    """The rows are scattered over the tile."""
    image, rows = random_bits(rng, "u2", 64, 8), rng.permutation(64)[:32].astype("u4")
    matrices = image[rows[: 8 * count]].reshape(count, 8, 8)
    held = np.hstack([fragments(x.T if transpose else x, in_c) for x in matrices])
    opcode = (
        f"{instruction}.sync.aligned.m8n8.x{count}{f'.{transpose}' * bool(transpose)}.shared.b16"
    )
    start = f"{fill_tile('image', 1024)} bar.sync 0; {load_row('rows', 9, 1)}"
    start += "mad.lo.u32 %r9, %r9, 16, %tile;"
    if instruction == "ldmatrix":
        body = f"{start} {opcode} {vector('r', 0, count)}, [%r9]; {store_row('held', 0, count)}"
        return Case(body, {"image": image, "rows": rows}, {"held": held}, shared=1024)
    body = f"""{start} {load_row("held", 0, count)} {opcode} [%r9], {vector("r", 0, count)};
        bar.sync 0; {copy_out_tile("image", 1024)}"""
    before = image.copy()
    before[rows[: 8 * count]] = 0
    inputs = {"image": before, "rows": rows, "held": held}
    return Case(body, inputs, {"image": image}, shared=1024, arch="sm_90")


def movmatrix(rng):
    x = random_bits(rng, "u2", 8, 8)
    body = f"""{load_row("x", 0, 1)} movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r0;
        {store_row("out", 0, 1)}"""
    return Case(body, {"x": fragments(x, in_c)}, {"out": fragments(x.T, in_c)})


def matrix(rng, type_, values, *shape):
    """Small whole numbers have exact products and sums, whatever the unit's precision."""
    if type_ not in FLOATS:
        low, high = limits(type_)
        if type_ == "s32":  # near where it overflows
            return (high + rng.integers(-50_000, 50_000, shape)).astype("i4")
        return rng.integers(low, high + 1, shape).astype(dtype(type_))
    x = rng.integers(-4, 5, shape) if values == "whole" else rng.normal(size=shape)
    x = x.astype(dtype(type_))
    return (x.view("u4") >> 13 << 13).view("f4") if type_ == "tf32" else x


def product(a, b, c, values, saturates=False):
    """The manual leaves the order and the rounding of the sums open, so each may lose an ulp. For
    fp8 it promises only more than half precision."""
    x, y, z = (each.astype(np.float64) for each in (a, b, c))
    exact = x @ y + z
    if c.dtype.kind == "i":
        exact = np.clip(exact, *limits("s32")) if saturates else exact
        return Expected(fragments(exact.astype("i8").astype("i4"), in_c))
    precision = np.finfo(np.float16 if a.itemsize == 1 else c.dtype).eps
    slack = (len(b) + 1) * float(precision) * (abs(x) @ abs(y) + abs(z))
    slack = fragments(slack, in_c) if values == "real" else np.spacing(0.0)  # for a zero's sign
    return Expected(fragments(exact.astype(c.dtype), in_c), slack)


def mma(rng, form, values):
    shape, *saturates, d_type, a_type, b_type = form.split(".")
    m, n, k = map(int, shape[1:].replace("n", " ").replace("k", " ").split())
    a, b = matrix(rng, a_type, values, m, k), matrix(rng, b_type, values, k, n)
    c, bits = matrix(rng, d_type, values, m, n), 64 if d_type == "f64" else 32
    inputs = {"a": fragments(a, IN_A[width(a_type)]), "b": fragments(b, IN_B[width(b_type)])}
    inputs["c"] = fragments(c, in_c)
    letter, lines, registers = "d" if bits == 64 else "r", [], []
    for first, (name, held) in zip((0, 8, 12), inputs.items(), strict=True):
        count = 8 * held[0].nbytes // bits
        lines.append(load_row(name, first, count, bits))
        registers.append(vector(letter, first, count))
    # The results go to C's own registers, in reverse.
    results = [f"%{letter}{12 + x}" for x in reversed(range(count))]
    opcode = ".".join(["mma.sync.aligned", shape, "row.col", *form.split(".")[1:], d_type])
    lines.append(f"{opcode} {{{', '.join(results)}}}, {', '.join(registers)};")
    lines += [f"st.global.b{bits} [%my_out+{x * bits // 8}], {r};" for x, r in enumerate(results)]
    is_new = a_type[0] == "e" or (a_type, m) == ("f64", 16)
    expected = {"out": product(a, b, c, values, bool(saturates))}
    return Case("\n".join(lines), inputs, expected, arch="sm_90" if is_new else "sm_80")


def swizzle(offsets, span):
    """The 16-byte chunks of each span are permuted by the number of their 128-byte row."""
    chunk, row = offsets // 16, offsets // 128
    return (chunk ^ row % (span // 16)) * 16 + offsets % 16


def lay_out(image, start, operand, span, is_transposed):
    """Put an operand, with k as its second axis, into one of the manual's canonical layouts.
    Returns its descriptor, for a tile at address 0."""
    size, (line, k) = operand.itemsize, np.indices(operand.shape)
    if is_transposed:
        per_span, along_k, across = span // size, 8 * span, 16 * span
        offsets = line % per_span * size + line // per_span * across
        offsets += k % 8 * span + k // 8 * along_k
        leading, stride = (along_k, across) if span == 16 else (across, along_k)
    else:
        leading, stride = (128, 256) if span == 16 else (16, 8 * span)
        start += span - 32 if span > 32 else 0  # the last step along k, within the swizzled rows
        offsets = line % 8 * span + line // 8 * stride + k * size % 16 + k * size // 16 * leading
    image.view(operand.dtype)[swizzle(start + offsets, span) // size] = operand
    mode = {16: 0, 128: 1, 64: 2, 32: 3}[span]
    return start // 16 | leading // 16 << 16 | stride // 16 << 32 | mode << 62


def wgmma(
    rng, form, span=128, a_from="shared", transposed="", signs="1,1", keeps=1, values="whole"
):
    shape, *saturates, d_type, a_type, b_type = form.split(".")
    n, k = map(int, shape[4:].split("k"))
    a, b = matrix(rng, a_type, values, 64, k), matrix(rng, b_type, values, k, n)
    c, image = matrix(rng, d_type, values, 64, n), np.zeros(8192 + max(n * span, 8192), "u1")
    # The unit drops the last 13 bits of a tf32.
    noisy = (b.view("u4") | 0x1FFF).view("f4") if b_type == "tf32" else b
    in_a = lay_out(image, 0, a, span, "a" in transposed)
    in_b = lay_out(image, 8192, noisy.T, span, "b" in transposed)
    settings = [] if d_type == "s32" else signs.split(",")
    if width(a_type) == 16:
        settings += [str(int(x in transposed)) for x in ("ab" if a_from == "shared" else "b")]
    inputs = {"image": image, "a": fragments(a, IN_A[width(a_type)]), "c": fragments(c, in_c)}
    count = inputs["c"][0].nbytes // 4
    operands = [vector("r", 8, count), "%d1" if a_from == "shared" else vector("r", 0, 4), "%d2"]
    body = f"""{fill_tile("image", image.size)} {load_row("a", 0, 4)} {load_row("c", 8, count)}
        shr.u32 %r4, %tile, 4; cvt.u64.u32 %d0, %r4;
        add.u64 %d1, %d0, {in_a:#x}; add.u64 %d2, %d0, {in_b:#x};
        setp.ne.u32 %p0, %block, {keeps};
        fence.proxy.async; bar.sync 0;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.{form} {", ".join([*operands, "%p0", *settings])};
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        {store_row("out", 8, count)}"""
    a = -a if signs.count("-") == 1 else a
    expected = {"out": product(a, b, c if keeps else np.zeros_like(c), values, bool(saturates))}
    return Case(body, inputs, expected, threads=128, shared=image.size, arch="sm_90a")


FP8, INT8 = ("e4m3|e5m2",) * 2, ("|satfinite", "s32", "s8|u8", "s8|u8")
FLOAT_MMA = [
    *spellings("m16n8k8|m16n8k16", "f16.f16.f16|f32.f16.f16|f32.bf16.bf16"),
    *spellings("m16n8k4|m16n8k8", "f32.tf32.tf32"),
    *spellings("m8n8k4|m16n8k4|m16n8k8|m16n8k16", "f64.f64.f64"),
    *spellings("m16n8k32.f32", *FP8),
]
FLOAT_WGMMA = [
    *spellings("m64n24k16", "f16.f16.f16|f32.f16.f16|f32.bf16.bf16"),
    "m64n24k8.f32.tf32.tf32",
    *spellings("m64n24k32", "f16|f32", *FP8),
]
SPANS, SOURCES, USUAL = [16, 32, 64, 128], ["shared", "registers"], ["m64n128k16.f32.bf16.bf16"]
RECIPES = [
    *recipes(
        shared_matrices,
        instruction=["ldmatrix", "stmatrix"],
        count=[1, 2, 4],
        transpose=["", "trans"],
    ),
    *recipes(movmatrix),
    *recipes(mma, form=FLOAT_MMA, values=["whole", "real"]),
    *recipes(mma, form=[*spellings("m8n8k16|m16n8k16|m16n8k32", *INT8)], values=["whole"]),
    *recipes(wgmma, form=FLOAT_WGMMA, a_from=SOURCES, values=["whole", "real"]),
    *recipes(wgmma, form=[*spellings("m64n16k32", *INT8)], a_from=SOURCES),
    *recipes(wgmma, form=USUAL, span=SPANS, transposed=["", "a", "b", "ab"]),
    *recipes(wgmma, form=USUAL, a_from=["registers"], transposed=["b"]),
    *recipes(wgmma, form=["m64n8k8.f32.tf32.tf32", "m64n256k32.f32.e4m3.e4m3"], span=SPANS),
    *recipes(wgmma, form=["m64n8k16.f16.f16.f16"], transposed=["b"], span=SPANS),
    *recipes(wgmma, form=USUAL, signs=["-1,1", "1,-1", "-1,-1"], keeps=[0, 1]),
]
