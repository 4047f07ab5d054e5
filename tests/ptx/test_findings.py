"""Each faulty kernel is stopped with the right finding, and neither crashes nor hangs the core."""

import numpy as np
import pytest

from harness.core.errors import CannotEmulate
from harness.core.findings import Failure
from harness.emulation.memory.checker import Order
from tests.ptx.case import Case
from tests.ptx.cases import RECIPES
from tests.ptx.cases.copies import BARRIER, bulk_load
from tests.ptx.cases.snippets import repeat, spin_until, wait_for_phase, when
from tests.ptx.interpreter import results_of

pytestmark = pytest.mark.timeout(120, method="thread")  # A signal cannot interrupt the core.

LOCAL = ".local .align 16 .b8 own[16];"
INIT = when("eq %thread, 0", "mbarrier.init.shared.b64 [full], 1;") + "bar.sync 0;"
ZEROED = "st.shared.u32 [tile], 0; bar.sync 0;"
STORE, LOAD = "st.shared.u32 [tile], 1;", "ld.shared.u32 %r0, [tile];"
ADD = "red.shared.add.u32 [tile], 1;"
SHUFFLE = "shfl.sync.bfly.b32 %r0, %thread, 1, 31, {mask};"
COPY = "cp.async.ca.shared.global [tile], [%x], 4; cp.async.commit_group;"


def one_thread(body):
    return when("eq %thread, 0", body)


def two_warps(first, second):
    return when("eq %warp, 0", first) + when("eq %warp, 1", second)


def remarks_on(body, order=Order.FORWARD, blocks=1):
    case = Case(body, {"x": np.arange(1, 257, dtype="u4")}, {}, 64, blocks, 256, module=BARRIER)
    return [f"{each.rule}/{each.symptom}" for each in results_of(case, order=order)[1]]


def name_of(failure):
    return "{0.rule}/{0.symptom}".format(*failure.value.findings)


