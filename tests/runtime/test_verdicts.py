"""What passes, what fails, and what a failure says."""

import math
import sys
from unittest import mock

import pytest
import torch

from harness import Backend, Unsupported
from harness.core.case import Case
from harness.core.errors import CannotEmulate
from harness.core.findings import Failure, FailureKind, in_words
from harness.core.platform import choose
from harness.core.tolerance import RoundedOperands
from harness.ops import OPS
from harness.runtime.op_subject import OpSubject
from harness.runtime.rules import stray_changes, wrong_values
from reference import kernels
from reference.kernels import paged
from reference.kernels.conv import HISTORY


def judge(op, function, case, platform="cpu", **declarations):
    backend = Backend("test")
    backend.implements(op, **declarations)(function)
    subject = OpSubject(OPS[op], backend, choose(platform, None, emulate=platform != "cpu"))
    subject.run(Case.parse(case, OPS[op])).forbid(wrong_values, stray_changes)
    return subject


def then(op, change):
    """The reference, followed by `change(**arguments)`."""

    def implementation(*args, **kwargs):
        OPS[op].reference(*args, **kwargs)
        change(**dict(zip(OPS[op].arguments, args, strict=True)))

    return implementation


@pytest.mark.parametrize(
    ("op", "dtype", "allowed", "caught"),
    [
        ("kda_recurrent", "f32", 1e-6, 1e-5),
        ("kda_recurrent", "f16", 1e-3, 6e-3),
        ("kda_recurrent", "bf16", 8e-3, 5e-2),
        ("kda_prefill", "f32", 2e-3, 3e-2),
        ("kda_prefill", "f16", 2e-3, 2e-2),
    ],
)
def test_the_bound_lies_between_these_relative_errors(op, dtype, allowed, caught):
    judge(op, then(op, lambda out, **_: out.mul_(1 + allowed)), f"dtype={dtype}")
    with pytest.raises(Failure, match=r"out\["):
        judge(op, then(op, lambda out, **_: out.mul_(1 + caught)), f"dtype={dtype}")


@pytest.mark.parametrize(("factor", "symptom"), [(1.001, "inexact"), (-1, "wrong")])
def test_poison_beside_a_wrong_value_does_not_make_it_inexact(factor, symptom):
    def scale(state, state_indices, **_):
        state[state_indices[0], :, :HISTORY] *= factor

    case = "lens=11,channels=5,dtype=f32,poison=huge"
    with pytest.raises(Failure) as failure:
        judge("causal_conv_prefill", then("causal_conv_prefill", scale), case)
    assert [found.symptom for found in failure.value.findings] == [symptom]


def test_one_bad_element_among_many_is_found_and_placed():
    wrong = then("kda_prefill", lambda out, **_: out[131, 1, 7].add_(0.05))
    with pytest.raises(Failure) as failure:
        judge("kda_prefill", wrong, "lens=130+70,dtype=f16")
    assert str(failure.value).startswith("out[131, 1, 7] is ")
    assert (
        "1 of 12800 elements are wrong; "
        "only sequence 1; only token 131; only head 1; only feature 7"
    ) in str(failure.value)


def test_a_bfloat16_state_may_be_carried_in_float32():
    def carried(*args, lower_bound):
        wide = args[7].float()
        kernels.kda_recurrent(*args[:7], wide, *args[8:], lower_bound=lower_bound)
        args[7].copy_(wide)

    subject = judge("kda_recurrent", carried, "lens=8+8,width=8,dtype=f32,state=bf16")
    assert 0 < subject.metrics["error"] < 0.5


@pytest.mark.parametrize("softplus", [torch.nn.functional.softplus, lambda x: (1 + x.exp()).log()])
def test_softplus_may_be_exact_or_as_kernels_write_it(softplus):
    def implementation(*args, lower_bound):
        with mock.patch.object(kernels.kda, "softplus", softplus):
            kernels.kda_recurrent(*args, lower_bound=lower_bound)

    case = "lens=8+8+8,width=8,heads=12,dtype=f32,bound=none,decay=slow"
    assert judge("kda_recurrent", implementation, case).metrics["error"] < 0.3


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("into_q", ["nothing", "the scale", "the scale in base 2"])
def test_high_scores_may_be_scaled_in_any_order(dtype, into_q):
    def implementation(q, cache, indices, sink, scale, out, *, softmax_scale):
        factor = {"nothing": 1, "the scale": softmax_scale}.get(into_q, softmax_scale / math.log(2))
        entries = paged.read(cache, indices[0][indices[0] >= 0], scale).float()
        with RoundedOperands(q.dtype):
            scores = ((factor * q[0].float()) @ entries.T) * (softmax_scale / factor)
            out[0] = torch.cat([scores, sink[:, None]], 1).softmax(-1)[:, :-1] @ entries

    for dim in (16, 24, 32, 48, 64, 128, 512):
        case = f"lens=1,width=1,context=0,zero=false,dtype={dtype},scores=high,dim={dim}"
        judge("sparse_attention", implementation, case)


