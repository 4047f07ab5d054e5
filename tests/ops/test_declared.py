"""A declared operation meets the checks, and an error in a declaration names its argument."""

import pytest
import torch

from harness import (
    Backend,
    BlockTable,
    In,
    InOut,
    Lengths,
    Offsets,
    OneOf,
    Out,
    Slots,
    operation,
)
from harness.core.case import Case
from harness.core.errors import BadInput
from harness.core.findings import Failure
from harness.core.platform import choose
from harness.judging.check import load_check
from harness.judging.job import jobs_of
from harness.runtime.op_subject import OpSubject
from harness.runtime.rules import stray_changes, wrong_values
from tests.environment import ROOT
from tests.tools.test_repro import run_alone

EXAMPLE = (ROOT / "examples/my_operation.py").read_text()
ROWS, SIZES = "token feature", {"feature": 8}
# For each check, an edit to the example's kernel that it must catch.
FAULTS = {
    "values": ("/ size + eps", "/ size + 10 * eps"),
    "strides": ("x.stride(0), residual.stride(0)", "x.stride(0), x.stride(0)"),
    "padding": ("x_row + i, i < size, 0)", "x_row + i, i < size)"),
    "guards": ("total, i < size)", "total, i <= size)"),
    "offsets": ("tl.program_id(0).to(tl.int64)", "tl.program_id(0)"),
    "replay": ("    tokens, size = x.shape", "    tokens, size = x.shape; weight[0].item()"),
    "compile": ("triton.next_power_of_2(size))", "triton.next_power_of_2(size), num_warps=32)"),
    "fuzz": ("triton.next_power_of_2(size))", "min(64, triton.next_power_of_2(size)))"),
}


def results_of(plan, path, check):
    options = "--platform", "rocm", "--emulate", "--backend", path
    return (job.run() for job in jobs_of(plan(*options), load_check(check)))


@pytest.mark.parametrize("check", FAULTS)
def test_the_example_meets_the_check_and_a_fault_in_it_does_not(check, plan, tmp_path):
    statuses = {r.status for r in results_of(plan, ROOT / "examples/my_operation.py", check)}
    assert statuses - {"unsupported"} == {"pass"}
    right, wrong = FAULTS[check]
    assert EXAMPLE.count(right) == 1
    (tmp_path / "wrong.py").write_text(EXAMPLE.replace(right, wrong))
    failure = next(r for r in results_of(plan, tmp_path / "wrong.py", check) if r.status == "fail")
    assert ("32-bit" in failure.message) == (check == "offsets")


def test_it_is_like_a_built_in_operation_in_every_command(shell, tmp_path):
    known = 'Backend("mine", known_failures="known.toml")'
    source = EXAMPLE.replace(*FAULTS["offsets"]).replace('Backend("mine")', known)
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "known.toml").write_text(
        '[[failure]]\nop = "add_rms_norm"\nwhen = ["far=x"]\nreason = "Listed."\nsometimes = true'
    )
    run = "harness", "run", "--platform", "rocm", "--emulate", "--backend", "mine.py", "-n0"
    done = shell(*run, "--check", "offsets")
    assert {result["status"] for result in done.results} == {"known", "fail"}, done.output
    (run_file,) = (tmp_path / "results").glob("*.jsonl")
    (speed,) = (result["metrics"] for result in shell(*run, "--check", "speed").results)
    assert speed["bytes_stored"] == 2 * 64 * 7168 * 2
    assert speed["least_bytes"] == (4 * 64 + 1) * 7168 * 2
    assert "Did you mean 'add_rms_norm'" in shell(*run, "--op", "add_rms_nrom").output
    assert shell("harness", "report").code == 0
    assert "add_rms_norm" in (tmp_path / "results/report.html").read_text()
    assert "add_rms_norm(x, residual" in shell("harness", "list", "--backend", "mine.py").output
    assert shell("harness", "repro", run_file).code == 0
    assert run_alone(tmp_path / "repro").returncode == 1


def judge(reference, kernel, case, **declared):
    backend = Backend("test")
    backend.implements(reference, **declared)(kernel)
    op = backend.contract(reference.__name__)
    calls = OpSubject(op, backend, choose("cpu", None)).run(Case.parse(case, op))
    calls.forbid(wrong_values, stray_changes)
    return calls


@operation(
    new=In(ROWS), cache=InOut("page page_size feature"), slots=Slots("token", of="cache"),
    table=BlockTable("sequence", of="cache"), starts=Offsets(), lengths=Lengths("sequence"),
    out=Out("sequence feature"), sizes=SIZES | {"page_size": (4,)},
)  # fmt: skip
def append_and_sum(new, cache, slots, table, starts, lengths, out):
    cache.flatten(0, 1)[slots[slots >= 0]] = new[slots >= 0]
    for n, length in enumerate(lengths.tolist()):
        out[n] = cache[table[n]].flatten(0, 1)[:length].float().sum(0)


