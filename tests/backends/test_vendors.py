"""Each adapter reaches its vendor's kernels, and the generic checks find what they get wrong."""

import importlib
import json
from dataclasses import replace

import pytest

from harness.core.case import Case
from harness.core.errors import BadInput
from harness.judging.check import load_check
from harness.judging.job import jobs_of
from harness.ops import OPS
from tests.environment import ROOT

pytestmark = pytest.mark.vendor

KDA = ["kda_recurrent", "kda_prefill", "gated_norm"]
SGLANG = [
    *(*KDA, "causal_conv", "causal_conv_prefill", "mla_cache_write", "mla_decode"),
    *("merge_attention", "draft_window_indices", "draft_inputs"),
    *("rejection_sample", "top_k_top_p", "markov_sample"),
    *("hyper_collapse", "hyper_head", "route_experts"),
]
ASCEND_IN_TORCH = ["merge_attention", "draft_window_indices", "top_k_top_p"]
COMPILED = "the compiled operator, which `vllm-compiled` binds"


def smallest(backend, ops):
    return [(backend, op, Case(OPS[op].cases.single).id) for op in ops]


@pytest.fixture
def values(shell, tmp_path):
    """Run the `values` check on some (backend, operation, case) triples, in one process."""

    def run(platform, tests):
        done = shell(
            *("pytest", "-n", 0, "--results", tmp_path, "--platform", platform, "--emulate"),
            *(f"--backend={name}" for name in dict.fromkeys(test[0] for test in tests)),
            *(f"suites/test_values.py::test_values[{'-'.join(test)}]" for test in tests),
            cwd=ROOT,
        )
        assert done.code == 0, done.output
        results = iter(done.results)
        # The verdict on a declined case is that of its fallback, which is the next result.
        found = {
            (r["backend"], r["op"], r["case"]): next(results) if r["status"] == "unsupported" else r
            for r in results
        }
        assert set(found) == set(tests)
        return found

    return run


def assert_pass_on_kernels(results):
    """A result with no kernel launch means that the vendor fell back to torch."""
    for test, result in results.items():
        assert result["status"] == "pass", test
        assert result["kernels"], test


def test_no_vendors_imports_change_anothers_results(values):
    vendors = [
        smallest("vllm", [*KDA, "sparse_attention"]) + smallest("vllm-v2", ["markov_sample"]),
        smallest("fla", [*KDA, "causal_conv_prefill"]),
        smallest("sglang", [*SGLANG, "sparse_attention"]),
        smallest("aiter", ["mla_cache_write", "mla_rope_cache", "mla_decode"]),
    ]
    alone = {test: r for tests in vendors for test, r in values("rocm", tests).items()}
    assert_pass_on_kernels(alone)
    assert values("rocm", list(alone)[::-1]) == alone


def test_sglang_on_nvidia(values):
    in_fp8 = ("sglang-fp8", "mla_decode", "lens=3+1+2,cache=e5m2")
    fast_decay = ("sglang", "kda_prefill", "lens=70+9,dtype=f32,bound=none,decay=fast")
    results = values("cuda", [*smallest("sglang", SGLANG), in_fp8, fast_decay])
    assert results.pop(fast_decay)["status"] == "known"
    assert_pass_on_kernels(results)


def test_deepseek_v4s_kernels_are_those_of_each_chip(values):
    weights, expand = (("sglang", op, "tokens=5") for op in ("hyper_weights", "hyper_expand"))
    on_both = [weights, expand, ("vllm", "hyper_collapse", "tokens=5")]
    for platform, router, kernel, others in [
        ("cuda", "vllm", "_dsv4_topk_kernel", []),
        ("rocm", "sglang", "_router_gate_kernel", [("vllm", "hyper_head", "tokens=5")]),
    ]:
        mild = (router, "route_experts", "tokens=5,experts=384,k=6")
        low = (router, "route_experts", "tokens=5,experts=384,k=6,logits=low")
        results = values(platform, [*on_both, *others, mild, low])
        assert results.pop(low)["status"] == "known"
        assert_pass_on_kernels(results)
        assert kernel in results[mild]["kernels"]


def test_vllm_ascend(values):
    ops = [*KDA, "causal_conv", "rejection_sample", "draft_inputs", "context_shard"]
    in_triton = smallest("vllm-ascend", ops)
    results = values("npu", in_triton + smallest("vllm-ascend", ASCEND_IN_TORCH))
    assert_pass_on_kernels({test: results.pop(test) for test in in_triton})
    assert [result["status"] for result in results.values()] == ["pass", "pass", "known"]


def test_amds_compiled_operators_are_refused_in_emulation(plan):
    with pytest.raises(BadInput, match="compiled code, which cannot be emulated on rocm"):
        plan("--platform=rocm", "--emulate", "--backend=vllm-compiled")


