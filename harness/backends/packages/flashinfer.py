"""Import FlashInfer. In emulation, the CUDA files that its JIT would build run as PTX."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.backends.cuda import CudaModule, build_module
from harness.backends.import_stubs import ImportStubs
from harness.backends.vendor import Package
from harness.emulation.cuda_host import nvcc

_NAME = "flashinfer-python"
_DATA = Path(str(importlib.metadata.distribution(_NAME).locate_file("flashinfer/data")))
_HEADERS = ("cccl/cub", "cccl/libcudacxx/include", "cccl/thrust", "include", "csrc")
# As its `gen_jit_spec` has them.
_FLAGS = (
    *("-std=c++17", "-use_fast_math", "-DNDEBUG"),
    *(f"-DFLASHINFER_ENABLE_{name}" for name in ("F16", "BF16", "FP8_E4M3", "FP8_E5M2")),
)
# Flags that find cuRAND's wheel. It is searched last, so that the compiler's own headers win.
CURAND = [f"-Xcompiler=-idirafter,{home}/include" for home in nvcc.pip_toolkits()]


@dataclass(frozen=True)
class EmulatedJitSpec:
    """In place of what `gen_jit_spec` returns."""

    name: str
    sources: Sequence[Path]
    extra_cuda_cflags: Sequence[str] = ()

    def build_and_load(self) -> CudaModule:
        includes = [f"-I{_DATA / folder}" for folder in _HEADERS]
        flags = [*_FLAGS, *self.extra_cuda_cflags, *includes, *CURAND]
        return build_module(self.sources, flags, flashinfer.version)


_STUBS = ImportStubs(
    vendors=("flashinfer",),
    skip_init=("flashinfer", "flashinfer.jit"),
    stubbed=("flashinfer.jit.core", "flashinfer.jit.env", "pynvml"),
    attributes={"gen_jit_spec": EmulatedJitSpec, "FLASHINFER_CSRC_DIR": _DATA / "csrc"},
)

flashinfer = Package(_NAME, "0.7.2.post1", _STUBS)