def test_slots_lengths_and_block_tables_agree_and_all_else_is_poison():
    case = "lens=3+0+6+2,none=3,pad=2,dtype=f32,poison=nan"
    args = judge(append_and_sum, append_and_sum, case)[0].problem.args
    assert args["lengths"].tolist() == [3, 0, 20, 0]
    assert args["slots"][9:].tolist() == [-1] * 4
    assert args["slots"][8] == args["table"][2, 4] * 4 + 3
    assert args["new"][9:].isnan().all()
    assert (~args["cache"][:-1, :, 0].isnan()).sum() == 23

    def one_too_many(new, cache, slots, table, starts, lengths, out):
        append_and_sum(new, cache, slots, table, starts, lengths + 1, out)

    def writes_padding(new, cache, slots, table, starts, lengths, out):
        append_and_sum(new, cache, slots.clamp(min=0), table, starts, lengths, out)

    for fault in (one_too_many, writes_padding):
        with pytest.raises(Failure):
            judge(append_and_sum, fault, case)


@pytest.mark.parametrize("check", ["values", "padding", "offsets", "steps", "pairs"])
def test_a_reference_passes_its_own_ragged_and_paged_cases(check):
    for case in load_check(check).cases(append_and_sum.contract, "quick"):
        if not (case.high or case.far == "cache"):  # It works on the whole pool.
            judge(append_and_sum, append_and_sum, case.id)


def test_values_types_sizes_and_keywords():
    @operation(
        x=In("token head=2*pairs 3", values=(4, 5)), out=Out("token", dtype=torch.float32),
        ids=In("token", dtype=torch.int16, values=(1, "pairs+1")), mode=OneOf("Sum", None),
        sizes={"pairs": 2}, dtypes=[torch.float16],
    )  # fmt: skip
    def total(x, ids, out, *, pairs, mode, gain=2.0, kind=torch.float32):
        out[:] = gain * x.to(kind).sum((1, 2)) + ids

    seen = []

    def kernel(x, ids, out, **keywords):
        seen.append(keywords)
        assert (x.dtype, x.shape[1:], ids.dtype) == (torch.float16, (6, 3), torch.int16)
        assert ((x >= 4) & (x <= 5)).all()
        assert set(ids.tolist()) == {1, 2, 3}
        total(x, ids, out, **keywords)

    judge(total, kernel, "tokens=40,pairs=3")
    judge(total, kernel, "tokens=40,pairs=3,mode=none,gain=-1")
    assert seen == [{"pairs": 3, "mode": "Sum", "gain": 2}, {"pairs": 3, "mode": None, "gain": -1}]


def test_a_result_that_sums_over_the_batch_gets_no_padding():
    @operation(x=In(ROWS), out=Out("feature"), sizes=SIZES)
    def column_sums(x, out):
        out[:] = x.float().sum(0)

    assert not column_sums.contract.cases.padded
    judge(column_sums, column_sums, "tokens=5,steps=8,poison=nan")


def test_what_the_reference_leaves_out_of_a_partial_result_is_free():
    @operation(x=In(ROWS), out=Out(ROWS, partial=True), sizes=SIZES)
    def positives(x, out):
        out[x > 0] = x[x > 0]

    judge(positives, lambda x, out: out.copy_(x), "tokens=5,poison=huge")
    with pytest.raises(Failure):
        judge(positives, lambda x, out: out.copy_(x * 1.1), "tokens=5,poison=huge")


def test_a_quantized_result_may_be_off_by_half_a_step_and_no_more():
    @operation(x=In(ROWS), out=Out(ROWS, quantized=torch.float8_e4m3fn), sizes=SIZES)
    def quantize(x, out):
        out[:] = x

    def through(dtype):
        return lambda x, out: out.copy_((x * 64).to(dtype).float() / 64)

    judge(quantize, through(torch.float8_e4m3fn), "tokens=99,dtype=f32")
    with pytest.raises(Failure):
        judge(quantize, through(torch.float8_e5m2), "tokens=99,dtype=f32")


def test_an_update_that_changes_no_usual_value_is_still_one():
    @operation(x=InOut(ROWS), sizes=SIZES)
    def clamp(x, *, limit=float("inf")):
        x.clamp_(-limit, limit)

    judge(clamp, clamp, "tokens=5")


