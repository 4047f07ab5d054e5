"""SGLang as a whole. CI serves a part, and `make soak` every scenario."""

import sys
from importlib.util import find_spec
from types import ModuleType

import pytest

from harness.core.errors import BadInput
from harness.engines.sglang.compiled import JitModule

needs_sglang = pytest.mark.skipif(not find_spec("sglang"), reason="needs `make vendors`")
SPLIT = "new=8,ranks=2,split_context=true"

UPLOADS = """
import torch
from harness.emulation import cuda_runtime, cuda_tensors

cuda_runtime.install("engine")
cuda_tensors.install("engine", "rocm")
host = torch.zeros(2)
gpu = host.to("cuda")
gpu += 1
assert not gpu.is_cuda and not torch.cuda.is_available(), "only the engine sees a GPU"

__name__ = "engine.module"
assert torch.cuda.is_available() and torch.version.hip
assert host.tolist() == [0, 0], "an upload is a copy"
assert gpu.cpu().data_ptr() != gpu.data_ptr(), "and so is a download"
assert gpu.to("cuda") is gpu and host.cpu() is host
with torch.device("cuda"):
    made = torch.ones(2)
for x in (made, gpu[1:], 2 * gpu, gpu.half(), torch.empty_like(gpu), torch.ones(1, device=0)):
    assert x.is_cuda and x.device.type == "cuda"
for x in (host, gpu.cpu(), torch.empty_like(gpu, device="cpu"), torch.ones(1, pin_memory=True)):
    assert x.is_cpu and x.device.type == "cpu"
"""


@pytest.fixture
def serve(shell):
    def run(platform, check, case, *options):
        words = ["--platform", platform, "--emulate", "--engine", "sglang", "--check", check]
        done = shell("harness", "run", *words, "--case", case, "-n", 0, *options)
        (result,) = done.results
        return result

    return run


def test_tensors_remember_which_side_they_are_on(shell):
    done = shell("python", "-c", UPLOADS)
    assert done.code == 0, done.output


@needs_sglang
@pytest.mark.vendor
def test_its_graphs_serve_a_batch_that_is_padded(serve):
    result = serve("cuda", "graphs", "pair=qwen3,prompts=20+13,new=6+3,overlap=true,graphs=2")
    assert result["status"] == "pass", result["message"]
    assert "store_cache" in str(result)
    assert "graph replay" in str(result)


@needs_sglang
@pytest.mark.vendor
@pytest.mark.soak
def test_it_serves_the_widened_pair_with_its_triton_kernels_compiled(serve):
    result = serve("cuda", "serving", "pair=kimi,new=8", "--compiled")
    assert result["status"] == "pass", result["message"]
    assert "apply_rope_inplace" in str(result)


def test_a_compiled_operator_with_no_replacement_is_an_error_that_names_it(monkeypatch):
    for file in ("operators", "deepseek_operators"):
        monkeypatch.setitem(sys.modules, f"harness.engines.sglang.{file}", ModuleType(file))
    with pytest.raises(BadInput, match=r"library\.new_kernel has no replacement"):
        JitModule("library").new_kernel()


@needs_sglang
@pytest.mark.vendor
@pytest.mark.soak
def test_a_source_that_the_patches_do_not_fit_is_an_error_that_names_it(serve, tmp_path):
    (tmp_path / "src" / "sglang").mkdir(parents=True)
    (tmp_path / "src" / "sglang" / "__init__.py").touch()
    result = serve("rocm", "serving", "pair=qwen3", "--engine-source", tmp_path / "src")
    assert result["status"] == "error"
    assert "sglang.srt.utils.custom_op" in result["message"]


@needs_sglang
@pytest.mark.vendor
@pytest.mark.soak
@pytest.mark.parametrize("platform", ["rocm", "cuda"])
@pytest.mark.parametrize("pair", ["pair=qwen3", "pair=kimi,dtype=bf16"])
def test_a_cache_that_is_split_between_ranks_fails_as_listed(serve, platform, pair):
    result = serve(platform, "serving", f"{pair},{SPLIT}")
    assert result["status"] == "known", result["message"]
