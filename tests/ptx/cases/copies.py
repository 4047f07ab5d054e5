"""cp.async, bulk copies, and the tensor memory accelerator."""

import math

import numpy as np

from tests.ptx.case import Case, Expected, recipes
from tests.ptx.cases.matrices import swizzle
from tests.ptx.cases.numbers import dtype, random_bits
from tests.ptx.cases.snippets import copy_out_tile, fill_tile, load_row, wait_for_phase, when

THREADS = 64
BARRIER = ".shared .align 8 .b64 full;"
ELEMENT_TYPES = {"u8": 0, "u16": 1, "u32": 2, "s32": 3, "u64": 4, "s64": 5, "f16": 6, "f32": 7}
ELEMENT_TYPES |= {"f64": 9, "bf16": 10}


def async_copy(rng, form, source):
    """The source may be cut short or ignored, and the rest is then zeros."""
    size = int(form.rpartition(":")[2])
    x, counts = random_bits(rng, "u1", THREADS, size), rng.integers(size + 1, size=THREADS)
    extra, kept = {
        "whole": ("", size + 0 * counts),
        "cut": (", %r0", counts),
        "ignored": (", %p0", np.where(counts < 2, 0, size)),
    }[source]
    body = f"""{load_row("counts", 0, 1)}
        setp.lt.u32 %p0, %r0, 2;
        mad.lo.u32 %r1, %thread, {size}, %tile;
        createpolicy.fractional.L2::evict_first.b64 %d0, 1.0;
        cp.async.{form[:2]}.shared.global.L2::cache_hint [%r1], [%my_x], {size}{extra}, %d0;
        cp.async.wait_all;
        bar.sync 0;
        {copy_out_tile("out", x.size)}"""
    out = np.where(np.arange(size) < kept[:, None], x, 0)
    return Case(body, {"x": x, "counts": counts.astype("u4")}, {"out": out}, THREADS, shared=x.size)


def groups_of_copies(rng):
    """Each is read as soon as it has been waited for, while later ones are in flight."""
    x = random_bits(rng, "u4", THREADS, 3)
    body = "mad.lo.u32 %r1, %thread, 12, %tile;"
    for at in (0, 4, 8):
        body += (
            f"cp.async.ca.shared::cta.global [%r1+{at}], [%my_x+{at}], 4; cp.async.commit_group;"
        )
    for left, at in [(2, 0), (1, 4), (0, 8)]:
        body += f"cp.async.wait_group {left}; ld.shared.b32 %r2, [%r1+{at}];"
        body += f"st.global.b32 [%my_out+{at}], %r2;"
    return Case(body, {"x": x}, {"out": x}, THREADS, shared=x.nbytes)


def copies_that_arrive(rng, counting):
    x = random_bits(rng, "u4", THREADS)
    arrive = {
        "noinc": "cp.async.mbarrier.arrive.noinc.shared.b64 [full];",
        "inc": "cp.async.mbarrier.arrive.shared.b64 [full]; mbarrier.arrive.shared.b64 _, [full];",
    }[counting]
    body = f"""{when("eq %thread, 0", f"mbarrier.init.shared.b64 [full], {THREADS};")}
        bar.sync 0;
        mad.lo.u32 %r1, %thread, 4, %tile;
        cp.async.ca.shared.global [%r1], [%my_x], 4;
        {arrive}
        {wait_for_phase("full", 0)}
        xor.b32 %r1, %r1, 128; ld.shared.b32 %r2, [%r1]; st.global.b32 [%my_out], %r2;"""
    out = np.roll(x, 32)
    return Case(body, {"x": x}, {"out": out}, THREADS, shared=256, module=BARRIER, arch="sm_90")


def loading(size, copy):
    """One thread starts a bulk copy into the tile, and all wait for it."""
    start = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [full], {size}; {copy}"
    return f"""
        {when("eq %thread, 0", "mbarrier.init.shared::cta.b64 [full], 1; fence.proxy.async;")}
        bar.sync 0;
        {when("eq %thread, 0", start)}
        {wait_for_phase("full", 0)}"""


def storing(copy):
    finish = f"{copy} cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
    return f"fence.proxy.async; bar.sync 0; {when('eq %thread, 0', finish)}"


def bulk_load(target, source, size):
    opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    return f"{opcode} [{target}], [{source}], {size}, [full];"


def bulk_copies(rng, size):
    x = random_bits(rng, "u1", size)
    body = f"""cp.async.bulk.prefetch.L2.global [%x], {size};
        {loading(size, bulk_load("%tile", "%x", size))}
        {copy_out_tile("loaded", size)}
        {storing(f"cp.async.bulk.global.shared::cta.bulk_group [%stored], [%tile], {size};")}"""
    expected = {"loaded": x, "stored": x}
    return Case(body, {"x": x}, expected, THREADS, shared=size, module=BARRIER, arch="sm_90")