FAULTS = {
    "memory/misaligned": {
        "global": "ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%x+8];",
        "one lane": when("eq %thread, 37", "st.global.u32 [%x+2], 0;"),
        "shared": "st.shared.u64 [tile+4], 0;",
        "local": f"{LOCAL} st.local.u16 [own+1], 0;",
        "atomic": "red.global.add.u64 [%x+4], 1;",
        "ldmatrix": "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile+8];",
        "cp.async": "cp.async.cg.shared.global [tile], [%x+4], 16, 4;",
        "bulk size": INIT + one_thread(bulk_load("tile", "%x", 24)),
        "mbarrier": "mbarrier.init.shared.b64 [tile+4], 1;",
    },
    "memory/outside-space": {
        "after shared": "st.shared.u32 [tile+1024], 0;",
        "before shared": "ld.shared.u32 %r0, [%tile+-4096];",
        "generic": "cvta.shared.u64 %d0, tile; ld.u32 %r0, [%d0+65536];",
        "after local": f"{LOCAL} st.local.u32 [own+16], 0;",
        "before local": f"{LOCAL} ld.local.u32 %r0, [own+-4];",
        "parameters": "ld.param.u64 %d0, [x_pointer+8];",
        "cp.async": "cp.async.ca.shared.global [tile+1024], [%x], 4;",
        "huge bulk copy": INIT + one_thread(bulk_load("tile", "%x", 2**32 - 16)),
        "mbarrier": "mbarrier.init.shared.b64 [tile+1024], 1;",
    },
    "memory/outside": {
        "store": "st.global.u32 [%x+1024], 0;",
        "load": "ld.global.u32 %r0, [%x+-4];",
        "bulk copy": INIT + one_thread(bulk_load("tile", "%x+1008", 32)),
    },
    "memory/no-tensor": {"null": "mov.u64 %d0, 0; st.u32 [%d0], 0;"},
    "shared/race": {
        "store and load": ZEROED + two_warps(STORE, LOAD),
        "two stores": "st.shared.u32 [tile], %warp;",
        "part of a word": ZEROED + two_warps("st.shared.u8 [tile+3], 1;", LOAD),
        "atomic and load": ZEROED + two_warps(ADD, LOAD),
        "atomic and store": ZEROED + two_warps(ADD, "st.shared.u32 [tile], 5;"),
        "a warp's barrier": ZEROED + two_warps(STORE + "bar.warp.sync -1;", LOAD),
        "different barriers": ZEROED + two_warps(STORE + "bar.sync 1, 32;", LOAD),
        "after arriving": ZEROED
        + two_warps("bar.arrive 1, 64;" + STORE, "bar.sync 1, 64;" + LOAD)
        + "bar.sync 0;",
        "after an mbarrier": ZEROED
        + INIT
        + two_warps(
            one_thread("mbarrier.arrive.shared.b64 _, [full];") + STORE,
            wait_for_phase("full", 0) + LOAD,
        ),
    },
    "shared/in-flight": {
        "no wait": COPY + "bar.sync 0;" + LOAD,
        "too short a wait": COPY + "cp.async.wait_group 1; bar.sync 0;" + LOAD,
        "bulk copy": INIT + one_thread(bulk_load("tile", "%x", 16)) + "bar.sync 0;" + LOAD,
    },
    "shared/no-mbarrier": {"arrival": "mbarrier.arrive.shared.b64 _, [full];"},
    "kernel/trap": {
        "trap": when("eq %thread, 63", "trap;"),
        "assertion": "call.uni __assertfail;",
        "branch table": "targets: .branchtargets only; brx.idx %lane, targets; only:",
    },
    "kernel/stuck": {
        "different barriers": two_warps("bar.sync 1;", "bar.sync 2;"),
        "too many threads": "bar.sync 1, 96;",
        "shuffle and barrier": when("lt %lane, 5", "shfl.sync.idx.b32 %r0, %r0, 0, 31, -1;")
        + "bar.sync 0;",
        "no arrival": INIT + wait_for_phase("full", 0),
        "too few bytes": INIT
        + one_thread("mbarrier.arrive.expect_tx.shared.b64 _, [full], 32;")
        + one_thread(bulk_load("tile", "%x", 16))
        + wait_for_phase("full", 0),
        "shared flag": ZEROED + spin_until("ne 0", "ld.volatile.shared.u32 %r154, [tile];"),
        "global flag": spin_until("eq 0", "ld.acquire.gpu.global.u32 %r154, [%x]; bar.sync 0;"),
        "lock": spin_until("eq 0", "atom.global.cas.b32 %r154, [%x], 0, 1;"),
    },
}


@pytest.mark.parametrize(
    ("finding", "fault"), [(finding, x) for finding, faults in FAULTS.items() for x in faults]
)
def test_a_fault_is_found_in_any_order(finding, fault):
    for order in Order:
        with pytest.raises(Failure) as failure:
            remarks_on(FAULTS[finding][fault], order, blocks=2)
        assert name_of(failure) == finding


@pytest.mark.parametrize(
    ("body", "blocks", "clue"),
    [
        (LOAD, 1, "shared/unwritten"),
        (ADD, 1, "shared/unwritten"),
        (when("eq %block, 0", STORE) + "bar.sync 0;" + LOAD, 2, "shared/unwritten"),
        (one_thread("st.global.u32 [%x], %block;"), 2, "memory/race"),
        ("st.global.u32 [%x], %warp;", 1, "memory/warp-race"),
        (when("eq %thread, 7", "ret;") + SHUFFLE.format(mask=-1), 1, "kernel/idle-lane"),
        (SHUFFLE.format(mask=0xFFFF), 1, "kernel/idle-lane"),
    ],
    ids=["load", "atomic", "another block's store", "blocks", "warps", "exited", "unnamed"],
)
def test_what_may_be_harmless_is_a_clue(body, blocks, clue):
    assert remarks_on(body, blocks=blocks) == [clue]


