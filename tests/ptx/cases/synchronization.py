"""Barriers, mbarriers, flags and locks. All of these kernels are free of races."""

import numpy as np

from tests.ptx.case import Case, Expected, recipes
from tests.ptx.cases.copies import BARRIER, bulk_load
from tests.ptx.cases.matrices import fragments, in_c, lay_out, matrix
from tests.ptx.cases.numbers import random_bits
from tests.ptx.cases.snippets import (
    load_row,
    repeat,
    spin_until,
    store_row,
    vector,
    wait_for_phase,
    when,
)

OWN_WORD = "mad.lo.u32 %r1, %thread, 4, %tile;"
LANES_WORD = "mad.lo.u32 %r1, %lane, 4, %tile;"


def exchange(rng, barrier):
    """Three times over, each warp takes its neighbour's values."""
    x = random_bits(rng, "u4", 2, 128)
    barrier = {
        "bar": "bar.sync 0;",
        "barrier": "barrier.cta.sync.aligned 15;",
        "counted": "barrier.sync 3, 128;",
        "pairs": "shr.u32 %r5, %warp, 1; add.u32 %r5, %r5, 1; bar.sync %r5, 64;",
    }[barrier]
    step = f"st.shared.b32 [%r1], %r0; {barrier} ld.shared.b32 %r0, [%r2]; {barrier}"
    body = f"""{load_row("x", 0, 1)} {OWN_WORD} xor.b32 %r2, %r1, 128;
        {repeat("%r3", 3, step)} {store_row("out", 0, 1)}"""
    return Case(body, {"x": x.ravel()}, {"out": x[:, np.arange(128) ^ 32].ravel()}, 128, 2, 512)


def barrier_reductions(rng):
    x = np.stack([np.zeros(80), np.ones(80), rng.integers(2, size=80)]).astype("u4")
    body = f"""{load_row("x", 0, 1)} setp.ne.u32 %p0, %r0, 0;
        bar.red.popc.u32 %r1, 0, %p0; barrier.red.popc.aligned.u32 %r2, 1, !%p0;
        bar.red.and.pred %p1, 0, %p0; selp.u32 %r3, 1, 0, %p1;
        bar.red.or.pred %p1, 2, 96, %p0; selp.u32 %r4, 1, 0, %p1;
        {store_row("out", 1, 4)}"""
    out = np.array([[row.sum(), 80 - row.sum(), row.all(), row.any()] for row in x], "u4")
    return Case(body, {"x": x.ravel()}, {"out": np.repeat(out, 80, 0)}, 80, 3)


