"""Let Triton compile for the emulated chip as it would for a real one, and interpret the PTX.

Triton's own launch path runs, down to its driver. So it specialises each kernel on the arguments'
alignment and values, and refuses one that does not fit.
"""

import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from triton import knobs
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from harness.core.chips import MAX_THREADS
from harness.core.errors import CannotEmulate
from harness.emulation.ptx.interface import WARP
from harness.emulation.ptx.kernel import PtxKernel, PtxModule
from harness.emulation.ptx.launch import KernelLaunch, launch
from harness.emulation.ptx.tensor_maps import tensor_map
from harness.emulation.triton.driver import EmulatedDriver, install_driver

_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp64": np.float64}
_TF32 = 11  # as a tensor map's element type

# A parameter's name, its bytes or its number, and the tensor that it leads to, if any.
Parameter = tuple[str, bytes | int, Tensor | None]


def install(platform: str, arch: str) -> None:
    install_driver(platform, arch)
    _patch_triton()


@cache
def _patch_triton() -> None:
    # ptxas is skipped, so Triton's cache must keep these kernels apart from those for a device.
    CUDABackend.make_cubin = lambda self, ptx, *rest: ptx.encode()
    CUDABackend.hash = lambda self, usual=CUDABackend.hash: f"{usual(self)}-interpreted"
    if is_fused := getattr(knobs.language, "fp_fusion_enabled", None):
        with warnings.catch_warnings(action="ignore"):
            is_fused(None)  # Triton 3.9 warns once that its default will change.
    driver: Any = EmulatedDriver
    driver.launcher_cls, driver.load_binary = Launcher, staticmethod(_load)
    driver.unload_module = staticmethod(lambda module: None)
    allowed = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, kwargs: [_first_fit(self, allowed(self, kwargs), kwargs)]
    Autotuner._bench = lambda self, *args, **kwargs: [0.0, 0.0, 0.0]
    Autotuner.check_disk_cache = lambda self, key, configs, tune: tune()


def _load(name: str, ptx: bytes, *unused: int) -> tuple[PtxModule, PtxKernel, int, int, int]:
    module = PtxModule(ptx.decode())
    return module, module.kernel(name), 0, 0, MAX_THREADS


def _first_fit(tuner: Any, configs: list[Any], kwargs: dict[str, Any]) -> Any:
    """There is nothing to time, so autotuning takes the first configuration that fits the chip."""
    for config in configs[:-1]:
        if config.pre_hook:
            config.pre_hook(tuner.nargs | kwargs | config.all_kwargs())
        try:
            settings = kwargs | config.all_kwargs() | {"warmup": True}
            tuner.fn.run(*tuner.nargs.values(), **settings)._init_handles()
        except (OutOfResources, CompileTimeAssertionFailure):
            continue
        return config
    return configs[-1]


class Launcher:
    """In place of Triton's `CudaLauncher`."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self.signature, self.metadata = source.signature, metadata

    def __call__(self, x: int, y: int, z: int, stream: int, kernel: PtxKernel, *rest: Any) -> None:
        metadata, grid, values = self.metadata, (int(x), int(y), int(z)), rest[4:]
        if metadata.num_ctas > 1:
            raise CannotEmulate("a cluster of blocks (`num_ctas`)")
        if max(grid[1:]) >= 2**16 or not 0 <= min(grid) <= max(grid) < 2**31:
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument (a grid of {grid})")
        descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
        given = [
            parameter
            for (name, type_), value in zip(self.signature.items(), values, strict=True)
            for parameter in _parameters(name, type_, value, descriptors)
        ]
        if size := metadata.global_scratch_size * x * y * z:
            given += _parameters(
                "Triton's scratch", "*", torch.empty(size, dtype=torch.uint8), descriptors
            )
        packed, tensors = bytearray(kernel.parameter_bytes), {}
        pointers: dict[int, str] = {}
        for place, (name, value, tensor) in zip(kernel.parameters, given, strict=False):
            size = place.declaration.size
            if tensor is not None:
                tensors[name] = tensor
                pointers |= {place.address: name} if isinstance(value, int) else {}
            packed[place.address : place.address + size] = (
                (value % 256**size).to_bytes(size, "little") if isinstance(value, int) else value
            )
        block, arch = (metadata.num_warps * WARP, 1, 1), f"sm_{metadata.target.arch}"
        launch(
            KernelLaunch(kernel, arch, grid, block, metadata.shared, bytes(packed), pointers),
            tensors,
        )


def _parameters(
    name: str, type_: Any, value: Any, descriptors: Iterator[Any]
) -> Iterator[Parameter]:
    """An argument as the compiled kernel takes it. A constant is compiled in."""
    if isinstance(type_, tuple):
        for n, part in enumerate(zip(type_, value, strict=True)):
            yield from _parameters(f"{name}[{n}]", *part, descriptors)
    elif type_.startswith("tensordesc"):
        yield from _descriptor(name, value, next(descriptors, None))
    elif type_.startswith("*") and hasattr(value, "data_ptr"):
        yield name, value.data_ptr(), value if isinstance(value, Tensor) else value.base
    elif type_ in _FLOATS:
        with np.errstate(over="ignore"):
            yield name, np.array(value).astype(_FLOATS[type_]).tobytes(), None
    elif type_ != "constexpr":
        yield name, int(value or 0), None


def _descriptor(name: str, given: Any, about: dict[str, Any] | None) -> Iterator[Parameter]:
    """Before sm_90 it compiles to ordinary loads and stores."""
    base, rounds = given.base, getattr(given, "round_f32_to_tf32", None)
    numbers = [*given.shape, *given.strides]
    if about is None:
        yield name, base.data_ptr(), base
        numbers = [*numbers, given.padding == "nan", *[rounds] * (rounds is not None), *numbers]
    else:
        strides = [stride * about["elem_size"] for stride in given.strides]
        settings = {"elemtype": _TF32 if rounds else about["elem_type"]}
        settings |= {"swizzle_mode": about["swizzle"], "fill_mode": given.padding == "nan"}
        yield (
            name,
            tensor_map(base.data_ptr(), given.shape, strides, about["block_size"], **settings),
            base,
        )
    yield from ((name, int(number), None) for number in numbers)