def test_an_idle_lane_gives_other_garbage_in_each_order():
    body = when("ge %thread, 1", "ret;") + SHUFFLE.format(mask=-1) + "st.global.u32 [%x], %r0;"
    case = Case(body, {"x": np.zeros(1, "u4")}, {}, 32, 1, 256)
    read = [results_of(case, order=order)[0]["x"][0] for order in Order]
    assert read == [0xFFFFFFFF, 0x7B7B7B7B, 0xFBFBFBFB]


HARMLESS = {
    "a shuffle within half a warp": when("lt %thread, 16", SHUFFLE.format(mask=0xFFFF)),
    "a wait for the timer": "{ .reg .pred early; AGAIN: mov.u64 %d0, %globaltimer;"
    "setp.lt.u64 early, %d0, 1000; @early bra AGAIN; }",
    "the same value from two warps": STORE + LOAD,
    "adjacent bytes": "add.u32 %r0, %tile, %warp; st.shared.u8 [%r0], %warp;",
    "printing": "call.uni vprintf;",
    "atomics": ZEROED + ADD + "bar.sync 0;" + LOAD,
    "a first store that is volatile": "st.volatile.shared.u32 [tile], 1;",
    "a stray address that is switched off": "setp.eq.u32 %p0, %warp, 9; @%p0 st.u32 [%x+4097], 0;",
    "a long poll that gives up": repeat("%r1", 2000, "ld.volatile.global.u32 %r0, [%x];"),
    # Each lane's registers are the same at every turn of the loop, and only memory changes.
    "a long count": spin_until(
        "eq 1",
        "atom.global.add.u32 %r154, [%x], 1; setp.gt.u32 %p0, %r154, 200000;"
        " selp.u32 %r154, 1, 0, %p0; nanosleep.u32 0;",
    ),
    "a copy that the block before never waited for": when("eq %thread, 32", STORE)
    + INIT
    + LOAD
    + "bar.sync 0;"
    + one_thread(bulk_load("tile", "%x", 16)),
}


@pytest.mark.parametrize("kernel", HARMLESS)
def test_no_false_alarm(kernel):
    for order in Order:
        assert remarks_on(HARMLESS[kernel], order, blocks=2) == []


def with_change(name, old, new):
    case = next(each for each in RECIPES if each.name == name).case()
    assert old in case.body
    case.body = case.body.replace(old, new)
    return case


LOAD_BOX, WGMMA = "tensor_copy-load-2-f32-16", "wgmma-m64n128k16.f32.bf16.bf16-128"


@pytest.mark.parametrize(
    ("name", "old", "new", "finding"),
    [
        (LOAD_BOX, "[%tile], [%d0", "[%tile+16], [%d0", "memory/misaligned"),
        (LOAD_BOX, "{8, -2}", "{7, -2}", "memory/misaligned"),
        (LOAD_BOX, "[draft], 1, 8;", "[draft], 1, 256;", "memory/outside-space"),
        (LOAD_BOX, "[full], 256;", "[full], 512;", "kernel/stuck"),
        (WGMMA, "fence.proxy.async; bar.sync 0;", "", "shared/race"),
        (WGMMA, "shr.u32 %r4, %tile, 4;", "mov.u32 %r4, 9000;", "memory/outside-space"),
        ("named_barriers", "bar.sync 1, 64;", "bar.arrive 1, 64;", "shared/race"),
        ("mbarriers-one", "xor.b32 %r6, %r4, 1;", "mov.u32 %r6, %r4;", "kernel/stuck"),
    ],
)
def test_a_fault_in_a_sound_kernel_is_found(name, old, new, finding):
    with pytest.raises(Failure) as failure:
        results_of(with_change(name, old, new))
    assert name_of(failure) == finding


def test_a_tensor_map_that_no_driver_makes_gets_no_verdict():
    with pytest.raises(CannotEmulate, match=r"cp\.async\.bulk\.tensor"):
        results_of(with_change(LOAD_BOX, "[draft], 1, 8;", "[draft], 1, 65535;"))
