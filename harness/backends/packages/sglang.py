"""Import SGLang's kernels. The stubs report a GPU, since on a CPU SGLang falls back to torch."""

from types import SimpleNamespace
from typing import Any

import torch

from harness.backends.import_stubs import ImportStubs
from harness.backends.vendor import EMULATED, ON_AMD, Package, chip

_ALWAYS_FALSE = (
    *("is_cpu", "is_mlu", "is_musa", "is_npu", "is_xpu", "is_gfx1250_supported"),
    *("is_batch_invariant_mode_enabled", "can_use_set_mla_kv_buffer", "can_argmax"),
    "covered",  # whether a router in CUDA takes the call
)

_STUBS = ImportStubs(
    vendors=("sglang",),
    skip_init=("sglang", "sglang.kernels.ops", "sglang.srt.speculative"),
    stubbed=(
        "sglang.srt",
        # These compile C++ on their first call.
        *("sglang.kernels.jit", "sglang.kernels.ops.kvcache.set_mla_kv_buffer"),
        *(f"sglang.kernels.ops.moe.moe_route_{name}" for name in ("radix", "warp")),
        *(f"sglang.kernels.ops.sampling.{name}" for name in ("argmax_jit", "topk")),
        *(
            f"sglang.kernels.ops.speculative.{name}"
            for name in ("verify_sampling", "dflash_simulated_accept")
        ),
        "sglang.kernels.ops.quantization",
    ),
    not_stubbed=("sglang.srt.environ", "sglang.srt.speculative.dflash_utils"),
    attributes={
        **dict.fromkeys(_ALWAYS_FALSE, lambda *_: False),
        "is_hip": lambda: ON_AMD,
        "is_cuda": lambda: not ON_AMD,
        "is_gfx95_supported": lambda: chip().gcnArchName == "gfx950",
        "is_fp8_fnuz": lambda: chip().gcnArchName == "gfx942",
        "is_sm90_supported": lambda: not ON_AMD and chip().major == 9,
        "is_arch_support_pdl": lambda: not ON_AMD and chip().major >= 9,
        "get_device_sm": lambda: chip().major * 10 + chip().minor,
        "get_device_core_count": lambda *_: chip().multi_processor_count,
        "current_platform": SimpleNamespace(
            capabilities=SimpleNamespace(supports_triton=True), is_out_of_tree=lambda: False
        ),
        "torch_release": torch.__version__,
        "cdiv": lambda a, b: -(-a // b),
        "ceil_align": lambda a, b: -(-a // b) * b,
        "next_power_of_2": lambda n: 1 << max(n - 1, 0).bit_length(),
    },
)

sglang = Package("sglang", "1.0.1", _STUBS)


def import_from(module: str, name: str) -> Any:
    return sglang.import_from(f"sglang.kernels.ops.{module}", name)


def describe_chip(package: Package) -> None:
    """Tell SGLang which chip is emulated, since it would ask the driver."""
    info = package.import_from("sglang.kernels.spec", "PlatformInfo")
    found = info("hip") if ON_AMD else info("cuda", chip().major, chip().minor)
    info.detect.__globals__["_DETECTED_PLATFORM"] = found


if EMULATED:
    describe_chip(sglang)
