"""Load a CUDA library so that its calls of the runtime reach the stand-in."""

import ctypes
import os
import re
from functools import cache
from pathlib import Path

import torch

from harness.emulation.building import built, contents, host_compiler, run_tool
from harness.emulation.cuda_host import nvcc
from harness.emulation.cuda_host.calls import FindKernel, HostCalls

_HERE = Path(__file__).parent
_NEEDS_A_DRIVER = re.compile(r"lib(cu|nv|nccl|torch_cuda|c10_cuda).*")
_CUDA_FUNCTION = re.compile(r"(__)?cu(da|blas|rand)?[A-Z]\w+|(aoti_)?torch_\w*cuda\w*")


def load(file: Path, arch: str, find_kernel: FindKernel) -> None:
    """After this, whatever opens the file gets the copy that is loaded here.

    It is loaded as a dependency of a small library that names the stand-in first. So the stand-in
    wins even where a CUDA build of torch has loaded the real runtime.
    """
    runtime, path, calls = stand_in(arch)
    calls.libraries[file] = find_kernel
    key = str(file), file.stat().st_mtime, str(path)
    folder = built("loader", key, lambda folder: _link_loader(file, runtime, path, folder))
    ctypes.CDLL(str(folder / "loader.so"), os.RTLD_DEEPBIND)


@cache
def stand_in(arch: str) -> tuple[ctypes.CDLL, Path, HostCalls]:
    sources = sorted(_HERE.glob("*.cpp"))

    def make(folder: Path) -> None:
        flags = "-std=c++17", "-shared", "-cudart=none", "-cudadevrt=none", "-Xcompiler=-fPIC"
        dlpack = f"-I{Path(torch.__file__).parent / 'include'}"
        nvcc.nvcc(*flags, dlpack, "-Xlinker=-Bsymbolic", *sources, "-o", folder / "runtime.so")

    key = nvcc.version(), contents([*sources, _HERE / "runtime.h"])
    path = built("runtime", key, make) / "runtime.so"
    runtime = ctypes.CDLL(str(path))
    return runtime, path, HostCalls(runtime, arch)


def _link_loader(file: Path, runtime: ctypes.CDLL, runtime_file: Path, folder: Path) -> None:
    """Each library of CUDA's that it needs is an empty one, and each function of CUDA's that the
    stand-in does not have says so when it is called."""
    link = host_compiler(), "-shared", "-fPIC"
    needed = re.findall(r"NEEDED\s+(\S+)", run_tool("objdump", "-p", file))
    absent = list(filter(_NEEDS_A_DRIVER.fullmatch, needed))
    for name in absent:
        (folder / "versions").write_text(f"{name} {{}};")
        options = f"-Wl,-soname,{name},--version-script,versions"
        run_tool(*link, "-x", "c", os.devnull, options, "-o", name, cwd=folder)
    undefined = re.findall(r"U (\w+)", run_tool("nm", "-D", "-u", file))
    lacking = [x for x in undefined if _CUDA_FUNCTION.fullmatch(x) and not hasattr(runtime, x)]
    stubs = (f'void {name}() {{ lacks("{name}"); }}' for name in lacking)
    (folder / "lacking.c").write_text("\n".join(["void lacks(const char *);", *stubs]))
    libraries = "-Wl,--no-as-needed,-rpath,$ORIGIN", runtime_file, *absent, file
    run_tool(
        *link,
        "-fexceptions",
        "-x",
        "c",
        "lacking.c",
        "-x",
        "none",
        *libraries,
        "-o",
        "loader.so",
        cwd=folder,
    )
