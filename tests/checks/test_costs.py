"""The counts of compiled code, on kernels whose counts can be derived by hand."""

import struct
from dataclasses import replace

import pytest
import torch

from harness.emulation.memory.checker import Checker
from harness.emulation.ptx.kernel import PtxModule
from harness.emulation.ptx.launch import KernelLaunch, launch
from harness.runtime.traffic import Traffic
from reports.formats.runfile import read_run
from tests.reports.histories import changes, write

# Thread t loads WORDS words at byte `stride · t + offset` of SPACE. That takes 10 instructions.
LOAD = """
.version 8.0
.target sm_90
.address_size 64
.extern .shared .align 16 .b8 tile[];
.visible .entry load(.param .u64 x, .param .u32 stride, .param .u32 offset) {
    .reg .b32 %r<8>;
    .reg .b64 %rd<3>;
    ld.param.u64 %rd0, [x];
    ld.param.u32 %r0, [stride];
    ld.param.u32 %r1, [offset];
    mov.u32 %r2, %tid.x;
    mad.lo.u32 %r3, %r0, %r2, %r1;
    cvt.u64.u32 %rd1, %r3;
    mov.u64 %rd0, BASE;
    add.u64 %rd2, %rd0, %rd1;
    ld.SPACE.WORDS, [%rd2];
    ret;
}
"""
WORDS = {1: "b32 %r4", 4: "v4.b32 {%r4, %r5, %r6, %r7}"}


def load(space, stride, offset=0, words=1, blocks=1, threads=32):
    text = LOAD.replace("SPACE", space).replace("WORDS", WORDS[words])
    kernel = PtxModule(text.replace("BASE", "tile" if space == "shared" else "%rd0")).kernel("load")
    x = torch.zeros(4096)
    parameters = struct.pack("QII", x.data_ptr(), stride, offset)
    sizes = (blocks, 1, 1), (threads, 1, 1), x.nbytes
    checker = Checker({"x": x}, counts_costs=True)
    with checker.watching():
        launch(KernelLaunch(kernel, "sm_90", *sizes, parameters, {0: "x"}), {"x": x})
    return checker


@pytest.mark.parametrize(
    ("stride", "offset", "sectors"), [(4, 0, 4), (4, 4, 5), (8, 0, 8), (128, 0, 32), (0, 0, 1)]
)
def test_the_same_bytes_take_more_sectors_when_they_lie_apart(stride, offset, sectors):
    seen = load("global", stride, offset)
    assert seen.loaded == {"x": 128}
    assert seen.costs == {"instructions": 10, "sectors": sectors, "bank_conflicts": 0}


@pytest.mark.parametrize(
    ("stride", "words", "conflicts"),
    [
        (4, 1, 0),
        (0, 1, 0),  # one word for all lanes
        (8, 1, 1),  # two words in each even bank
        (128, 1, 31),  # a column of a tile
        (132, 1, 0),  # the same with padded rows
        (16, 4, 0),  # Vectors are served eight lanes at a time.
        (128, 4, 4 * 7),
    ],
)
def test_each_further_word_of_a_bank_is_a_conflict(stride, words, conflicts):
    costs = load("shared", stride, words=words).costs
    assert costs == {"instructions": 10, "sectors": 0, "bank_conflicts": conflicts}


def test_every_warp_of_every_block_counts():
    costs = load("global", 4, blocks=3, threads=40).costs
    assert (costs["instructions"], costs["sectors"]) == (3 * 2 * 10, 3 * (4 + 1))


@pytest.mark.parametrize(
    ("work", "floats"),
    [
        (lambda x, rows: x.T[1:], 0),
        (lambda x, rows: x + x[0].expand(8, 4), 32 + 4 + 32),
        (lambda x, rows: torch.mul(x[0], 2, out=x[1]), 4 + 4),
        (lambda x, rows: x[0].copy_(x[1]), 4 + 4),
        (lambda x, rows: x.new_zeros(3), 3),
        (lambda x, rows: x[rows], 2 + 8 + 8),
        (lambda x, rows: x.index_put_((rows,), x.new_empty(2, 4)), 2 + 8 + 8),
    ],
)
def test_torch_operators_move_only_what_they_must(work, floats):
    x, rows = torch.zeros(8, 4), torch.tensor([1, 5], dtype=torch.int32)
    with Traffic({}).watching() as traffic:
        work(x, rows)
    assert traffic.bytes_moved == 4 * floats


# One warp copies a request's 32 × 32 logits, to which no filter applies, in 32 steps.
COPY = """
import triton
import triton.language as tl
from harness import Backend

backend = Backend("NAME")

@triton.jit
def copy(x, out):
    lanes = tl.arange(0, 32)
    for step in range(32):
        tl.store(out + PLACES, tl.load(x + PLACES))

@backend.implements("top_k_top_p")
def top_k_top_p(logits, top_k, top_p, out):
    copy[(1,)](logits, out, num_warps=1)
    out[logits < logits.topk(4).values[0, -1]] = -float("inf")
"""


def test_a_commit_that_uncoalesces_a_load_is_a_regression(shell, tmp_path):
    pytest.importorskip("triton")
    rows, columns = "step * 32 + lanes", "lanes * 32 + step"
    options = ["--platform=cuda", "--emulate", "--compiled", "--check=speed", "--results=results"]
    for name, places in {"before": rows, "again": rows, "after": columns}.items():
        (tmp_path / f"{name}.py").write_text(COPY.replace("NAME", name).replace("PLACES", places))
        options.append(f"--backend={name}.py")
    case = "requests=1,vocabulary=1024,dtype=f32,filters=k"
    run = shell("harness", "run", *options, "-n0", "--op=top_k_top_p", f"--case={case}")
    assert run.code == 0, run.output
    stored = read_run(next(tmp_path.glob("results/*.jsonl")))
    before, again, after = stored.results
    assert before.metrics == again.metrics
    # Both tensors have 128 sectors, and each of the two settings has one.
    assert "256 sectors, 0.99× the least 258 (" in run.output
    assert "2,048 sectors, 7.94× the least 258 (" in run.output
    assert run.output.count("× with torch's)") == 3

    history = tmp_path / "history"
    for night, result in enumerate([before, again, after]):
        write(history, night, replace(result, backend="mine"), emulated=True, compiled=True)
    rose = {entry["series"].split("/")[-1]: entry for entry in changes(history)["regressions"]}
    assert not rose.keys() & {"bytes_loaded", "bytes_stored"}
    assert [rose["sectors"][key] for key in ("first_bad", "from", "to")] == ["c002", 256, 2048]
