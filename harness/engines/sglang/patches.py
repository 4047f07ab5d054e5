"""All that is changed in SGLang so that it runs with no GPU. On a device none of it is applied."""

import importlib
import os
import sys
from contextlib import ExitStack

from harness.backends.import_stubs import ImportStubs
from harness.core.platform import Platform
from harness.emulation import cuda_tensors
from harness.emulation.cuda_runtime import MEMORY
from harness.engines.serving.patches import do_nothing, observe, patch
from harness.engines.sglang.compiled import CompiledPackages, JitModule, operator

_VENDORS = ("sglang", "aiter")  # On AMD it imports AITER even when told not to use it.
_STUBS = ImportStubs(
    vendors=_VENDORS,
    stubbed=(
        # for the HTTP server, and for models and formats that are not tested
        *("fastapi", "starlette", "uvicorn", "setproctitle", "dill", "gguf", "sentencepiece"),
        *("compressed_tensors", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess"),
        "tvm_ffi",  # It loads compiled code.
    ),
)
_COMPILED = CompiledPackages(
    vendors=_VENDORS, stubbed=("sgl_kernel", "aiter"), not_stubbed=("sgl_kernel.scalar_type",)
)
_FOR_GOOD = ExitStack()


def apply(platform: Platform) -> None:
    os.environ.update(TORCHDYNAMO_DISABLE="1", SGLANG_USE_AITER="0")  # Both need a compiler.
    os.environ.update(SGLANG_HACK_FLASHMLA_BACKEND="triton")  # V4's other attention is compiled.
    # It must look for its optional packages before they are stubs.
    importlib.import_module("transformers.modeling_utils")
    sys.modules.setdefault("meteorjson", importlib.import_module("orjson"))  # a fork of it
    for stubs in (_STUBS, _COMPILED):
        _FOR_GOOD.enter_context(stubs.active())
    cuda_tensors.install("sglang", platform.name)
    # These two come first, since SGLang uses them as it is imported.
    patch(
        "sglang.srt.utils.custom_op:_call_directly_in_eager",
        lambda function, registered: function,
        "its custom operators are registered for CUDA tensors alone",
    )
    for module in ("utils.compile.loader", "utils.compile", "utils"):
        patch(f"sglang.kernels.jit.{module}:load_jit", JitModule, "it compiles C++")
    patch(
        "sglang.srt.distributed.bootstrap:_resolve_backend",
        lambda device: "gloo",
        "NCCL needs a device",
    )
    for vendor in ("amdgpu", "nvgpu"):
        query = f"sglang.srt.utils.device:get_{vendor}_memory_capacity"
        patch(query, lambda: MEMORY // 2**20, "it runs the vendor's tool")
    if platform.name == "cuda":
        _leave_out_nvidias_libraries()
    else:
        _run_deepseek_without_aiter()
    if platform.compiled:  # Only the widened heads reach this one.
        patch(
            "sglang.kernels.ops.attention.rope:apply_rope_inplace",
            operator("fused_rope", "apply_rope_inplace"),
            "it is compiled, with its style of rotation as a template argument",
        )


def _leave_out_nvidias_libraries() -> None:
    for name in ("top_k_renorm_prob", "top_p_renorm_prob"):
        replaced = operator("flashinfer", name)
        patch(f"sglang.kernels.ops.sampling.renorm:{name}", replaced, "FlashInfer is compiled")
    for name in (
        "layers.dual_gemm:DualGemm._select_mode",
        "models.kimi_k3:_register_k3_tgv_m_ranges",
    ):
        patch(f"sglang.srt.{name}", do_nothing, "it chooses among compiled matrix products")


def _run_deepseek_without_aiter() -> None:
    patch(
        "sglang.srt.models.deepseek_common.amd.aiter_intree_tune:install_aiter_intree_tune",
        do_nothing,
        "it tunes AITER",
    )
    # Servers use AITER's experts. On AMD, those in Triton have two bugs that would hide all else.
    as_with_aiter = {
        "filter_expert": True,  # Or they assert that the clamped activation is for NVIDIA.
        "routed_scaling_factor": 1.0,  # The model applies it too.
    }
    observe(
        importlib.import_module("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe"),
        "_fused_moe_kernel_sequence",
        lambda run, *args, **kwargs: run(*args, **kwargs | as_with_aiter),
    )
