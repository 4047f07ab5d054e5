"""The generic checks find vLLM's two wrong results in its own kernels."""

import pytest

pytestmark = pytest.mark.vendor


@pytest.mark.parametrize("platform", ["rocm", "cuda"])
def test_vllm(platform, run_suites):
    run = run_suites(
        *("--platform", platform, "--emulate", "--backend=vllm", "--backend=fla"),
        "--backend=vllm-v2",
        *("--check=padding", "-k", "nan"),
    )
    assert run.code == 0, run.output
    found = {(r["backend"], r["op"], r["case"].split(",poison")[0]): r for r in run.results}

    one_sequence = found["vllm", "kda_recurrent", "lens=3,pad=37"]
    assert one_sequence["kernels"] == ["fused_recurrent_kda_fwd_kernel"]
    assert one_sequence["status"] == ("known" if platform == "rocm" else "pass")
    if platform == "rocm":
        assert "to nan, but no live sequence writes there" in one_sequence["message"]
        assert "/amd/ops/third_party/kda/fused_recurrent.py" in one_sequence["message"]

    assert found["vllm", "merge_attention", "tokens=5,empty=true"]["status"] == "known"
    assert {op for (name, op, _), r in found.items() if name == "vllm" and r["kernels"]} >= {
        *("mla_decode", "merge_attention", "draft_window_indices"),
        *("rejection_sample", "top_k_top_p", "draft_inputs"),
    }
    assert any(name == "vllm-v2" and r["kernels"] for (name, _, _), r in found.items())

    assert found["vllm", "kda_prefill", "lens=7+0+3,pad=3"]["status"] == "known"
    assert found["fla", "kda_prefill", "lens=7+0+3,pad=3"]["status"] == "pass"
