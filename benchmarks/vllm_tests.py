"""Run vLLM's own tests of its CUDA kernels on the PTX interpreter. They pass on real chips.

    python -m benchmarks.vllm_tests [PYTEST OPTIONS]

The tests come from its sdist, unchanged. Only the device differs: "cuda" is the emulated sm_90.
The largest cases would take hours, and are left out unless you raise `--largest`.
"""

import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import pytest
import torch

from harness import emulation
from harness.backends.packages.vllm_cuda import source_folder
from harness.core.platform import choose
from harness.emulation import cuda_runtime, cuda_tensors
from harness.emulation.memory.checker import Checker

# Of every operator that `vllm-compiled` binds, or that `--engine vllm --compiled` reaches.
TESTS = {
    "attention/test_cache.py": [
        *("test_concat_and_cache_mla", "test_concat_and_cache_mla_grouped"),
        *(f"test_gather_and_maybe_dequant_cache_mla{x}" for x in ("", "_with_seq_starts")),
    ],
    "attention/test_merge_attn_states.py": [],
    "attention/test_kimi_k3_mla_fused_epilogue.py": [],
    "attention/test_kimi_k3_mla_key_concat_kv_cache.py": [],
    "core/test_activation.py": ["test_act_and_mul"],
    "core/test_batched_weight_rms_norm.py": [],
    "core/test_layernorm.py": ["test_rms_norm", "test_rms_norm_weightless"],
    "core/test_pos_encoding.py": ["test_rotary_embedding"],
    "core/test_rotary_embedding_mla_cache_fused.py": [],
    "core/test_vocab_parallel_embedding.py": [],
}
# The parameters whose product is a case's size.
SIZES = (
    *("num_tokens", "seq_len", "batch_size"),
    *("num_heads", "num_query_heads", "head_size", "hidden_size", "d"),
)
LARGEST = 2**22  # elements
REPEATS = {"test_merge_attn_states": 22}  # It times its kernels too.
CANNOT_PASS = {
    "test_concat_and_cache_mla_grouped[fp8-False-cuda:0]": (
        "It expects a tensor on the CPU to be refused, and here each passes for the GPU's."
    )
}


class OnTheInterpreter:
    """In place of vLLM's first conftest.py, which imports all that its models need."""

    def __init__(self) -> None:
        self.interpreted = 0  # tests that launched a kernel

    @pytest.fixture
    def default_vllm_config(self) -> Iterator[object]:
        from vllm.config import VllmConfig, set_current_vllm_config

        with set_current_vllm_config(config := VllmConfig()):
            yield config

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        parser.addoption("--largest", type=int, default=LARGEST, help="elements, times repeats")

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[Any]) -> None:
        large = {item for item in items if _elements(item) > config.getoption("largest")}
        config.hook.pytest_deselected(items=list(large))
        items[:] = [item for item in items if item not in large]
        for item in items:
            if item.name in CANNOT_PASS:
                item.add_marker(pytest.mark.xfail(reason=CANNOT_PASS[item.name], strict=True))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Iterator[None]:
        with (checker := Checker({})).watching():
            yield
        self.interpreted += bool(checker.launches)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.line(f"{self.interpreted} passed with a kernel on the PTX interpreter.")


def _elements(test: Any) -> int:
    given = test.callspec.params if hasattr(test, "callspec") else {}
    return math.prod(given.get(name, 1) for name in SIZES) * REPEATS.get(test.originalname, 1)


def main(options: list[str]) -> int:
    torch.set_num_threads(1)
    platform = choose("cuda", "sm_90", emulate=True).as_compiled()
    emulation.install(platform.name, platform.arch, compiled=True)
    cuda_runtime.install("vllm")
    from harness.engines.vllm import patches  # late, since it imports Triton

    patches.apply(platform)
    cuda_tensors.install("tests", platform.name)
    vars(torch.accelerator).update(device_count=lambda: 1, set_device_index=lambda index: None)
    os.chdir(source_folder())
    sys.path.insert(0, str(source_folder()))  # Its package `tests` must come before ours.
    chosen = [
        f"tests/kernels/{file}{name}"
        for file, names in TESTS.items()
        for name in [f"::{name}" for name in names] or [""]
    ]
    alone = "-c", os.devnull, "--rootdir=.", "--confcutdir=tests/kernels", "-p", "no:cacheprovider"
    return pytest.main(
        [*alone, "-q", "--disable-warnings", *chosen, *options], [OnTheInterpreter()]
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
