"""Find NVIDIA's compiler, and compile with it."""

import importlib.util
import os
import re
import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from harness.core.errors import BadInput
from harness.emulation.building import host_compiler, run_tool


def pip_toolkits() -> list[Path]:
    """The folders in which NVIDIA's wheels put CUDA, the newest first."""
    spec = importlib.util.find_spec("nvidia")
    folders = map(Path, (spec and spec.submodule_search_locations) or ())
    return sorted((each for folder in folders for each in folder.glob("cu[0-9]*")), reverse=True)


@cache
def find_nvcc() -> str:
    homes = [Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda"), *pip_toolkits()]
    folders = [str(home / "bin") for home in homes]
    folders.insert(int(bool(os.environ.get("CUDA_HOME"))), os.environ.get("PATH", ""))
    if (found := shutil.which("nvcc", path=os.pathsep.join(folders))) is None:
        raise BadInput(
            "CUDA code needs the compiler nvcc, which is missing. Run `make vendors`, or "
            "`pip install 'cuda-toolkit[nvcc,cccl]==13.0.*'`, or set CUDA_HOME. No GPU is needed."
        )
    return found


@cache
def version() -> str:
    return run_tool(find_nvcc(), "--version")


def nvcc(*arguments: object) -> str:
    return run_tool(find_nvcc(), "-ccbin", host_compiler(), *arguments)


def virtual_architecture(arch: str) -> str:
    """From sm_90 on, `a` adds the instructions that only this chip has, such as wgmma."""
    number = int(arch.removeprefix("sm_"))
    return f"compute_{number}{'a' * (number >= 90)}"


def sources_and_headers(files: Sequence[Path], flags: Sequence[str]) -> set[Path]:
    """All that a build reads, apart from the system's headers."""
    rule = nvcc("-MM", *flags, *files).replace("\\\n", "")
    names = (name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |\S)+", rule))
    return {path for name in names if (path := Path(os.path.normpath(Path.cwd() / name))).is_file()}