def barrier_after_exits(rng):
    """Nobody waits for a warp that has exited."""
    body = f"""setp.eq.u32 %p0, %warp, 1; @%p0 exit;
        {OWN_WORD} st.shared.b32 [%r1], %thread;
        bar.sync 0;
        xor.b32 %r1, %r1, 256; ld.shared.b32 %r0, [%r1]; {store_row("out", 0, 1)}"""
    threads = np.arange(96, dtype="u4")
    out = np.where(threads // 32 == 1, 0, threads ^ 64)
    return Case(body, {"out": 0 * out}, {"out": out}, 96, shared=384)


def handing_over(rng, produce, consume, start="", **rest):
    """Warp 1 sends four rows to warp 0 through one buffer. `%r3` counts them, and `%r4` is the
    count's parity. `produce` and `consume` put their waits and signals around the access."""
    x = random_bits(rng, "u4", 32, 4)
    step = "and.b32 %r4, %r3, 1; mad.lo.u32 %r5, %lane, 4, %r3;"
    send = "mad.wide.u32 %d0, %r5, 4, %x; ld.global.b32 %r0, [%d0]; st.shared.b32 [%r1], %r0;"
    take = "ld.shared.b32 %r0, [%r1]; mad.wide.u32 %d0, %r5, 4, %out; st.global.b32 [%d0], %r0;"
    body = f"""{LANES_WORD} {when("eq %thread, 0", start)} bar.sync 0;
        {when("eq %warp, 1", repeat("%r3", 4, step + produce(send)))}
        {when("eq %warp, 0", repeat("%r3", 4, step + consume(take)))}"""
    return Case(body, {"x": x}, {"out": x}, 64, shared=128, **rest)


def named_barriers(rng):
    return handing_over(
        rng,
        lambda send: f"{send} bar.arrive 1, 64; bar.sync 2, 64;",
        lambda take: f"bar.sync 1, 64; {take} bar.arrive 2, 64;",
    )


def mbarriers(rng, arrival):
    """A new mbarrier counts as having finished a phase of parity 1."""
    count, arrive = {
        "each": (32, "mbarrier.arrive.release.cta.shared::cta.b64 _, [X];"),
        "counted": (64, "mbarrier.arrive.shared.b64 %d1, [X], 2;"),
        "twice": (64, "mbarrier.arrive.noComplete.shared.b64 %d1, [X], 1;"),
        "one": (1, "bar.warp.sync -1;" + when("eq %lane, 0", "mbarrier.arrive.b64 _, [X];")),
    }[arrival]
    arrive += "mbarrier.arrive.shared.b64 _, [X];" * (arrival == "twice")
    full, empty = (arrive.replace("[X]", f"[{name}]") for name in ("full", "empty"))
    return handing_over(
        rng,
        lambda send: f"xor.b32 %r6, %r4, 1; {wait_for_phase('empty', '%r6')} {send} {full}",
        lambda take: f"{wait_for_phase('full', '%r4')} {take} {empty}",
        "".join(f"mbarrier.init.shared.b64 [{name}], {count};" for name in ("full", "empty")),
        module=f"{BARRIER}\n.shared .align 8 .b64 empty;",
        arch="sm_90",
    )


def flags(rng, access):
    """Each side counts its turns in a word of shared memory, and the other waits for it."""
    signal, look = {
        "volatile": ("membar.cta; st.volatile.shared.u32 [X], %r6;", "ld.volatile.shared.u32"),
        "acquire": ("st.release.cta.shared.u32 [X], %r6;", "ld.acquire.cta.shared.u32"),
        "atomic": ("fence.acq_rel.cta; atom.shared.add.u32 %r7, [X], 1;", "atom.shared.add.u32"),
    }[access]

    def wait(flag, count):
        load = f"{look} %r154, [{flag}]{', 0' * (access == 'atomic')};"
        return f"{spin_until(f'ge {count}', load)} {'membar.cta;' * (access != 'acquire')}"

    def tell(flag):
        return f"bar.warp.sync -1; {when('eq %lane, 0', signal.replace('[X]', f'[{flag}]'))}"

    return handing_over(
        rng,
        lambda send: f"add.u32 %r6, %r3, 1; {wait('turns+4', '%r3')} {send} {tell('turns')}",
        lambda take: f"add.u32 %r6, %r3, 1; {wait('turns', '%r6')} {take} {tell('turns+4')}",
        "st.volatile.shared.u32 [turns], 0; st.volatile.shared.u32 [turns+4], 0;",
        module=".shared .align 4 .u32 turns[2];",
    )


def mbarrier_states(rng):
    """A wait by the state that an arrival returned, after many tests that rightly fail."""
    test = "mbarrier.test_wait.shared.b64 %p0, [full], %d0;"
    body = f"""mbarrier.init.shared.b64 [full], 2;
        mbarrier.arrive.shared.b64 %d0, [full];
        mov.u32 %r0, 0;
        {repeat("%r3", 100, f"{test} @!%p0 add.u32 %r0, %r0, 1;")}
        mbarrier.arrive.shared.b64 %d1, [full];
        {test} selp.u32 %r1, 1, 0, %p0;
        mbarrier.inval.shared.b64 [full];
        {store_row("out", 0, 2)}"""
    return Case(body, {}, {"out": np.array([[100, 1]], "u4")}, threads=1, module=BARRIER)


def bytes_that_are_expected(rng):
    """A phase lasts until its arrivals and its bytes are all in."""
    x = random_bits(rng, "u4", 1, 8)
    body = f"""mbarrier.init.shared.b64 [full], 1; fence.proxy.async;
        mbarrier.expect_tx.relaxed.cta.shared.b64 [full], 32;
        mbarrier.arrive.shared.b64 _, [full];
        {bulk_load("tile", "%x", 16)}
        mbarrier.test_wait.parity.shared.b64 %p0, [full], 0; selp.u32 %r0, 1, 0, %p0;
        {bulk_load("tile+16", "%x+16", 16)}
        {wait_for_phase("full", 0)}
        ld.shared.b32 %r1, [tile+28]; {store_row("out", 0, 2)}"""
    out = np.array([[0, x[0, 7]]], "u4")
    return Case(body, {"x": x}, {"out": out}, 1, shared=32, module=BARRIER, arch="sm_90")


def warpgroup_releases_a_tile(rng):
    """As in CUTLASS's pipelines, one thread speaks for its warpgroup once the product is done."""
    a, b = matrix(rng, "f16", "whole", 2, 64, 16), matrix(rng, "f16", "whole", 2, 16, 8)
    images = np.zeros((2, 2304), "u1")
    for image, x, y in zip(images, a, b, strict=True):
        in_a, in_b = lay_out(image, 0, x, 16, False), lay_out(image, 2048, y.T, 16, False)
    refill = f"""xor.b32 %r6, %r3, 1; {wait_for_phase("empty", "%r6")}
        mad.wide.u32 %d3, %r3, 2304, %images;
        mbarrier.arrive.expect_tx.shared.b64 _, [full], 2304; {bulk_load("%tile", "%d3", 2304)}"""
    multiply = f"""{wait_for_phase("full", "%r3")}
        setp.ne.u32 %p0, %r3, 0;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {vector("r", 8, 4)}, %d1, %d2, %p0,
            1, 1, 0, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {when("eq %thread, 0", "mbarrier.arrive.shared.b64 _, [empty];")}"""
    start = "mbarrier.init.shared.b64 [full], 1; mbarrier.init.shared.b64 [empty], 1;"
    body = f""".shared .align 8 .b64 empty;
        shr.u32 %r4, %tile, 4; cvt.u64.u32 %d0, %r4;
        add.u64 %d1, %d0, {in_a}; add.u64 %d2, %d0, {in_b};
        {when("eq %thread, 0", start)} fence.proxy.async; bar.sync 0;
        {when("eq %thread, 128", repeat("%r3", 2, refill))}
        {when("lt %warp, 4", repeat("%r3", 2, multiply) + store_row("out", 8, 4))}"""
    out = fragments((a.astype("f4") @ b.astype("f4")).sum(0) + 0, in_c)
    expected = {"out": Expected(out, np.spacing(0.0))}
    return Case(body, {"images": images}, expected, 160, 1, 2304, module=BARRIER, arch="sm_90a")


def lock(rng, space):
    """Every thread takes it, so the lanes of one warp wait for each other too."""
    place, blocks = ("tile", 1) if space == "shared" else ("%state", 3)
    guarded = f"""
        {spin_until("eq 0", f"atom.acquire.gpu.{space}.cas.b32 %r154, [{place}], 0, 1;")}
        ld.{space}.u32 %r0, [{place}+4]; add.u32 %r0, %r0, 1; st.{space}.u32 [{place}+4], %r0;
        atom.release.gpu.{space}.exch.b32 %r1, [{place}], 0;"""
    finish = "ld.shared.u64 %d0, [tile]; st.global.u64 [%state], %d0;" * (space == "shared")
    body = f"""{when("eq %thread, 0", "st.shared.u64 [tile], 0;")} bar.sync 0;
        {guarded} barrier.sync 0; {when("eq %thread, 0", finish)}"""
    state = np.array([0, 64 * blocks], "u4")
    return Case(body, {"state": 0 * state}, {"state": state}, 64, blocks)


def barrier_of_the_grid(rng):
    x = random_bits(rng, "u4", 4 * 64)
    meet = "fence.sc.gpu; red.global.add.u32 [%count], 1;"
    meet += spin_until("eq 4", "nanosleep.u32 20; ld.acquire.gpu.global.u32 %r154, [%count];")
    body = f"""{load_row("x", 0, 1)} {store_row("sent", 0, 1)}
        bar.sync 0; {when("eq %thread, 0", meet)} bar.sync 0;
        xor.b32 %r1, %index, 192; mad.wide.u32 %d0, %r1, 4, %sent;
        ld.global.b32 %r0, [%d0]; {store_row("out", 0, 1)}"""
    inputs = {"x": x, "sent": 0 * x, "count": np.zeros(1, "u4")}
    return Case(body, inputs, {"out": x[np.arange(256) ^ 192]}, 64, 4)


def chain_of_blocks(rng, waits_for, look):
    """A running sum. Each block stores a value, waits for its neighbour, and reads both."""
    x, is_previous = random_bits(rng, "u4", 5), waits_for == "previous"
    step, first = (-4, 0) if is_previous else (4, 4)
    sleep = "nanosleep.u32 20;" * look.endswith(".cg")
    wait = spin_until("ne 0", f"{sleep} ld.{look}.u32 %r154, [%my_ready+{step}];")
    wait += f"membar.gl; ld.global.u32 %r1, [%my_sums+{step}];"
    body = f"""{load_row("x", 0, 1)} {store_row("sums", 0, 1)} mov.u32 %r1, 0;
        {when(f"ne %block, {first}", wait)}
        {load_row("sums", 0, 1)} add.u32 %r0, %r0, %r1; {store_row("sums", 0, 1)}
        st.release.gpu.global.u32 [%my_ready], 1;"""
    sums = x.cumsum(dtype="u4") if is_previous else x[::-1].cumsum(dtype="u4")[::-1]
    return Case(body, {"x": x, "ready": 0 * x}, {"sums": sums}, 1, 5, clues={"memory/race"})


RECIPES = [
    *recipes(exchange, barrier=["bar", "barrier", "counted", "pairs"]),
    *recipes(barrier_reductions),
    *recipes(barrier_after_exits),
    *recipes(named_barriers),
    *recipes(mbarriers, arrival=["each", "counted", "twice", "one"]),
    *recipes(flags, access=["volatile", "acquire", "atomic"]),
    *recipes(mbarrier_states),
    *recipes(bytes_that_are_expected),
    *recipes(warpgroup_releases_a_tile),
    *recipes(lock, space=["shared", "global"]),
    *recipes(barrier_of_the_grid),
    *recipes(
        chain_of_blocks,
        waits_for=["previous", "next"],
        look=["acquire.gpu.global", "volatile.global", "global.cv", "global.cg"],
    ),
]
