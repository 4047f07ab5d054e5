"""Tell a backend's stack frames from the harness's and from those of the libraries that it uses."""

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FrameType

from reports.formats.findings import SourceLine

MAX_MESSAGE = 2000  # characters of an exception's text
# Those that `import_kernel` knows.
ENGINE_PACKAGES = ("aiter", "fla", "flashinfer", "sglang", "vllm", "vllm_ascend")
HARNESS = Path(__file__).parents[1]
_LIBRARIES = ("numpy", "pydantic", "torch", "triton")
_CUDA_LOADER = HARNESS / "backends" / "cuda.py"
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@cache
def is_backend_code(file: str) -> bool:
    path = Path(file)
    if path.is_relative_to(HARNESS):
        return path.relative_to(HARNESS).parts[0] in ("backends", "faults") and path != _CUDA_LOADER
    if "tvm_ffi" in path.parts or file == "<unknown>":  # It adds frames of compiled code.
        return False
    is_python = path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts
    in_library = any(is_in_package(file, name) for name in _LIBRARIES)
    return not (is_python or in_library or file.startswith("<frozen"))


def is_in_package(file: str, package: str) -> bool:
    init = getattr(sys.modules.get(package), "__file__", None)
    return init is not None and Path(file).is_relative_to(Path(init).parent)


def source_line(
    file: str, number: int, function: str, caller: SourceLine | None = None
) -> SourceLine:
    return SourceLine(file, number, function, linecache.getline(file, number).strip(), caller)


def backend_line(frames: Iterable[tuple[FrameType, int]]) -> SourceLine | None:
    """The first line of a backend's code among these frames, which start from the innermost."""
    for frame, number in frames:
        if is_backend_code(frame.f_code.co_filename):
            return source_line(frame.f_code.co_filename, number, frame.f_code.co_name)
    return None


def raised_at(error: BaseException) -> SourceLine | None:
    return backend_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def headline(error: BaseException) -> str:
    text = f"{type(error).__name__}: {str(error)[:MAX_MESSAGE]}".removesuffix(": ")
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    is_an_engines = any(name.partition(".")[0] in ENGINE_PACKAGES for name in modules)
    is_served = any(name.startswith("harness.engines.serving.") for name in modules)
    if isinstance(error, ModuleNotFoundError) and is_an_engines and not is_served:
        text += ". With no GPU, import an engine's kernel with `harness.import_kernel`."
    return text


def describe(error: BaseException) -> str:
    """An exception in two lines, in place of its traceback."""
    line = raised_at(error)
    return headline(error) + (f"\n    at {line}" if line else "")
