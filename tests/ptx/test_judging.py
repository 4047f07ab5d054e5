"""The cases' own means of judging: exact rounding, and what counts as a difference."""

import ml_dtypes
import numpy as np
import pytest

from tests.ptx.case import Case, Expected, same_bits
from tests.ptx.cases.numbers import dtype, rounded, samples
from tests.ptx.compare import can_run, differences


@pytest.mark.parametrize(("target", "source"), [("f32", "f64"), ("f16", "f32"), ("bf16", "f32")])
def test_exact_rounding_agrees_with_numpy_and_brackets_the_number(target, source):
    x = samples(np.random.default_rng(0), source, 2000)
    x = x[~np.isnan(x)]
    near, down, up, inward = (
        np.array([rounded(each, target, mode) for each in x.tolist()], dtype(target))
        for mode in ("rn", "rm", "rp", "rz")
    )
    with np.errstate(over="ignore"):
        assert same_bits(near, x.astype(dtype(target))).all()
        assert ((down == up) | (np.nextafter(down, up) == up)).all()
    assert ((down.astype(x.dtype) <= x) & (x <= up.astype(x.dtype))).all()
    assert (inward == np.where(x < 0, up, down)).all()


def test_results_may_differ_only_as_the_manual_allows():
    values = np.array([1, 1, 1, 0, np.nan, 5], ml_dtypes.bfloat16)
    case = Case("", {}, {"out": Expected(values, np.array([0, 0.1, 0.1, 0, 0, np.inf]))})

    def count(*on_chip):
        found = differences(case, {"out": np.array(on_chip, values.dtype)}, {"out": values})
        return found and found[0].partition(" differ")[0]

    assert not count(1, 1.05, 0.95, 0, -np.nan, 99)
    assert count(1.01, 1.2, np.nan, -0.0, 0, 5) == "out: 5 of 6"


def test_a_case_runs_on_the_chips_that_have_its_instructions():
    runs = [can_run(arch, n) for arch in ("sm_80", "sm_90", "sm_90a") for n in (86, 90, 100)]
    assert runs == [True, True, True, False, True, True, False, True, False]
