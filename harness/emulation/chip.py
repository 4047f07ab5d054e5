"""Make Triton answer as it would on one chip, and follow that chip's rules for `tl.dot` and fp8."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime.interpreter import InterpreterOptions

from harness.emulation.language import builder

# Multiprocessors, and the bytes of shared memory that one program can have.
_RESOURCES = {
    "sm_80": (108, 163 * 1024),
    "sm_90": (132, 227 * 1024),
    "sm_100": (148, 227 * 1024),
    "gfx942": (304, 64 * 1024),
    "gfx950": (256, 160 * 1024),
}
_COMPILERS = {"cuda": "nvidia", "rocm": "amd"}
_RULES = ("supported_fp8_dtypes", "default_dot_input_precision", "allowed_dot_input_precisions")


class _Driver:
    """Answers the questions that launch code asks of Triton's driver."""

    def __init__(self, target: GPUTarget, arch: str) -> None:
        self.target = target
        self.utils = self
        self.multiprocessors, self.shared_memory = _RESOURCES.get(arch, (1, 0))

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {
            "multiprocessor_count": self.multiprocessors,
            "max_shared_mem": self.shared_memory,
            "warpSize": self.target.warp_size,
        }


def pretend(platform: str, arch: str) -> None:
    if platform == "cuda":
        target = GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    elif platform == "rocm":
        target = GPUTarget("hip", arch, 64)
    else:
        target = GPUTarget(platform, arch, 1)
    driver = _Driver(target, arch)
    triton.runtime.driver.set_active(driver)
    if platform in _COMPILERS:
        _answer_for_torch(driver, arch)
    builder.has_tma = platform == "cuda" and target.arch >= 90
    # Overflow checks are off in compiled kernels too, and they would triple the integer work.
    builder.options = InterpreterOptions(
        sanitize_overflow=False,
        default_dot_input_precision="ieee",
        allowed_dot_input_precisions=("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6"),
    )
    builder.codegen_fns["min_dot_size"] = lambda lhs, rhs: (1, 1, 1)
    if _COMPILERS.get(platform) in triton.backends.backends:
        compiler = make_backend(target)
        options = compiler.parse_options({"enable_fp_fusion": False})
        builder.options = replace(builder.options, **{r: getattr(options, r) for r in _RULES})
        hooks = compiler.get_codegen_implementation(options)
        builder.codegen_fns["min_dot_size"] = hooks["min_dot_size"]


def _answer_for_torch(driver: _Driver, arch: str) -> None:
    """Launch code asks `torch.cuda` about the chip too, on both vendors, and selects its device."""
    digits = arch.removeprefix("sm_").removeprefix("gfx")[: 2 if arch.startswith("gfx") else None]
    major, minor = divmod(int(digits), 10)
    chip = SimpleNamespace(
        name=f"emulated {arch}",
        gcnArchName=arch,
        major=major,
        minor=minor,
        multi_processor_count=driver.multiprocessors,
        shared_memory_per_block=driver.shared_memory,
        shared_memory_per_block_optin=driver.shared_memory,
        warp_size=driver.target.warp_size,
    )
    vars(torch.cuda).update(
        current_device=lambda: 0,
        synchronize=lambda device=None: None,
        get_device_name=lambda device=None: chip.name,
        get_device_capability=lambda device=None: (major, minor),
        get_device_properties=lambda device=None: chip,
        _get_device_index=lambda *_, **__: -1,  # for which selecting a device does nothing
    )