def describe(tensor, type_, box, span, fills_with_nan):
    """Make a tensor map of `%tensor` in the kernel, since a chip's layout of one is opaque."""
    settings = [("global_address.shared::cta.b1024.b64", "%tensor")]
    fields = {"rank": tensor.ndim - 1, "elemtype": ELEMENT_TYPES[type_], "interleave_layout": 0}
    fields |= {"swizzle_mode": int(math.log2(span // 16)), "fill_mode": int(fills_with_nan)}
    settings += [(f"{name}.shared::cta.b1024.b32", value) for name, value in fields.items()]
    for axis, (size, extent) in enumerate(zip(tensor.shape[::-1], box[::-1], strict=True)):
        for name, value in {"global_dim": size, "box_dim": extent, "element_stride": 1}.items():
            settings.append((f"{name}.shared::cta.b1024.b32", f"{axis}, {value}"))
    for axis, stride in enumerate(tensor.strides[-2::-1] if tensor.ndim > 1 else ()):
        settings.append(("global_stride.shared::cta.b1024.b64", f"{axis}, {stride}"))
    replace = "".join(f"tensormap.replace.tile.{name} [draft], {x};\n" for name, x in settings)
    build = f"""
        mov.u32 %r0, draft; mad.lo.u32 %r0, %lane, 4, %r0; st.shared.b32 [%r0], 0;
        bar.warp.sync -1;
        {when("eq %lane, 0", replace)}
        bar.warp.sync -1;
        tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
            [%d0], [draft], 128;
        cvta.global.u64 %d0, %d0;
        fence.proxy.tensormap::generic.acquire.gpu [%d0], 128;"""
    return f""".shared .align 128 .b8 draft[128];
        add.u64 %d0, %map, 127; and.b64 %d0, %d0, -128;
        {when("eq %warp, 0", build)}"""


def tensor_copy(rng, direction, rank, type_, span, fill="zeros"):
    """The box sticks out of the tensor. A load fills that part, and a store drops it."""
    kind = dtype(type_)
    inner, chunk = max(span, 32) // kind.itemsize, 16 // kind.itemsize
    box = (*[2, 2, 3, 8][5 - rank :], inner)
    shape = (*[2, 3, 3, 9][5 - rank :], inner + chunk)
    outer = [0, 2, 1, 3] if direction == "store" else [-1, 2, 1, -2]
    corner = (*outer[5 - rank :], 2 * chunk)
    tensor, held = random_bits(rng, kind, *shape), random_bits(rng, kind, *box)
    places = [x + at for x, at in zip(np.indices(box), corner, strict=True)]
    inside = np.all([(x >= 0) & (x < size) for x, size in zip(places, shape, strict=True)], 0)
    places = tuple(x[inside] for x in places)
    after = tensor.copy()
    if direction == "load":
        held[~inside], held[inside] = math.nan if fill == "nan" else 0, tensor[places]
    else:
        after[places] = held[inside]
    image = np.empty(held.size, kind)
    image[swizzle(np.arange(held.size) * kind.itemsize, span) // kind.itemsize] = held.ravel()
    where = f"[%d0, {{{', '.join(map(str, corner[::-1]))}}}]"
    opcode, size = f"cp.async.bulk.tensor.{rank}d", held.nbytes
    body = describe(tensor, type_, box, span, fill == "nan")
    inputs = {"tensor": tensor, "map": np.zeros(256, "u1")}
    if direction == "load":
        opcode += ".shared::cluster.global.tile.mbarrier::complete_tx::bytes"
        body += loading(size, f"{opcode} [%tile], {where}, [full];") + copy_out_tile("image", size)
    else:
        opcode += ".global.shared::cta.bulk_group"
        body += fill_tile("image", size) + storing(f"{opcode} {where}, [%tile];")
        inputs["image"] = image
    expected = {"tensor": Expected(after), "image": Expected(image)}
    return Case(body, inputs, expected, THREADS, shared=size, module=BARRIER, arch="sm_90a")


BOTH = ["load", "store"]
RECIPES = [
    *recipes(
        async_copy, form=["ca:4", "ca:8", "ca:16", "cg:16"], source=["whole", "cut", "ignored"]
    ),
    *recipes(groups_of_copies),
    *recipes(copies_that_arrive, counting=["inc", "noinc"]),
    *recipes(bulk_copies, size=[16, 1040]),
    *recipes(tensor_copy, direction=BOTH, rank=[1, 2, 3, 4, 5], type_=["f32"], span=[16]),
    *recipes(tensor_copy, direction=BOTH, rank=[2, 3], type_=["bf16"], span=[32, 64, 128]),
    *recipes(tensor_copy, direction=["load"], rank=[2], type_=[*ELEMENT_TYPES], span=[128]),
    *recipes(
        tensor_copy, direction=["load"], rank=[2], type_=["f16", "f32"], span=[16], fill=["nan"]
    ),
]