def test_a_dependency_that_is_missing_on_a_device_is_named(monkeypatch, tmp_path):
    vendor = importlib.import_module("harness.backends.vendor")
    vllm = importlib.import_module("harness.backends.packages.vllm").vllm
    (tmp_path / "some_operators.py").write_text("import some_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(vendor, "EMULATED", False)
    with pytest.raises(BadInput, match=r"some_dependency.* Run `pip install vllm==0\.33\.0`"):
        vllm.import_from("some_operators", "rms_norm")


def test_emulation_takes_a_gpus_dispatch_and_says_where_a_server_would_not(values):
    alone = ("vllm", "top_k_top_p", "requests=7,dtype=f32,filters=p")
    both = ("vllm", "top_k_top_p", "requests=5")
    split = ("sglang", "rejection_sample", "lens=3+1+2,vocabulary=8193,drafter=far")
    (plain,), (prefill,) = smallest("vllm", ["kda_recurrent"]), smallest("vllm", ["kda_prefill"])
    verify = ("vllm", "kda_recurrent", "lens=3+1+2")
    results = values("cuda", [alone, both, split, plain, verify, prefill])
    assert_pass_on_kernels(results)
    assert all(kernel.startswith("_topp_sb_") for kernel in results[alone]["kernels"])
    assert {"_topk_topp_kernel", "_topp_sb_mask_kernel"} <= set(results[both]["kernels"])
    assert any("split" in kernel or "tile" in kernel for kernel in results[split]["kernels"])

    def usual(test):
        notes = [f for f in results[test]["findings"] if f["rule"] == "fallback"]
        assert all((f["symptom"], f["severity"]) == ("kernel", "note") for f in notes)
        return " ".join(f["details"]["usual"] for f in notes)

    assert "FlashKDA" in usual(prefill)
    assert "packed" in usual(plain)
    assert usual(verify) == usual(both) == ""


def test_the_summary_names_each_fallback_once(run_suites):
    options = "--platform=rocm", "--emulate", "--backend=vllm", "--op=merge_attention", "-n", 0
    run = run_suites(*options, "--check=fuzz", "--check=compile")
    assert run.code == 0, run.output
    summary = [line for line in run.output.splitlines() if "ran a fallback" in line]
    assert summary == [f"vllm merge_attention: 2 ran a fallback. A server runs {COMPILED}."]


def test_sglangs_sampler_for_amd_is_right_on_views_if_nothing_is_masked(plan):
    """The typical case is masked, and there its known failure hides how it samples."""
    run = plan("--platform=rocm", "--emulate", "--backend=sglang", "--op=rejection_sample")
    typical = OPS["rejection_sample"].typical
    for job in jobs_of(run, load_check("strides")):
        (_, layout), params = job.case.views[0], replace(typical, logits="mild", lens=(4, 2, 3))
        if job.case.params == typical:
            result = replace(job, case=replace(job.case, params=params)).run()
            # It requires a contiguous row of logits.
            is_declined = result.status == "unsupported" and layout.startswith("feature-")
            assert result.status == "pass" or is_declined


# In these the bug's own result is all zeros, or may be.
ZEROS_ARE_LISTED = {
    "rocm": {
        ("vllm", "sparse_attention", "lens=3,indices:feature-gaps,poison=inf"),
        ("sglang", "sparse_attention", "lens=3+1+2,high=cache"),
    },
    "cuda": set(),
    "npu": set(),
}


IN_TRITON = "vllm", "vllm-v2", "fla", "sglang", "aiter", "vllm-ascend"
IN_CUDA = "vllm-compiled", "sglang-compiled", "flashinfer"


@pytest.mark.parametrize(
    ("platform", "names"),
    [
        pytest.param("rocm", IN_TRITON, marks=pytest.mark.soak),
        ("cuda", IN_TRITON),
        pytest.param("cuda", IN_CUDA, marks=pytest.mark.soak),
        ("npu", IN_TRITON),
    ],
)
def test_no_entry_excuses_an_unrelated_fault(platform, names, shell):
    options = "--platform", platform, "--emulate", *(f"--backend={name}" for name in names)
    done = shell("python", "-m", "tests.backends.unrelated_faults", *options, cwd=ROOT)
    assert done.code == 0, done.output
    tried = [json.loads(line) for line in done.output.splitlines() if line.startswith("{")]
    assert [entry["entry"] for entry in tried if not entry["statuses"]] == []
    missed = {
        (entry["backend"], entry["op"], entry["case"], fault, status)
        for entry in tried
        for fault, status in entry["statuses"].items()
        if status != "fail"
    }
    assert missed == {(*test, "zero", "known") for test in ZEROS_ARE_LISTED[platform]}


REJECTED_FIRST = """
import dataclasses, pathlib, triton, triton.language as tl
from harness.backends.{name} import __file__ as file, backend

@triton.jit
def rejected():
    tl.arange(0, 3)

def faulty(*args, **kwargs):
    rejected[(1,)]()
    real.target(*args, **kwargs)

real = backend.implementations["kda_prefill"]
backend.implementations["kda_prefill"] = dataclasses.replace(real, target=faulty)
backend.known_failures = pathlib.Path(file).parent / "known.toml"
"""


def test_a_kernel_that_is_too_large_excuses_no_other(shell, tmp_path):
    """Compiling the listed kernels takes minutes, so `make vendor-soak` does that."""
    options = ["--platform=rocm", "--emulate", "--op=kda_prefill", "--check=compile", "-n", 0]
    for name in ("vllm", "sglang"):
        (tmp_path / f"faulty_{name}.py").write_text(REJECTED_FIRST.format(name=name))
        options += ["--backend", f"faulty_{name}.py"]
    run = shell("harness", "run", *options, "--case=lens=70,dtype=f32,k=128,v=128")
    found = [(r["status"], r["findings"][0]["symptom"]) for r in run.results]
    assert found == [("fail", "rejected")] * 2, run.output
