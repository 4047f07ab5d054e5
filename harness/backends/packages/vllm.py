"""Import vLLM's kernels. In emulation, its platform describes the emulated chip."""

import os
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from harness.backends.packages.vllm_stubs import VLLM_STUBS
from harness.backends.vendor import ARCH, EMULATED, ON_AMD, SM, Package, chip

_STUBS = replace(
    VLLM_STUBS,
    stubbed=(*VLLM_STUBS.stubbed, "vllm.platforms.rocm"),  # which would ask AMD's driver
    attributes={
        **VLLM_STUBS.attributes,
        "_ON_GFX942": ARCH == "gfx942",
        "_ON_GFX950": ARCH == "gfx950",
        "on_gfx1x": lambda: False,
    },
)

vllm = Package("vllm", "0.33.0", _STUBS)


def import_from(module: str, name: str) -> Any:
    return vllm.import_from(f"vllm.{module}", name)


def _describe_the_chip() -> None:
    """vLLM picks kernels, tiles and precisions by its platform, which has detected no GPU."""
    Platform, Vendor, Capability = (
        import_from("platforms.interface", name)
        for name in ("Platform", "PlatformEnum", "DeviceCapability")
    )
    answers = {
        "get_device_capability": Capability(chip().major, chip().minor),
        "num_compute_units": chip().multi_processor_count,
        "is_arch_support_pdl": SM >= 90,
        "is_fp8_fnuz": ARCH == "gfx942",
        "fp8_dtype": torch.float8_e4m3fnuz if ARCH == "gfx942" else torch.float8_e4m3fn,
        "is_pin_memory_available": False,
        "import_kernels": None,  # `vllm_cuda` loads them.
    }
    methods = {name: staticmethod(lambda *_, x=x, **__: x) for name, x in answers.items()}
    vendor = {"_enum": Vendor.ROCM if ON_AMD else Vendor.CUDA}
    # Modules may already hold the object, so it is changed and not replaced.
    current = import_from("platforms", "current_platform")
    current.__class__ = type("EmulatedPlatform", (Platform,), methods | vendor)


if EMULATED:
    _describe_the_chip()
    import_from("utils.torch_utils", "async_tensor_h2d").__globals__["PIN_MEMORY"] = False
elif find_spec("vllm_ascend"):  # This plugin would treat any machine as an NPU.
    os.environ.setdefault("VLLM_PLUGINS", "")
