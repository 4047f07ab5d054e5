"""`--compiled` and the CUDA backends, as a user runs them. `make soak` runs them whole."""

import shutil
from importlib.util import find_spec

import pytest

from harness.core.errors import BadInput
from harness.emulation import building
from harness.emulation.cuda_host import nvcc
from harness.faults import COMPILED
from harness.judging.check import load_check
from harness.judging.job import jobs_of
from tests.environment import ROOT

pytest.importorskip("triton")
ON_CUDA = "--platform", "cuda", "--emulate", "-n", 0
needs_vendors = pytest.mark.skipif(not find_spec("tvm_ffi"), reason="needs `make vendors`")


def statuses(run):
    assert run.code == 0, run.output
    return {(result["status"], *result["interpreters"]) for result in run.results}


def test_a_triton_kernel_runs_as_compiled_and_its_results_say_so(shell):
    options = "--backend", ROOT / "examples/my_kernel.py", "--check", "replay", "--compiled"
    run = shell("harness", "run", *ON_CUDA, *options)
    assert statuses(run) == {("pass", "ptx")}
    assert run.records[0]["compiled"]
    assert "emulated on the CPU from PTX" in run.output
    assert all("--compiled" in result["repro"] for result in run.results)


@needs_vendors
@pytest.mark.vendor
def test_vllms_cuda_kernels_run_through_its_own_launch_code(run_suites):
    ops = "--op", "mla_cache_write", "--op", "merge_attention"
    run = run_suites(*ON_CUDA, "--backend", "vllm-compiled", *ops, "-k", "replay or misaligned")
    assert statuses(run) >= {("pass", "ptx"), ("known", "ptx")}
    kernels = {kernel for result in run.results for kernel in result["kernels"]}
    assert kernels == {"concat_and_cache_mla_kernel", "merge_attn_states_kernel"}
    assert any("merge_attn_states.cu:" in result["message"] for result in run.results)


FREES_ITS_TENSORS = """
import gc, torch
from torch.multiprocessing.reductions import StorageWeakRef
from harness import emulation
from harness.emulation.memory.checker import Checker
emulation.install("cuda", "sm_90")
from harness.backends.vllm.compiled import mla_cache_write

cache = torch.zeros(1, 1, 16)
with Checker({}).watching():
    mla_cache_write(*torch.ones(2, 1, 8), cache, torch.tensor([0]), torch.ones(()))
assert cache.all()
memory = StorageWeakRef(cache.untyped_storage())
del cache
gc.collect()
assert memory.expired()
"""


@needs_vendors
@pytest.mark.vendor
def test_an_extensions_operator_keeps_no_tensor_alive(shell):
    run = shell("python", "-c", FREES_ITS_TENSORS)
    assert run.code == 0, run.output


@needs_vendors
@pytest.mark.vendor
def test_every_fault_in_compiled_code_is_caught(shell):
    run = shell("harness", "faults", "--compiled", "-n", 1)
    assert run.code == 0, run.output
    assert f"The suites caught {len(COMPILED)} of {len(COMPILED)}" in run.output


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("false_multiple_of", "pass"),
        ("false_max_contiguous", "pass"),
        ("exchange_without_a_barrier", "pass"),
        ("assembly_in_base_2", "error"),
    ],
)
def test_the_source_interpreter_does_not_see_them(name, status, plan):
    run = plan(
        "--platform=rocm", "--emulate", f"--backend=harness.faults:{name}", "--op=gated_norm"
    )
    jobs = jobs_of(run, load_check(COMPILED[name].check))
    assert status in (found := {job.run().status for job in jobs})
    assert "fail" not in found


@needs_vendors
@pytest.mark.soak
def test_a_cuda_files_failure_gets_a_repro_folder(shell, tmp_path):
    text = (ROOT / "examples/my_kernel.cu").read_text()
    (tmp_path / "mine.cu").write_text(text.replace("__syncthreads();", ""))
    test = "--backend=mine.cu", "--op=gated_norm", "--check=values", "--case=tokens=5"
    assert shell("harness", "repro", "--platform=cuda", "--emulate", *test).code == 0
    shutil.copy(ROOT / "examples/my_kernel.cu", tmp_path / "repro/backend/mine.cu")
    assert shell("python", "repro/repro.py", "--emulate").code == 0


def test_only_nvidias_compiled_code_is_emulated(plan):
    with pytest.raises(BadInput, match="only NVIDIA's chips"):
        plan("--platform=rocm", "--emulate", "--compiled")
    with pytest.raises(BadInput, match="and not sm_100"):
        plan("--platform=cuda", "--emulate", "--compiled", "--arch=sm_100")
    with pytest.raises(BadInput, match="Add --platform cuda"):
        plan("--platform=rocm", "--emulate", "--backend", ROOT / "examples/my_kernel.cu")


def test_a_missing_compiler_is_named_with_a_way_to_get_it(monkeypatch, tmp_path):
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(nvcc, "pip_toolkits", list)
    with pytest.raises(BadInput, match=r"nvcc, which is missing\. Run `make vendors`"):
        nvcc.find_nvcc.__wrapped__()
    with pytest.raises(BadInput, match=r"g\+\+, which is missing\. Install it"):
        building.host_compiler.__wrapped__()