def copy(x, out):
    out.copy_(x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": In("token featrue")}, "`x`: unknown size 'featrue'. Did you mean 'feature'"),
        ({"x": In("token 2 *feature")}, "`x`: cannot read the size"),
        ({"x": In("token feature/2")}, "`x`: .* may have only"),
        ({"x": In("token feature-8")}, "`x`: .* no elements"),
        ({"x": In(("token", "feature"))}, "`x`: axes are one string"),
        ({"x": In(ROWS, dtype="bf16")}, "`x`: dtype must be"),
        ({"x": In(ROWS, dtype=torch.int32)}, "`x`: integers need a range"),
        ({"x": In(ROWS, values=(1, 1))}, "`x`: .* empty range"),
        ({"x": In(ROWS, values=lambda normal: 3)}, "`x`: values must return a tensor"),
        ({"x": In(ROWS, values=lambda normal: normal.nope)}, "`x`: values .*AttributeError"),
        ({"x": In}, "`x` must be In, InOut"),
        ({"x": None}, "`x` is not declared"),
        ({"y": In(ROWS)}, "unknown parameter of the reference 'y'"),
        ({"x": In("sequence feature")}, "`x` cannot have the axis `sequence`"),
        ({"x": In("slot feature")}, "`x` is a pool, and needs Slots"),
        ({"x": Slots("token", of="out")}, "`x`: unknown pool 'out'"),
        ({"x": In("token position")}, "`x`: .* needs an argument that is Lengths"),
        ({"x": In("token feature feature")}, r"fails, on x \[5, 8, 8\], out \[5, 8\]"),
        ({"x": InOut(ROWS)}, "never writes `x`"),
        ({"x": Out(ROWS), "out": In(ROWS)}, "changes `out`"),
        ({"out": In(ROWS)}, "nothing is written"),
        ({"x": In("feature"), "out": Out("feature")}, "no tensor has the axis `token`"),
        ({"sizes": {"feature": 0}}, "`feature` must be from 1"),
        ({"sizes": {"feature": 8, "pad": 1}}, "`pad` has a meaning in case ids"),
        ({"model": {"hidden": 8}}, "unknown size in `model` 'hidden'"),
        ({"cases": [{"width": 8}]}, "unknown parameter in `cases` 'width'"),
        ({"cases": [{"dtype": "float16"}]}, "unknown dtype 'float16'"),
        ({"cases": {"feature": 9}}, "`cases` is a list of dicts"),
        ({"model": {"feature": (8, 9)}}, "`feature` in `model` must be one"),
        ({"model": {"requests": 8}}, "unknown size in `model` 'requests'"),
        ({"sizes": [8]}, "`sizes` and `model` are dicts"),
        ({"x": In(ROWS, values=(0, None))}, "`x`: values must be"),
        ({"x": In("token, feature")}, "`x`: .* no commas"),
        ({"x": In("tokens feature")}, "`x`: .* Did you mean 'token'"),
        ({"dtypes": [torch.int8]}, "`dtypes` must list"),
    ],
)
def test_a_wrong_declaration(changes, message):
    declared = {"x": In(ROWS), "out": Out(ROWS), "sizes": SIZES} | changes
    with pytest.raises(BadInput, match=message):
        Backend("test").implements(operation(**{k: v for k, v in declared.items() if v})(copy))


def test_a_reference_that_disagrees_with_its_declaration():
    def returns(x, out):
        return x

    def scales_its_input(x, out):
        out.copy_(x.mul_(2))

    def accumulates(x, out):
        out[0] = x[0]

    def gated_norm(x, out):
        out.copy_(x)

    for reference, message in [
        (returns, "never writes `out`.*A returned value is ignored"),
        (scales_its_input, "changes `x`. Declare it as InOut"),
        (accumulates, "leaves NaN in `out`"),
        (gated_norm, "cannot name a new operation"),
    ]:
        declared = operation(x=In(ROWS), out=Out(ROWS), sizes=SIZES)(reference)
        with pytest.raises(BadInput, match=message):
            Backend("test").implements(declared)
    with pytest.raises(BadInput, match="'copy' is not an operation"):
        Backend("test").implements(copy)


def test_a_mask_fill_beside_a_wrong_value_does_not_make_it_inexact():
    @operation(x=In(ROWS), out=Out(ROWS), sizes=SIZES)
    def masked(x, out):
        out.copy_(x.masked_fill(torch.arange(x.shape[1]) > 5, -1e4))

    with pytest.raises(Failure) as failure:
        judge(masked, lambda x, out: masked(-x, out), "dtype=f32")
    assert [found.symptom for found in failure.value.findings] == ["wrong"]
