"""The line of a kernel that is being interpreted."""

import linecache
import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number} in {self.function}: {text}"


def kernel_line() -> Line:
    frame = sys._getframe(1)
    while frame.f_back and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


@cache
def is_machinery(file: str) -> bool:
    """Whether a file belongs to Triton or to the emulator, and so to no kernel."""
    files = [__file__, getattr(sys.modules.get("triton"), "__file__", None)]
    return file.startswith(tuple(f"{Path(path).parent}{os.sep}" for path in files if path))
