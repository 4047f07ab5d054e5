"""All that is changed in vLLM so that it runs with no GPU. On a device none of it is applied."""

import importlib
import os
import pkgutil
import sys
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from harness.backends.import_stubs import ImportStubs
from harness.backends.packages.vllm_cuda import load_extensions
from harness.core.platform import Platform
from harness.emulation.graphs.locations import devices_as_gpu
from harness.engines.serving.operators import CALLED
from harness.engines.serving.patches import DoesNotApply, do_nothing, patch

_STUBS = ImportStubs(
    vendors=("vllm",),
    stubbed=(
        # for the HTTP server, and for models and formats that are not tested
        *("fastapi", "openai_harmony", "compressed_tensors", "xgrammar", "lmformatenforcer"),
        # compiled code, which needs a driver
        *("vllm._C_stable_libtorch", "vllm.vllm_flash_attn"),
        "vllm.compilation.passes.pass_manager",  # Its patterns name compiled operators.
    ),
)
_SETTINGS = {
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": ("1", "there are no streams to overlap"),
    "VLLM_KIMI_K3_GEMM_AR": ("0", "the fused product and all-reduce is compiled"),
    "VLLM_USE_FLASHINFER_SAMPLER": ("0", "FlashInfer is compiled"),
    "VLLM_ROCM_USE_SKINNY_GEMM": ("0", "the skinny products are compiled"),
}
_FOR_GOOD = ExitStack()


def apply(platform: Platform) -> None:
    _FOR_GOOD.enter_context(_STUBS.active())
    # With a GPU listed as visible, vLLM would turn Triton off when it found no driver.
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
    os.environ.update({name: value for name, (value, _) in _SETTINGS.items()})
    for name, (_, why) in _SETTINGS.items():
        if name not in importlib.import_module("vllm.envs").environment_variables:
            raise DoesNotApply(name, why)
    patch("vllm.platforms:_current_platform", _on_the_host(platform), "tensors are on the CPU")
    for query in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        patch(f"vllm._custom_ops:{query}", lambda capability: False, "it asks compiled code")
    if platform.compiled:
        load_extensions()
    else:
        for operators in ("operators", "deepseek_operators"):
            importlib.import_module(f"{__package__}.{operators}")
    worker = "vllm.v1.worker.gpu_worker"
    patch(f"{worker}:Worker.init_device", _init_device, "it accepts only a CUDA device")
    patch(f"{worker}:Worker.determine_available_memory", _profile, "there is no memory to measure")
    patch(f"{worker}:kernel_warmup", do_nothing, "it tunes compiled kernels")
    for scope in ("_maybe_get_memory_pool_context", "_scoped_allocator_max_split"):
        patch(f"{worker}:Worker.{scope}", _no_scope, "it sets up CUDA's allocator")
    patch(
        "vllm.model_executor.models.registry:_run_in_subprocess",
        lambda inspect: inspect(),
        "a new process would lack these patches",
    )
    patch(
        "vllm.model_executor.layers.attention.mla_attention:MLACommonBackend.get_supported_head_sizes",
        classmethod(lambda backend: []),
        "the tiny models have smaller heads than Kimi's",
    )
    patch(
        "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p_triton",
        devices_as_gpu(["vllm"])(_filter_logits),
        "it picks other kernels for a tensor on the CPU",
    )
    patch("torch:Tensor.is_cpu", property(_is_cpu), "its attention operators assert otherwise")


def _is_cpu(tensor: torch.Tensor) -> bool:
    return not sys._getframe(1).f_globals["__name__"].startswith("vllm.v1.attention.ops.")


def _filter_logits(*args: Any, **kwargs: Any) -> Any:
    module = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton")
    return module.apply_top_k_top_p_triton(*args, **kwargs)


def _on_the_host(platform: Platform) -> Any:
    """vLLM's own class for the vendor, which picks the models, the kernels and their tiles."""
    module = importlib.import_module(f"vllm.platforms.{platform.name}")
    base: Any = module.RocmPlatform if platform.name == "rocm" else module.NonNvmlCudaPlatform
    answers = {
        **dict.fromkeys(["import_kernels", "set_device", "manual_seed_all"]),
        "is_pin_memory_available": False,
        "get_device_name": platform.device_name,
        "get_device_total_memory": 2**34,
        "get_current_memory_usage": 0,
        "device_count": 2,
        "graph_pool_handle": (0, 0),
        "support_deep_gemm": False,
        "use_custom_op_collectives": False,
        "get_device_communicator_cls": (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        ),
    }
    members = {name: staticmethod(lambda *_, x=x, **__: x) for name, x in answers.items()}
    members["get_mla_prefill_backend_cls"] = staticmethod(_torch_prefill)
    host = {"device_type": "cpu", "dispatch_key": "CPU", "dist_backend": "gloo"}
    return type("OnTheHost", (base,), members | host)()


def _torch_prefill(*args: Any, **kwargs: Any) -> Any:
    """In place of FlashAttention, the attention in torch that vLLM has for CPUs."""
    name = "vllm.v1.attention.backends.mla.prefill.cpu_sdpa:CPUSDPAMLAPrefillBackend"
    patch(f"{name}.supports_out", lambda self: False, "it says that it does, and asserts otherwise")
    CALLED["flash_attn_varlen_func"] = None
    return pkgutil.resolve_name(name)


def _init_device(worker: Any) -> None:
    module = importlib.import_module("vllm.v1.worker.gpu_worker")
    worker.device = torch.device("cpu")
    module.init_worker_distributed_environment(
        worker.vllm_config, worker.rank, worker.distributed_init_method, worker.local_rank, "gloo"
    )
    module.set_random_seed(worker.model_config.seed)
    worker._init_workspace_and_model_runner()


def _profile(worker: Any) -> int:
    """A server's dummy runs. With graphs, it captures some on a small cache, and frees that."""
    with pkgutil.resolve_name("vllm.config:set_current_vllm_config")(worker.vllm_config):
        worker.model_runner.profile_run()
    if not worker.model_config.enforce_eager:
        worker.model_runner.profile_cudagraph_memory()
    return 2**30  # The driver says how many pages to allocate.


def _no_scope(*args: Any, **kwargs: Any) -> nullcontext[None]:
    return nullcontext()
