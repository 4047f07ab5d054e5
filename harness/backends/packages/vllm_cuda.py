"""Run vLLM's shipped CUDA extensions on the PTX interpreter.

The wheel has the launch code, but its kernels are machine code. So each is compiled to PTX from
the same release's source, when it is first launched.
"""

import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch

from harness import emulation
from harness.core.errors import BadInput, CannotEmulate
from harness.emulation.building import built
from harness.emulation.cuda_host import library, nvcc
from harness.emulation.ptx.kernel import PtxKernel, PtxModule
from harness.emulation.ptx.source_lines import plain_name
from harness.runtime.watchdog import WATCHDOG

EXTENSIONS = ("_C_stable_libtorch", "_moe_C_stable_libtorch")
# As its CMakeLists.txt has them.
_FLAGS = (
    *("-std=c++20", "-O3", "-lineinfo", "-w", "--expt-relaxed-constexpr", "--expt-extended-lambda"),
    *("-DUSE_CUDA", "-DENABLE_FP8", "-DNDEBUG", "-DTORCH_TARGET_VERSION=0x020B000000000000ULL"),
)
# A name in an anonymous namespace, or a static one, has a checksum of its build in it.
_CHECKSUM = re.compile(
    r"(?<=_GLOBAL__N__)[0-9a-f]{8}|(?<=_cu_)[0-9a-f]{8}|(?<=_INTERNAL_)[0-9a-f]{8}"
)


def source_folder() -> Path:
    return Path(sys.prefix, "src", f"vllm-{importlib.metadata.version('vllm').partition('+')[0]}")


@cache
def load_extensions() -> None:
    """Afterwards `torch.ops._C` and the like take the host's tensors."""
    chip, spec = emulation.emulated_chip(), importlib.util.find_spec("vllm")
    if chip is None or chip[0] != "cuda":
        raise BadInput("vLLM's HIP operators cannot be emulated. Use --platform cuda, or a device.")
    if not (source_folder() / "csrc").is_dir():
        raise BadInput(
            f"vLLM's CUDA kernels are compiled from its source, which is not in {source_folder()}. "
            "Run `make vendors`, or unpack its sdist there."
        )
    assert spec is not None
    assert spec.submodule_search_locations
    for name in EXTENSIONS:
        file = Path(spec.submodule_search_locations[0], f"{name}.abi3.so")
        library.load(file, chip[1], lambda kernel, image: _find_kernel(kernel, chip[1]))


@cache
def _find_kernel(mangled: str, arch: str) -> PtxKernel:
    wanted = _CHECKSUM.sub("", mangled)
    for file in _files_with(plain_name(mangled)):
        module = _compiled(file, arch)
        for name in module.text.headers:
            if _CHECKSUM.sub("", name) == wanted:
                return module.kernel(name)
    raise CannotEmulate(f"vLLM's kernel {plain_name(mangled)}, since no file of its source has it")


def _files_with(kernel: str) -> Iterator[Path]:
    """Those that define it, and then those that include a header that does."""
    texts = _sources()
    definition = re.compile(rf"__global__[^;{{]*\b{kernel}\s*\(")
    defining = [file for file, text in texts.items() if kernel in text and definition.search(text)]
    yield from (file for file in defining if file.suffix == ".cu")
    headers = [f'{file.name}"' for file in defining if file.suffix != ".cu"]
    for file, text in texts.items():
        if file.suffix == ".cu" and any(header in text for header in headers):
            yield file


@cache
def _sources() -> dict[Path, str]:
    root = source_folder() / "csrc"
    files = (x for x in sorted(root.rglob("*.*")) if x.suffix in (".cu", ".cuh", ".h", ".hpp"))
    return {
        x: x.read_text(errors="replace") for x in files if "rocm" not in str(x.relative_to(root))
    }


@cache
def _compiled(file: Path, arch: str) -> PtxModule:
    def make(folder: Path) -> None:
        # The host's half of a file names cuBLAS's handle, and needs nothing else of it.
        (folder / "cublas_v2.h").write_text("typedef struct cublasContext *cublasHandle_t;\n")
        includes = folder, source_folder() / "csrc", Path(torch.__file__).parent / "include"
        target = f"-arch={nvcc.virtual_architecture(arch)}"
        nvcc.nvcc(
            "-ptx", target, *_FLAGS, *(f"-I{x}" for x in includes), file, "-o", folder / "all.ptx"
        )

    key = nvcc.version(), arch, _FLAGS, str(file), list(_sources().values())
    with WATCHDOG.waiting_for_a_compiler():
        return PtxModule(
            (built(f"vllm-{file.stem}", key, make) / "all.ptx").read_text(errors="replace")
        )
