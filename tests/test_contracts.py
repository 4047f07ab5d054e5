"""Each contract tells the truth about its reference. A wrong mask misses or false-alarms."""

from dataclasses import asdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.case import Case
from harness.errors import BadInput
from harness.fuzzing import any_case
from harness.op import Draw, Role
from harness.ops import OPS
from harness.probes.placement import place
from harness.probes.poison import poisoned

every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def problems(op, params, first_slot=0):
    return op.problems(params, Draw(torch.Generator().manual_seed(0), first_slot))


def fixed_problems(op, first_slot=0):
    cases = op.cases
    for params in [cases.typical, cases.single, *cases.plain, *cases.padded, *cases.histories]:
        yield from problems(op, params, first_slot)


def after_reference(op, problem, poison):
    args = poisoned(problem, op, poison, null_slot=None).args
    op.invoke(op.reference, args)
    return args


@every_op
def test_arguments_are_the_references_tensors(op):
    positional = [p.name for p in op.signature.parameters.values() if p.kind != p.KEYWORD_ONLY]
    assert list(op.arguments) == positional
    args = next(problems(op, op.cases.typical)).args
    for name, argument in op.arguments.items():
        assert args[name].ndim == len(argument.axes)
        assert min(args[name].shape) > 1


@every_op
def test_poison_in_all_that_is_not_live_changes_no_defined_value(op):
    for problem in fixed_problems(op):
        clean, dirty = (after_reference(op, problem, poison) for poison in (None, "nan"))
        for name, defined in problem.defined.items():
            assert torch.equal(clean[name][defined], dirty[name][defined])


@every_op
def test_the_defined_part_of_a_pool_is_what_the_reference_changes(op):
    pools = [name for name, argument in op.arguments.items() if argument.role is Role.STATE]
    for problem in fixed_problems(op):
        after = after_reference(op, problem, None)
        for name in pools:
            changed = after[name] != problem.args[name]
            defined = problem.defined.get(name, torch.zeros_like(changed))
            assert not (changed & ~defined).any()
            assert torch.equal(changed.flatten(1).any(1), defined.flatten(1).any(1))
            assert not defined[-1].any()


@every_op
def test_slot_zero_is_used_unless_it_means_none(op):
    for name, argument in op.arguments.items():
        if argument.role is Role.STATE:
            assert next(problems(op, op.cases.typical)).defined[name][0].any()
            for problem in fixed_problems(op, first_slot=1):
                assert not problem.live[name][0].any()
                assert name not in problem.defined or not problem.defined[name][0].any()


@every_op
@given(data=st.data())
def test_an_id_is_the_whole_case(op, data):
    case = data.draw(any_case(op))
    assert Case.parse(case.id, op) == case


@every_op
@given(data=st.data())
def test_views_hold_their_values_and_nothing_written_overlaps(op, data):
    case = data.draw(any_case(op))
    problem, layouts = next(problems(op, case.params)), case.layouts(op)
    memory = place(problem, op, layouts, case.poison, case.guards)
    for name, view in memory.views().items():
        if "broadcast" not in layouts.get(name, ""):
            assert torch.equal(view, problem.args[name])
            where = memory.places[name]
            addresses = where.within(torch.arange(len(memory.buffers[where.buffer])))
            assert addresses.unique().numel() == view.numel()


def test_q_k_and_v_get_strides_of_their_own():
    op = OPS["kda_recurrent"]
    problem = next(problems(op, op.cases.typical))
    for layout, axis in [("row-gaps", 0), ("head-gaps", 1)]:
        views = place(problem, op, dict.fromkeys("qkv", layout), None, False).views()
        assert len({views[name].stride(axis) for name in "qkv"}) == 3


def test_real_gates_overflow_a_chunks_exponential():
    from reference.kernels.kda import log_decay

    op = OPS["kda_prefill"]
    args = next(problems(op, Case.parse("lens=64", op).params)).args
    total = log_decay(args["gate"], args["a_log"], args["dt_bias"], -5.0)[:32].sum(0)
    assert (-total).exp().isinf().any()
    assert (total > -1).any()


def test_the_defaults_that_ids_leave_out_never_change():
    batch = {"lens": (3, 1, 2), "pad": 0, "none": (), "steps": 1, "dtype": "bf16"}
    kda = batch | {"heads": 2, "k": 32, "v": 32, "state": "f32", "bound": -5, "decay": "mixed"}
    conv = batch | {"channels": 48, "width": 4}
    released = {
        "kda_recurrent": kda | {"width": 4, "unsaved": False},
        "kda_prefill": kda,
        "causal_conv": conv,
        "causal_conv_prefill": conv,
        "gated_norm": {"tokens": 5, "pad": 0, "heads": 2, "v": 16, "dtype": "bf16", "eps": 1e-5},
        "kda_layer": kda | {"width": 4, "prompts": (), "tail": 0, "eps": 1e-5},
    }
    for name, defaults in released.items():
        assert asdict(type(OPS[name].cases.typical)()).items() >= defaults.items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("len=3", "Did you mean 'lens'"),
        ("lens=3+x", "lens cannot be"),
        ("lens=9", "at most width"),
        ("heads=0", "heads must be from 1"),
        ("pad=99999999", "pad must be from 0 to 16384"),
        ("none=7", "none must name"),
        ("dtype=fp16", "Did you mean 'f16'"),
        ("bound=nan", "bound must be"),
        ("a_log:transposed", "layout for a_log"),
        ("qq:fused", "argument of kda_recurrent"),
    ],
)
def test_a_bad_id_names_its_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        Case.parse(text, OPS["kda_recurrent"])