def test_undefined_rows_are_never_compared():
    scribble = then("kda_recurrent", lambda out, **_: out[6:].fill_(torch.inf))
    assert judge("kda_recurrent", scribble, "pad=3,poison=nan").metrics["error"] < 1


def test_a_written_nan_is_told_from_an_unwritten_output():
    with pytest.raises(Failure, match="all NaN"):
        judge("gated_norm", then("gated_norm", lambda out, **_: out.fill_(torch.nan)), "tokens=5")
    with pytest.raises(Failure, match=r"(?s)never written.*returned a value"):
        judge("gated_norm", lambda x, gate, weight, out, *, eps: x, "tokens=5")


def test_one_flipped_bit_in_an_unused_slot_fails():
    flip = then("kda_recurrent", lambda state, **_: state.view(torch.int32)[-1, 0, 0, 0].add_(1))
    with pytest.raises(Failure, match=r"state\[13, 0, 0, 0\] changed"):
        judge("kda_recurrent", flip, "lens=3+1+2")


def test_a_declared_clobber_is_allowed_and_no_other():
    clobber = then("gated_norm", lambda x, **_: x.zero_())
    judge("gated_norm", clobber, "all:fused", clobbers={"x"})
    judge("gated_norm", clobber, "x:broadcast", clobbers={"x"})
    with pytest.raises(Failure, match="it is an input"):
        judge("gated_norm", clobber, "all:fused", clobbers={"gate"})


def test_a_null_slot_is_zero_and_must_stay_as_it_is():
    def null_is_zero(*args, lower_bound):
        assert (args[9] >= 0).all()
        assert args[7][0].isnan().any()
        slots = args[9].masked_fill(args[9] == 0, -1)
        kernels.kda_recurrent(*args[:9], slots, *args[10:], lower_bound=lower_bound)

    judge("kda_recurrent", null_is_zero, "none=1", null_slot=0)
    with pytest.raises(Failure, match="only slot 0"):
        judge("kda_recurrent", kernels.kda_recurrent, "none=1", null_slot=0)


def test_computing_in_fp8_must_be_declared():
    def in_fp8(*args, lower_bound):
        q, k, v = (
            x.to(torch.float8_e5m2).to(x.dtype) if i == 2 else x for i, x in enumerate(args[:3])
        )
        kernels.kda_prefill(q, k, v, *args[3:], lower_bound=lower_bound)

    judge("kda_prefill", in_fp8, "dtype=f16", computes_in="fp8")
    with pytest.raises(Failure):
        judge("kda_prefill", in_fp8, "dtype=f16")


def declining(condition, error=Unsupported):
    def implementation(x, gate, weight, out, *, eps):
        if condition(x):
            raise error("no")
        kernels.gated_norm(x, gate, weight, out, eps=eps)

    return implementation


@pytest.mark.parametrize("error", [Unsupported, AssertionError])
def test_declining_a_view_is_a_refusal(error):
    with pytest.raises(Failure) as failure:
        judge("gated_norm", declining(lambda x: not x.is_contiguous(), error), "x:transposed")
    assert failure.value.kind is FailureKind.REFUSAL


@pytest.mark.parametrize(
    "views",
    ["x:transposed,gate:row-gaps", "x:transposed,out:transposed,gate:row-gaps", "all:row-gaps"],
)
def test_a_view_is_refused_even_by_a_kernel_that_needs_another(views):
    def implementation(x, gate, weight, out, *, eps):
        if gate.is_contiguous():
            raise Unsupported("the gate must be a part of a projection")
        assert x[0].is_contiguous()
        assert out.is_contiguous()
        kernels.gated_norm(x, gate, weight, out, eps=eps)

    with pytest.raises(Failure) as failure:
        judge("gated_norm", implementation, views)
    assert failure.value.kind is FailureKind.REFUSAL


@pytest.mark.parametrize("op", ["mla_decode", "draft_window_indices", "draft_inputs"])
def test_a_kernel_for_one_page_size_still_has_its_tables_columns_read(op):
    def implementation(*args, **kwargs):
        given = dict(zip(OPS[op].arguments, args, strict=True))
        if (kwargs.get("page_size") or given["cache"].shape[1]) != 64:
            raise Unsupported("pages must have 64 slots")
        table = given["block_table"]
        given["block_table"] = table.as_strided(table.shape, (table.stride(0), 1))
        OPS[op].reference(*given.values(), **kwargs)

    judge(op, implementation, "guards")
    with pytest.raises(Failure, match="are wrong"):
        judge(op, implementation, "block_table:feature-gaps")


def test_declining_a_type_is_no_refusal_even_on_a_view():
    with pytest.raises(Unsupported):
        judge("gated_norm", declining(lambda x: x.dtype == torch.bfloat16), "x:transposed")


