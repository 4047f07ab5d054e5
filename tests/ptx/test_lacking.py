"""What the interpreter lacks is an error that names it, and is never ignored."""

import re

import numpy as np
import pytest

from harness.core.errors import CannotEmulate
from harness.emulation.ptx.instructions.decoding import Encoder
from harness.emulation.ptx.instructions.table import decode
from harness.emulation.ptx.operands import Operation, Register
from harness.emulation.ptx.registers import RegisterFile
from tests.ptx.case import Case
from tests.ptx.cases import FORMS
from tests.ptx.cases.snippets import vector, when
from tests.ptx.interpreter import results_of

R2, R4 = vector("r", 0, 2), vector("r", 0, 4)
LACKING = [
    "brkpt",
    "fns.b32 %r0, %r1, 0, 1",
    "add.f32x2 %d0, %d1, %d2",
    "max.f32 %r0, %r1, %r2, %r3",
    "fma.rn.oob.f16 %h0, %h1, %h2, %h3",
    "prmt.b32.f4e %r0, %r1, %r2, %r3",
    "lop3.or.b32 %r0|%p0, %r1, %r2, %r3, 0x80, %p1",
    "cvt.rs.f16x2.f32 %r0, %r1, %r2, %r3",
    "cvt.pack.sat.s8.s32.b32 %r0, %r1, %r2, 0",
    "cvt.rn.satfinite.e2m1x2.f32 %h0, %r0, %r1",
    "redux.sync.min.f32 %r0, %r1, -1",
    "isspacep.const %p0, %d0",
    "mapa.shared::cluster.u32 %r0, %tile, 1",
    "barrier.cluster.arrive",
    f"ld.global.v8.f32 {vector('r', 0, 8)}, [%out]",
    "ld.global.v4.f32 whole_vector, [%out]",
    "ld.mmio.relaxed.sys.global.u32 %r0, [%out]",
    "atom.global.exch.b128 wide, [%out], wide",
    "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [tile], %r0, [tile+8]",
    "mbarrier.arrive_drop.shared.b64 _, [tile]",
    "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%out], [tile], 16",
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    " [tile], [%out], 16, [tile], %h0",
    "cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
    " [tile], [%out, {0, 0, 0}], [tile], {%h0}",
    f"ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {R2}, [tile]",
    f"mma.sync.aligned.m8n8k4.row.col.f16.f16.f16.f16 {R4}, {R2}, {R2}, {R4}",
    f"mma.sync.aligned.m16n8k64.row.col.s32.s4.s4.s32 {R4}, {R4}, {R2}, {R4}",
    f"mma.sp.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {R4}, {R2}, {R2}, {R4}, %r5, 0",
    f"wgmma.mma_async.sp.sync.aligned.m64n8k32.f32.f16.f16 {R4}, %d0, %d1, %r5, 0, %p0, 1, 1, 0, 0",
    "tcgen05.fence::before_thread_sync",
]


def run(body, **rest):
    declarations = ".reg .v4 .f32 whole_vector; .reg .b128 wide;"
    return results_of(Case(declarations + body, {"out": np.zeros(32, "u4")}, **rest))[0]["out"]


@pytest.mark.parametrize("statement", LACKING, ids=lambda statement: statement.split()[0])
def test_an_instruction_is_named(statement):
    with pytest.raises(CannotEmulate, match=f"`{re.escape(statement.split()[0])}`"):
        run(f"{statement};")


def test_it_matters_only_if_it_is_executed():
    unreached = when("eq %block, 1", "".join(f"{each};" for each in LACKING))
    assert run(f"{unreached} st.global.u32 [%my_out], %thread;").tolist() == list(range(32))


@pytest.mark.parametrize("register", ["%clock", "%smid", "%clusterid.x"])
def test_a_special_register_is_named(register):
    with pytest.raises(CannotEmulate, match=register):
        run(f"mov.u32 %r0, {register};")


@pytest.mark.parametrize(
    ("module", "call"),
    [
        (".extern .func elsewhere();", "call elsewhere;"),
        (".func elsewhere() { call elsewhere; ret; }", "call elsewhere;"),
        (".func elsewhere(.param .b32 x) { ret; }", "call elsewhere, (%r0);"),
    ],
    ids=["external", "recursive", "register-for-parameter"],
)
def test_a_call_that_cannot_be_inlined_is_named(module, call):
    with pytest.raises(CannotEmulate, match="call elsewhere"):
        run(call, module=module)


def test_lanes_that_meet_at_different_shuffles_get_no_verdict():
    shuffle = "shfl.sync.bfly.b32 %r0, %lane, 16, 31, -1;"
    with pytest.raises(CannotEmulate, match="shfl"):
        run(when("lt %lane, 16", f"{shuffle} exit;") + shuffle)


def test_no_formula_ignores_a_modifier():
    encode = Encoder(RegisterFile([Operation(None, "exit", [], None)]))

    def is_lacking(opcode, form):
        operands = [Register(32, 0) for _ in form.outputs + form.inputs]
        return decode(encode, Operation(None, opcode, operands, None)).handler == "lacking"

    for form in (each for each in FORMS if not each.operands):
        assert not is_lacking(form.opcode, form)
        assert is_lacking(form.opcode.replace(".", ".novel.", 1), form), form.opcode


@pytest.mark.parametrize(
    "statement",
    [
        "ld.global.u32 %r0, [%out]",
        "atom.global.add.u32 %r0, [%out], 1",
        "shfl.sync.idx.b32 %r0, %r0, 0, 31, -1",
        "bar.sync 0",
        "cp.async.ca.shared.global [tile], [%out], 4",
        "mbarrier.init.shared.b64 [tile], 1",
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile]",
        f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {R4}, {R4}, {R2}, {R4}",
        "wgmma.wait_group.sync.aligned 0",
    ],
    ids=lambda statement: statement.split()[0],
)
def test_nor_does_any_other_instruction(statement):
    with pytest.raises(CannotEmulate, match="novel"):
        run(statement.replace(" ", ".novel ", 1) + ";")
