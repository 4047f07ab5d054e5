"""From a place in PTX to the line of Python or of CUDA that it was compiled from."""

import linecache
import os
import re

from harness.core.frames import source_line
from harness.emulation.memory.source import is_machinery
from harness.emulation.ptx.syntax import PtxText, SourcePlace
from reports.formats.findings import SourceLine

# The headers of CUDA and of C++, whose inlined functions are no more a kernel's than Triton's are.
_SYSTEM_HEADER = re.compile(r"/(targets/[^/]+|nvidia/cu\d+|cuda[^/]*|usr)/include/|/cccl/")


def line_at(text: PtxText, kernel: str, location: SourcePlace | None) -> SourceLine:
    """The innermost line of the kernel, with the lines of the kernel functions that called it."""
    frames = []
    while location:
        file = os.path.normpath(text.files.get(location.file, "?"))
        if not (is_machinery(file) or _SYSTEM_HEADER.search(file)):
            mangled = text.string(location.function) if location.function else kernel
            name = _python_function(file, location.line) or plain_name(mangled)
            frames.append((file, location.line, name))
        location = location.caller
    line = None
    for file, number, name in reversed(frames):
        line = source_line(file, number, name, line)
    return line or SourceLine("its PTX", 0, plain_name(kernel))


def plain_name(mangled: str) -> str:
    """A C++ function's name, with no namespace, template arguments or parameters."""
    name, rest = mangled, re.sub(r"^_ZZ?N?K?", "", mangled) if mangled.startswith("_Z") else ""
    while part := re.match(r"L?(\d+)", rest):
        end = part.end() + int(part[1])
        name, rest = rest[part.end() : end], rest[end:]
    return name


def _python_function(file: str, number: int) -> str:
    """Triton names only the kernel, and not the functions that it has inlined."""
    lines = linecache.getlines(file)[:number] if ".py" in file else []
    headers = (re.match(r"\s*def (\w+)", line) for line in reversed(lines))
    return next((header[1] for header in headers if header), "")