def test_a_kernel_for_one_head_size_gets_the_small_cases_at_that_size():
    only_128 = declining(lambda x: x.shape[-1] != 128)
    assert "Run at v=128" in in_words(judge("gated_norm", only_128, "x:transposed").remarks)
    with pytest.raises(Unsupported):
        judge("gated_norm", only_128, "v=60")


def test_sys_exit_is_an_exception_with_the_backends_line():
    with pytest.raises(Failure, match=r"SystemExit: 3\n +at .*test_verdicts.py") as failure:
        judge("gated_norm", lambda x, gate, weight, out, *, eps: sys.exit(3), "tokens=1")
    assert failure.value.kind is FailureKind.EXCEPTION


@pytest.mark.parametrize("poison", ["nan", "inf", "huge"])
def test_fresh_allocations_hold_poison(poison):
    leak = then("gated_norm", lambda out, **_: out.add_(torch.empty_like(out)))
    with pytest.raises(Failure, match="160 of 160"):
        judge("gated_norm", leak, f"poison={poison}")


def test_in_emulation_a_fresh_allocation_never_holds_what_was_freed():
    seen = set()

    def recycle(**_):
        for _ in range(8):
            torch.zeros(64)
            seen.update(torch.empty(64).tolist())

    judge("gated_norm", then("gated_norm", recycle), "tokens=1", platform="rocm")
    assert seen == {1}


def test_a_class_is_built_once_for_all_of_a_tests_calls():
    calls = []

    class Stateful:
        def __call__(self, *args):
            calls.append(self)
            kernels.causal_conv(*args)

    judge("causal_conv", Stateful, "steps=4")
    judge("causal_conv", Stateful, "steps=4")
    assert (len(calls), len(set(calls))) == (8, 2)


def test_computing_in_fp8_loosens_nothing_without_matrix_units():
    wrong = then("gated_norm", lambda out, **_: out.mul_(1.1))
    with pytest.raises(Failure):
        judge("gated_norm", wrong, "tokens=5", computes_in="fp8")


def test_the_layers_tail_must_be_exactly_zero():
    with pytest.raises(Failure, match="only token 6"):
        judge("kda_layer", then("kda_layer", lambda out, **_: out[6].fill_(1e-6)), "tail=1")


def test_insisting_on_a_gpu_is_not_a_wrong_answer():
    def implementation(x, gate, weight, out, *, eps):
        assert x.is_cuda

    with pytest.raises(CannotEmulate, match="insists on a GPU"):
        judge("gated_norm", implementation, "tokens=5")


def test_a_kernel_for_the_usual_types_gets_the_cases_that_are_not_about_types():
    def usual_only(q, cache, *args, **kwargs):
        if (q.dtype, cache.dtype) != (torch.bfloat16, torch.float8_e4m3fn):
            raise Unsupported("bfloat16 on e4m3fn only")
        kernels.mla_decode(q, cache, *args, **kwargs)

    subject = judge("mla_decode", usual_only, "context=300,dtype=f16,cache=e5m2")
    assert in_words(subject.remarks).startswith("Run at cache=e4m3fn,dtype=bf16, since")
    with pytest.raises(Unsupported):
        judge("mla_decode", usual_only, "dtype=f16,cache=e5m2")


@pytest.mark.parametrize("tokens", range(20, 40, 4))
def test_a_merge_may_work_in_base_2(tokens):
    def in_base_2(out_a, lse_a, out_b, lse_b, out, lse):
        a, b = lse_a * 1.4426950408889634, lse_b * 1.4426950408889634
        top = a.maximum(b)
        a, b = (a - top).exp2(), (b - top).exp2()
        out.copy_((out_a * a[..., None] + out_b * b[..., None]) / (a + b)[..., None])
        lse.copy_((top + (a + b).log2()) / 1.4426950408889634)

    judge("merge_attention", in_base_2, f"tokens={tokens},heads=8,dtype=f32")


def test_an_fp8_value_one_step_off_is_wrong_and_its_neighbour_at_a_tie_is_not():
    def stepped(latent, k_rope, cache, slots, scale):
        kernels.mla_cache_write(latent, k_rope, cache, slots, scale)
        cache.view(torch.uint8)[0, 0, 3] += 1

    def by_reciprocal(latent, k_rope, cache, slots, scale):
        inverse = (1 / scale).bfloat16()
        kernels.mla_cache_write(latent * inverse, k_rope * inverse, cache, slots, scale**0)

    with pytest.raises(Failure, match=r"cache\[0, 0, 3\] is .* at scale 0.037"):
        judge("mla_cache_write", stepped, "cache=e4m3fn,dtype=f32")
    judge("mla_cache_write", by_reciprocal, "lens=70,width=70,cache=e4m3fn")


def test_a_changed_scale_is_named():
    with pytest.raises(Failure, match=r"scale\[\] changed from 0.037 to 1, but it is an input"):
        judge(
            "mla_cache_write", then("mla_cache_write", lambda scale, **_: scale.fill_(1)), "lens=3"
        )
