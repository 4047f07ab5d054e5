"""`load_cuda`: a `.cu` file's functions, on a GPU or on the PTX interpreter.

The file exports them with tvm-ffi, as FlashInfer's and SGLang's do.
"""

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from harness import emulation
from harness.core.errors import BadInput, OtherPlatform
from harness.emulation.building import built, contents
from harness.emulation.cuda_host import ffi, nvcc
from harness.runtime.backend import Backend
from harness.runtime.watchdog import WATCHDOG

_FLAGS = ("-std=c++17", "-O3", "-lineinfo", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC")
_DLPACK_DEVICE_OFFSET, _DLPACK_CUDA = 8, 2
READ: set[Path] = set()  # by `load_cuda` in this process, for a repro folder


def load_cuda(*files: str | Path, flags: Iterable[str] = ()) -> "CudaModule":
    """Compile CUDA files, and return their exported functions as the result's attributes.

    They take torch's tensors. `flags` go to nvcc. A build is kept until a source or header changes.
    """
    paths = [Path(file).absolute() for file in files]
    if missing := [path for path in paths if not path.is_file()]:
        raise BadInput(f"{missing[0]}: no such file.")
    _chip()  # now, since the wrong platform is a better reason than a missing compiler
    words = list(flags)
    READ.update(read := nvcc.sources_and_headers(paths, [*_FLAGS, *_includes(), *words]))
    return build_module(paths, words, contents(read))


def build_module(files: Sequence[Path], flags: Sequence[str], version: object) -> "CudaModule":
    """`version` is anything that changes whenever the sources or their headers do."""
    arch, is_emulated = _chip()
    flags = [*_FLAGS, *_includes(), *flags]
    standard = [flag for flag in flags if flag.startswith("-std=")][-1]
    flags = [standard, *(flag for flag in flags if not flag.startswith("-std="))]
    how = ffi.NVCC_FLAGS if is_emulated else "for a device"
    key = nvcc.version(), arch, how, list(map(str, files)), flags, version
    with WATCHDOG.waiting_for_a_compiler():
        folder = built("cuda", key, lambda folder: _build(files, flags, arch, is_emulated, folder))
        if is_emulated:
            ffi.load(folder / "module.so", arch)
    return CudaModule(folder / "module.so", is_emulated)


def backend_of(file: Path, operations: Iterable[str]) -> Backend:
    """For `--backend FILE.cu`. Each function that has an operation's name implements it."""
    module = load_cuda(file)
    functions = {name: getattr(module, name) for name in operations if hasattr(module, name)}
    if not functions:
        raise BadInput(
            "it exports no operation. Add TVM_FFI_DLL_EXPORT_TYPED_FUNC(OPERATION, function), "
            "with a name from `harness list`."
        )
    return implementing(file.stem, functions)


def implementing(name: str, functions: Mapping[str, Callable[..., Any]]) -> Backend:
    backend = Backend(name, platforms={"cuda"})
    for op, function in functions.items():
        backend.implements(op)(_with_keywords_last(function))
    return backend


class CudaModule:
    def __init__(self, file: Path, is_emulated: bool) -> None:
        import tvm_ffi  # late, since it is optional

        self._module, self._is_emulated = tvm_ffi.load_module(str(file)), is_emulated

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._module, name)
        return ffi.on_host_tensors(function) if self._is_emulated else function


def _chip() -> tuple[str, bool]:
    """Its architecture, and whether it is emulated."""
    platform, arch = emulation.emulated_chip() or ("", "")
    if platform == "cuda":
        return arch, True
    if platform or not torch.cuda.is_available() or torch.version.hip:
        raise OtherPlatform(
            "CUDA code runs only on NVIDIA's chips, real or emulated. Add --platform cuda."
        )
    return "sm_{}{}".format(*torch.cuda.get_device_capability()), False


def _includes() -> list[str]:
    if importlib.util.find_spec("tvm_ffi") is None:
        raise BadInput(
            "CUDA files need tvm-ffi, which is missing. Run `pip install apache-tvm-ffi`."
        )
    from tvm_ffi import libinfo

    return [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]


def _build(
    files: Sequence[Path], flags: list[str], arch: str, is_emulated: bool, folder: Path
) -> None:
    from tvm_ffi import libinfo

    virtual = nvcc.virtual_architecture(arch)
    if is_emulated:
        how = [f"-code={virtual}", *ffi.NVCC_FLAGS]
    else:
        how = [f"-code={virtual.replace('compute', 'sm')}"]
        how += [f"-L{toolkit}/lib" for toolkit in nvcc.pip_toolkits()]
    libraries = f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"
    nvcc.nvcc(
        "-shared", f"-arch={virtual}", *how, *flags, *files, *libraries, "-o", folder / "module.so"
    )


def _with_keywords_last(function: Callable[..., Any]) -> Callable[..., None]:
    """An operation's keywords are passed in the order of its signature."""

    def call(*arguments: Any, **keywords: Any) -> None:
        function(*arguments, *keywords.values())

    return call
