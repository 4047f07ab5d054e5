"""Each instruction does what the PTX manual defines, and a legal kernel raises no alarm."""

import re
import shutil
from pathlib import Path

import pytest

from harness.emulation.building import run_tool
from harness.emulation.cuda_host.nvcc import find_nvcc
from harness.emulation.memory.checker import Order
from harness.emulation.ptx.instructions.table import NAMES
from tests.ptx.cases import FORMS, KERNELS, RECIPES
from tests.ptx.interpreter import results_of

SOAK_SEEDS = range(1, 4)


def name_of(recipe):
    return recipe.name


def check(recipe, seed):
    case = recipe.case(seed)
    for order in Order if recipe in KERNELS else [Order.FORWARD]:
        results, remarks = results_of(case, order=order)
        assert not case.mistakes(results), "\n".join([order, *case.mistakes(results)])
        assert {f"{each.rule}/{each.symptom}" for each in remarks} <= case.clues


@pytest.mark.parametrize("recipe", [each for each in RECIPES if not each.is_soak], ids=name_of)
def test_the_results_are_the_manuals(recipe):
    check(recipe, seed=0)


@pytest.mark.soak
@pytest.mark.parametrize("recipe", RECIPES, ids=name_of)
def test_every_form_on_more_seeds(recipe):
    for seed in SOAK_SEEDS:
        check(recipe, seed)


@pytest.mark.soak
@pytest.mark.parametrize("recipe", RECIPES, ids=name_of)
def test_the_ptx_is_legal(recipe, tmp_path):
    case, ptxas = recipe.case(), shutil.which("ptxas", path=Path(find_nvcc()).parent)
    (file := tmp_path / "test.ptx").write_text(case.ptx())
    run_tool(ptxas, f"-arch={case.arch}", file, "-o", tmp_path / "test.cubin")
    assert (tmp_path / "test.cubin").stat().st_size


def test_every_instruction_that_the_decoder_knows_has_a_case():
    text = "".join(recipe.case().ptx() for recipe in KERNELS)
    tested = set(re.findall(r"(?:[;{}]|:(?=\s))\s*(?:@\S+\s+)?([a-z]\w*)(?=[.;\s])", text))
    tested |= {form.opcode.partition(".")[0] for form in FORMS}
    assert NAMES - tested == {"trap"}  # which test_findings.py has
